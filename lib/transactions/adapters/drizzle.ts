import type { Adapter } from './adapter.js';

interface Drizzle {
  readonly dialect: object;
  readonly session?: { readonly client?: unknown };
  execute(query: object): PromiseLike<unknown>;
}

/** Drizzle runs anything that can give its SQL, and this gives SQL that is already compiled. */
export const drizzle: Adapter<Drizzle> = {
  recognizes: (tx) => typeof tx.execute === 'function' && tx.dialect !== undefined,
  isTransaction: (tx) => 'rollback' in tx,
  execute(tx, statement) {
    const compiled = { sql: statement.text(), params: statement.values };
    return tx.execute({ getSQL: () => ({ toQuery: () => compiled }) });
  },
  clientOf: (tx) => tx.session?.client,
};

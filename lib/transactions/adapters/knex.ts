import type { Adapter } from './adapter.js';

interface Knex {
  readonly client: { acquireConnection(): Promise<unknown> };
  readonly isTransaction?: boolean;
  raw(sql: string, bindings: unknown[]): { options(forDriver: object): PromiseLike<unknown> };
}

/** A Knex transaction is a function, so this must be tried before a plain one. */
export const knex: Adapter<Knex> = {
  recognizes: (tx) => typeof tx.raw === 'function' && tx.client !== undefined,
  isTransaction: (tx) => tx.isTransaction === true,
  execute(tx, statement) {
    const escaped = statement.text(
      () => '?',
      (part) => part.replaceAll('?', '\\?'),
    );
    // Knex drops a backslash before a `?`, and once MikroORM has patched it, leaves the escapes in
    // a statement with no values. So pg is given the exact text, in place of what Knex makes.
    return tx.raw(escaped, statement.values).options({ text: statement.text() });
  },
  // Anything else would take a connection from the pool. One that has ended rejects, as its next statement will.
  clientOf: (tx) => tx.isTransaction && tx.client.acquireConnection().catch(() => undefined),
};

import type { Adapter } from './adapter.js';

interface Kysely {
  readonly isTransaction: boolean;
  executeQuery(compiled: object): Promise<unknown>;
}

/** The argument is what `CompiledQuery.raw()` makes. */
export const kysely: Adapter<Kysely> = {
  recognizes: (tx) => typeof tx.executeQuery === 'function',
  isTransaction: (tx) => tx.isTransaction,
  execute(tx, statement) {
    const sql = statement.text();
    const query = { kind: 'RawNode', sqlFragments: [sql], parameters: [] };
    return tx.executeQuery({
      sql,
      parameters: statement.values,
      query,
      queryId: { queryId: 'idempotency' },
    });
  },
};

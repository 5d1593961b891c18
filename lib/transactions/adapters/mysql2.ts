import type { Adapter } from './adapter.js';

interface Connection {
  query(sql: string, values: unknown[]): PromiseLike<unknown>;
  escape(value: unknown): string;
  escapeId(name: string): string;
  /** Only in the callback API. */
  promise?(): Connection;
}

/** A mysql2 connection, of either API. */
export const mysql2: Adapter<Connection> = {
  recognizes: (tx) => typeof tx.query === 'function' && typeof tx.escapeId === 'function',
  isTransaction: () => false,
  execute(tx, statement) {
    // With a `queryFormat` of the app's own, the driver would not fill in a `?`.
    const sql = statement.text((position) => tx.escape(statement.values[position - 1]));
    return (tx.promise?.() ?? tx).query(sql, []);
  },
};

import type { Adapter } from './adapter.js';

interface Queryable {
  query(sql: string, values: unknown[]): PromiseLike<unknown>;
  readonly readyForQuery?: boolean;
  /** Recent releases of pg have it. It is out of date while a statement is under way. */
  getTransactionStatus?(): string | null;
  readonly queryRunner?: Queryable;
  readonly isTransactionActive?: boolean;
  readonly databaseConnection?: unknown;
}

/** The driver's own client, and TypeORM's manager and query runner, which pass a query straight to it. */
export const driver: Adapter<Queryable> = {
  recognizes: (tx) => typeof tx.query === 'function',
  isTransaction: (tx) =>
    (tx.queryRunner ?? tx).isTransactionActive ??
    (tx.readyForQuery === true && tx.getTransactionStatus?.() === 'T'),
  execute: (tx, statement) => tx.query(statement.text(), statement.values),
  clientOf: (tx) => (tx.queryRunner ?? tx).databaseConnection ?? tx,
};

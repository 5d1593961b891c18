// Each database store, beside the least that could do its job on a pool of the same size.
import type { IdempotencyStore } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { startPostgres } from '../test/support/servers/postgres.js';

export const POOL_SIZE = 10;

export interface Subject {
  readonly store: IdempotencyStore;
  /** Inserts a key unless it is there, and says whether it did. */
  insert(key: string): Promise<boolean>;
  update(key: string, result: string): Promise<unknown>;
  read(key: string): Promise<string>;
  /** The app's own transaction, and the one row that it writes. */
  readonly transaction: (work: (tx: unknown) => Promise<unknown>) => Promise<unknown>;
  readonly write: (tx: unknown) => Promise<unknown>;
  close(): Promise<unknown>;
}

/** The servers run with their default durability. */
export const DATABASES: Record<string, () => Promise<Subject>> = {
  async postgres() {
    const { url } = await startPostgres([]);
    const [pool, storePool] = [1, 2].map(
      () => new pg.Pool({ connectionString: url, max: POOL_SIZE }),
    ) as [pg.Pool, pg.Pool];
    const store = new PostgresStore(storePool);
    await store.migrate();
    await pool.query(
      'CREATE TABLE least (key text PRIMARY KEY, result text); CREATE TABLE ledger (amount int)',
    );
    const app = new PostgresStore(pool);
    return {
      store,
      insert: async (key) =>
        (await pool.query('INSERT INTO least VALUES ($1) ON CONFLICT DO NOTHING', [key]))
          .rowCount === 1,
      update: (key, result) =>
        pool.query('UPDATE least SET result = $2 WHERE key = $1', [key, result]),
      read: async (key) =>
        (await pool.query<{ result: string }>('SELECT result FROM least WHERE key = $1', [key]))
          .rows[0]?.result ?? '',
      transaction: (work) => app.transaction(work),
      write: (tx) => (tx as pg.PoolClient).query('INSERT INTO ledger VALUES ($1)', [100]),
      close: () => Promise.all([pool.end(), storePool.end()]),
    };
  },
};

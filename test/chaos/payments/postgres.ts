import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { openLedger } from '../../../sample/payments/ledger.js';
import { startPostgres } from '../../support/servers/postgres.js';
import type { Database } from './database.js';

export const postgres: Database = {
  title: 'PostgreSQL',
  // The default settings, so with fsync.
  start: () => startPostgres([]),
  isCommit: (request) => request.includes('COMMIT\0'),

  async connect(appUrl, storeUrl) {
    const database = await openLedger(appUrl);
    const store = new PostgresStore(storeUrl);
    await store.migrate();
    return { store, transaction: (work) => database.transaction(work) };
  },

  readLedger: (url) => query(url, 'SELECT * FROM ledger'),

  async countOpenTransactions(url) {
    const sql = `SELECT FROM pg_stat_activity WHERE backend_type = 'client backend'
      AND pid <> pg_backend_pid() AND (xact_start IS NOT NULL OR state LIKE 'idle in transaction%')`;
    return (await query(url, sql)).length;
  },
};

/** On a new connection each time, which no earlier crash can have broken. */
export async function query(url: string, sql: string) {
  const client = new pg.Client(url);
  await client.connect();
  return (await client.query(sql).finally(() => client.end())).rows;
}

import { randomUUID } from 'node:crypto';
import { afterAll, beforeAll, beforeEach } from '@jest/globals';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import type pg from 'pg';
import { checkedOutOf } from './databases/postgres/pg.js';
import { startPostgres, type Database } from './servers/postgres.js';
import { until } from './servers/process.js';
import { poolFor } from './stores.js';
import { afterTest, down } from './tools.js';

const BUSY_SESSIONS = `pg_stat_activity
  WHERE backend_type = 'client backend' AND state <> 'idle' AND pid <> pg_backend_pid()`;

const write = (tx) => tx.query('INSERT INTO ledger DEFAULT VALUES');
/** A write that fails at COMMIT. */
const writeTwice = (tx) => tx.query('INSERT INTO ledger VALUES (1), (1)');

/** A PostgreSQL with a `ledger` table that is empty at the start of each test. Call it inside a suite. */
export function useLedger() {
  let database: Database, pool: pg.Pool;
  beforeAll(async () => {
    pool = poolFor((database = await startPostgres()).url);
    await pool.query('CREATE TABLE ledger (entry int UNIQUE DEFERRABLE INITIALLY DEFERRED)');
  });
  afterAll(() => pool.end());
  beforeEach(() => pool.query('TRUNCATE ledger'));

  const count = async (from) =>
    Number((await pool.query(`SELECT count(*) FROM ${from}`)).rows[0].count);
  return {
    database: () => database,
    pool: () => pool,
    newStore: async (connection: pg.Pool | string = database.url) => {
      const store = new PostgresStore(connection, { table: `t${randomUUID()}` });
      afterTest(() => store.onShutdown());
      await store.migrate();
      return store;
    },
    write,
    writeTwice,
    /** A handler whose first run fails after its write, and its second at COMMIT. */
    thirdTimeLucky: async ({ attempt: { tx }, run }) => {
      await (run === 2 ? writeTwice : write)(tx);
      return run === 1 ? down() : { run };
    },
    rows: () => count('ledger'),
    /** A caller may have its answer before the rollback, and the server is done before the pool hears of it. */
    untilNoTransaction: async () => {
      await until('every transaction to end', async () => (await count(BUSY_SESSIONS)) === 0);
      await until('every connection to return to the pool', () => checkedOutOf(pool) === 0);
    },
  };
}

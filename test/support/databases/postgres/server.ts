import { randomUUID } from 'node:crypto';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { startPostgres } from '../../servers/postgres.js';
import { poolFor } from '../../stores.js';
import type { Server } from '../database.js';

/** Makes its transaction fail at COMMIT, and no sooner. */
export const BREAK_AT_COMMIT = 'INSERT INTO deferred VALUES (1), (1)';

const SCHEMA = `
  CREATE TABLE effects (id serial PRIMARY KEY, name text NOT NULL);
  CREATE TABLE deferred (id integer UNIQUE DEFERRABLE INITIALLY DEFERRED);
  CREATE TABLE balances AS SELECT 0 AS amount;
  CREATE SCHEMA tenant`;

export async function startPostgresServer() {
  const { url } = await startPostgres();
  const pool = poolFor(url);
  await pool.query(SCHEMA);

  const server: Server = {
    url,
    async newStore({ table = `t${randomUUID()}` } = {}) {
      const store = new PostgresStore(url, { table });
      await store.migrate();
      return store;
    },
    async effects() {
      const { rows } = await pool.query('SELECT name FROM effects ORDER BY name');
      return rows.map(({ name }) => name);
    },
    clearEffects: () => pool.query('DELETE FROM effects'),
    async openTransactions() {
      const sql = `SELECT FROM pg_stat_activity WHERE state LIKE 'idle in transaction%'`;
      return (await pool.query(sql)).rows.length;
    },
    close: () => pool.end(),
  };
  return { ...server, pool };
}

export type PostgresServer = Awaited<ReturnType<typeof startPostgresServer>>;

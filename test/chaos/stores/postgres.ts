import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { startPostgres } from '../../support/servers/postgres.js';
import { shopWith, SQL_TABLES } from '../shop.js';
import type { AppSettings, Backend, Client, Ledger } from '../workloads.js';

const PLACE = `WITH taken AS (UPDATE stock SET units = units - 1 WHERE item = $2 AND units > 0 RETURNING item)
  INSERT INTO orders (customer, item, charge) SELECT $1, item, $3 FROM taken RETURNING id`;
const OPEN_TRANSACTIONS = `SELECT concat(pid, ' ', coalesce(xact_start, state_change)) AS id
  FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
  AND (xact_start IS NOT NULL OR state LIKE 'idle in transaction%')`;

export async function start(): Promise<Backend> {
  // The default settings, so with fsync.
  const server = await startPostgres([]);
  const { url } = server;
  return {
    server,
    url,
    bandwidth: 250_000,
    // What a managed PostgreSQL does when its disk is nearly full.
    async setFull(isFull) {
      await query(url, `ALTER SYSTEM SET default_transaction_read_only = ${isFull}`);
      return query(url, 'SELECT pg_reload_conf()');
    },
    ledger: await createTables(url),
  };
}

export async function createTables(url: string): Promise<Ledger> {
  const store = new PostgresStore(url);
  await store.migrate().finally(() => store.onShutdown());
  for (const sql of SQL_TABLES) await query(url, sql);
  return {
    read: () => query(url, 'SELECT * FROM orders'),
    isCommit: (request) => request.includes('COMMIT\0'),
    listOpenTransactions: async () => (await query(url, OPEN_TRANSACTIONS)).map(({ id }) => id),
  };
}

export async function connect({ storeUrl }: AppSettings): Promise<Client> {
  return {
    store: new PostgresStore(storeUrl),
    openShop: shopWith(
      async (tx: pg.PoolClient, { customer, item, charge }) =>
        (await tx.query(PLACE, [customer, item, charge])).rows[0]?.id,
    ),
  };
}

/** On a new connection each time, which no earlier crash can have broken. */
export async function query(url: string, sql: string) {
  const client = new pg.Client(url).on('error', () => undefined);
  await client.connect();
  return (await client.query(sql).finally(() => client.end())).rows;
}

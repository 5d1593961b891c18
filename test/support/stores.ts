import { randomUUID } from 'node:crypto';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';

export function poolFor(connectionString: string, options: pg.PoolConfig = {}) {
  return new pg.Pool({ connectionString, ...options }).on('error', () => undefined);
}

export async function migratedStore(pool: pg.Pool, options = {}) {
  const store = new PostgresStore(pool, { table: `t${randomUUID()}`, ...options });
  await store.migrate();
  return store;
}

/** A transaction as an app opens one by hand. */
export async function inTransaction<T>(pool: pg.Pool, work: (tx: pg.PoolClient) => Promise<T>) {
  const client = await pool.connect();
  const ignore = () => undefined;
  client.on('error', ignore);
  try {
    await client.query('BEGIN');
    const result = await work(client);
    await client.query('COMMIT');
    return result;
  } catch (error) {
    await client.query('ROLLBACK').catch(ignore);
    throw error;
  } finally {
    client.off('error', ignore).release();
  }
}

import type pg from 'pg';
import type { Charge } from './fake-provider.js';

export interface Receipt {
  entry: number;
  charge: string;
  reference: string;
  amount: number;
}

export async function createLedger(pool: pg.Pool): Promise<void> {
  await pool.query(`SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS ledger (entry serial PRIMARY KEY, charge text, reference text, amount integer)`);
}

export async function addToLedger(
  tx: pg.PoolClient,
  { id, reference, amount }: Charge,
): Promise<Receipt> {
  const sql = 'INSERT INTO ledger (charge, reference, amount) VALUES ($1, $2, $3) RETURNING *';
  return (await tx.query<Receipt>(sql, [id, reference, amount])).rows[0] as Receipt;
}

export async function inTransaction<T>(
  pool: pg.Pool,
  work: (tx: pg.PoolClient) => Promise<T>,
): Promise<T> {
  const client = await pool.connect();
  // A lost connection also fails the next query, and without a listener it would end the process.
  const ignore = (): void => undefined;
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
    client.release();
    client.off('error', ignore);
  }
}

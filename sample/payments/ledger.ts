import type pg from 'pg';
import { Column, DataSource, Entity, PrimaryGeneratedColumn } from 'typeorm';

/** A row of the ledger, which is also what the payer gets back. */
@Entity('ledger')
export class Receipt {
  @PrimaryGeneratedColumn() entry!: number;
  @Column() charge!: string;
  @Column() reference!: string;
  @Column() amount!: number;
}

export async function openLedger(url: string): Promise<DataSource> {
  const database = await new DataSource({
    type: 'postgres',
    url,
    entities: [Receipt],
  }).initialize();
  // In place of a migration. The lock lets instances start together, which `synchronize` does not.
  await database.query(`SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS ledger (entry serial PRIMARY KEY, charge text, reference text, amount integer)`);
  return database;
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

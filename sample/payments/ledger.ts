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

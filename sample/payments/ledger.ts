import { Column, DataSource, Entity, PrimaryGeneratedColumn, type EntityManager } from 'typeorm';
import type { Charge } from './fake-provider.js';

// #region book
/** A row of the ledger, which is also what the payer gets back. */
@Entity('ledger')
export class Receipt {
  @PrimaryGeneratedColumn() entry!: number;
  @Column({ unique: true }) charge!: string;
  @Column() reference!: string;
  @Column() amount!: number;
}

/** Writes a charge's row, unless it has one: a payment and an operator may both book it. */
export async function book(db: EntityManager, { id, reference, amount }: Charge): Promise<Receipt> {
  const row = { charge: id, reference, amount };
  await db.createQueryBuilder().insert().into(Receipt).values(row).orIgnore().execute();
  return db.findOneByOrFail(Receipt, { charge: id });
}
// #endregion

/** Money that the provider has paid back. A charge may be refunded in several parts. */
@Entity('refunds')
export class Refund {
  @PrimaryGeneratedColumn() entry!: number;
  @Column() charge!: string;
  @Column() amount!: number;
}

export async function openLedger(url: string): Promise<DataSource> {
  const database = await new DataSource({
    type: 'postgres',
    url,
    entities: [Receipt, Refund],
  }).initialize();
  // In place of a migration. The lock lets instances start together, which `synchronize` does not.
  await database.query(`SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS ledger (entry serial PRIMARY KEY, charge text, reference text, amount integer);
    CREATE TABLE IF NOT EXISTS refunds (entry serial PRIMARY KEY, charge text, amount integer)`);
  return database;
}

/** `book` relies on this index. The fault campaign leaves it out, so that a second run would show as a second row. */
export async function allowOneRowPerCharge(database: DataSource): Promise<void> {
  await database.query(`SELECT pg_advisory_xact_lock(1);
    CREATE UNIQUE INDEX IF NOT EXISTS ledger_charge ON ledger (charge)`);
}

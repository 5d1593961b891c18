import { Column, DataSource, Entity, PrimaryColumn, PrimaryGeneratedColumn } from 'typeorm';

@Entity('stock')
export class Stock {
  @PrimaryColumn() item!: string;
  @Column() units!: number;
}

@Entity('orders')
export class Order {
  @PrimaryGeneratedColumn() id!: number;
  @Column() customer!: string;
  @Column() item!: string;
  @Column() charge!: string;
}

/** A charge that was made elsewhere, such as at a shop's till. */
@Entity('ledger')
export class Receipt {
  @PrimaryGeneratedColumn() entry!: number;
  @Column() charge!: string;
  @Column() reference!: string;
  @Column() amount!: number;
}

/** Money that the provider has paid back. A charge may be refunded in several parts. */
@Entity('refunds')
export class Refund {
  @PrimaryGeneratedColumn() entry!: number;
  @Column() charge!: string;
  @Column() amount!: number;
}

export async function openDatabase(url: string): Promise<DataSource> {
  const database = await new DataSource({
    type: 'postgres',
    url,
    entities: [Stock, Order, Receipt, Refund],
    // A checkout keeps its connection while the provider works, so this many can be under way.
    poolSize: 20,
  }).initialize();
  // In place of a migration. The lock lets instances start together, which `synchronize` does not.
  await database.query(`SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS stock (item, units) AS VALUES ('book', 100), ('lamp', 1);
    CREATE TABLE IF NOT EXISTS orders (id serial PRIMARY KEY, customer text, item text, charge text);
    CREATE TABLE IF NOT EXISTS ledger (entry serial PRIMARY KEY, charge text, reference text, amount integer);
    CREATE TABLE IF NOT EXISTS refunds (entry serial PRIMARY KEY, charge text, amount integer)`);
  return database;
}

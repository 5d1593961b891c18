import { afterAll, beforeAll, expect, it } from '@jest/globals';
import { Decimal } from '@prisma/client-runtime-utils';
import { jsonCodec } from 'nestjs-idempotency';
import pg from 'pg';
import { Column, DataSource, Entity, ManyToOne, PrimaryGeneratedColumn } from 'typeorm';
import { inTransaction } from '../../support/stores.js';
import { ADAPTERS, startRoute } from '../../support/apps.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { migratedStore, poolFor } from '../../support/stores.js';
import { describeWith, gate, logged } from '../../support/tools.js';
import { CODECS, replay, shape, warningOf } from '../../calls/replays.js';

it.each(CODECS)("warns of Prisma's Decimal under the $name codec", async (codec) => {
  const { warnings } = await replay({ total: new Decimal('1.10') }, { codec });
  expect(warnings).toEqual([warningOf('Decimal', 'result.total')]);
});

it("replays Prisma's Decimal as it was once it is listed", async () => {
  const codec = jsonCodec({ classes: [Decimal] });
  const { replayed, warnings } = await replay({ total: new Decimal('1e-30') }, { codec });
  expect({
    isDecimal: Decimal.isDecimal(replayed.total),
    doubled: replayed.total.times(2).toJSON(),
    warnings,
  }).toEqual({ isDecimal: true, doubled: '2e-30', warnings: [] });
});

describeWith(['postgres'], 'TypeORM entities', () => {
  @Entity()
  class Customer {
    @PrimaryGeneratedColumn() id!: number;
    @Column('text') name!: string;
  }
  @Entity()
  class Invoice {
    @PrimaryGeneratedColumn() id!: number;
    @Column('timestamptz') due!: Date;
    @ManyToOne(() => Customer, { lazy: true }) customer!: Promise<Customer>;
  }

  const codec = jsonCodec({ classes: [Invoice, Customer] });
  let db: DataSource, pool: pg.Pool;
  let queries = 0;
  const load = () => db.manager.findOneByOrFail(Invoice, { id: 1 });

  beforeAll(async () => {
    const { url } = await startPostgres();
    pool = poolFor(url);
    const entities = [Customer, Invoice];
    db = new DataSource({ type: 'postgres', url, driver: pg, entities, synchronize: true });
    await db.initialize();
    await db.query(
      `INSERT INTO customer VALUES (1, 'Ann'); INSERT INTO invoice VALUES (1, now(), 1)`,
    );
    db.logger.logQuery = () => void queries++;
  });
  afterAll(() => Promise.all([pool.end(), db.destroy()]));

  it.each([false, true])('replay with a lazy relation (loaded: %s)', async (isLoaded) => {
    const invoice = await load();
    if (isLoaded) await invoice.customer;
    queries = 0;
    const { replayed, warnings } = await replay(invoice, { codec });
    expect({ queries, warnings, replayed: shape(replayed) }).toEqual({
      queries: 0,
      warnings: [],
      replayed: shape(invoice),
    });
    expect((await replayed.customer).name).toBe('Ann');
  });

  it.each(CODECS)('are warned of if nothing names them ($name)', async (codec) => {
    const invoice = await load();
    queries = 0;
    const { warnings } = await replay({ invoice }, { codec });
    expect({ queries, warnings }).toEqual({
      queries: 0,
      warnings: [warningOf('Invoice', 'result.invoice')],
    });
  });

  it('are warned of while a relation is loading', async () => {
    const invoice = await load();
    const loading = gate();
    invoice.customer = loading.pass().then(() => new Customer());
    expect((await replay(invoice, { codec })).warnings).toEqual([
      warningOf('Invoice', 'result.__promise_customer__'),
    ]);
  });

  it.each(ADAPTERS)('stop completeIn on %s if a relation was not awaited', async (adapter) => {
    const app = await startRoute(
      adapter,
      async ({ attempt }) => {
        const { id, customer } = await load();
        await customer;
        await inTransaction(pool, (tx) => attempt.completeIn(tx, { id, customer }));
      },
      { module: { codec, store: await migratedStore(pool) } },
    );
    expect((await app.send()).status).toBe(500);
    expect(logged('error')).toContainEqual(warningOf('Promise', 'result.customer'));
  });
});

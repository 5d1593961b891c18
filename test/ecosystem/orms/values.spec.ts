import { createServer } from 'node:http';
import { createRequire } from 'node:module';
import { once } from 'node:events';
import type { AddressInfo } from 'node:net';
import { afterAll, beforeAll, expect, it } from '@jest/globals';
import * as mikro from '@mikro-orm/postgresql';
import mongoose from 'mongoose';
import { jsonCodec, v8Codec } from 'nestjs-idempotency';
import pg from 'pg';
import { DataTypes, Model, Sequelize } from 'sequelize';
import { Column, DataSource, Entity, ManyToOne, PrimaryGeneratedColumn } from 'typeorm';
import { ADAPTERS, startRoute } from '../../support/apps.js';
import { MONGOD, startMongo } from '../../support/servers/mongodb.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { inTransaction, migratedStore, poolFor } from '../../support/stores.js';
import { afterTest, describeWith, gate, logged } from '../../support/tools.js';
import { expectSameReplay, lineAbout, notKept, replay } from '../../calls/replays.js';

// As a CommonJS app has them. fresh-process.spec.ts has their ES modules, which Jest cannot require.
const load = createRequire(import.meta.url);
const { Prisma, PrismaClient } = load('@prisma/client');
const Stripe = load('stripe');

let postgres: ReturnType<typeof startPostgres> | undefined;
const postgresUrl = async () => (await (postgres ??= startPostgres())).url;

async function expectSameJson(value, type?) {
  const { replayed, log } = await replay(value, {}, type);
  expect({ json: JSON.stringify(replayed), log }).toEqual({ json: JSON.stringify(value), log: [] });
  return replayed;
}

it.each([
  ['by default', {}],
  ['if it is listed', { codec: jsonCodec({ classes: [Prisma.Decimal] }) }],
])("replays Prisma's Decimal %s", async (_name, module) => {
  const { total } = await expectSameReplay({ total: new Prisma.Decimal('1e-30') }, module);
  expect({ isDecimal: total instanceof Prisma.Decimal, doubled: total.times(2).toJSON() }).toEqual({
    isDecimal: true,
    doubled: '2e-30',
  });
});

it("does not keep Prisma's Decimal under v8Codec", async () => {
  expect(await replay({ total: new Prisma.Decimal('1.10') }, { codec: v8Codec() })).toEqual(
    notKept('Decimal', 'result.total'),
  );
});

it("replays what Stripe's client returns, without lastResponse", async () => {
  const server = createServer((_request, response) =>
    response.end('{"id":"price_1","object":"price","unit_amount_decimal":"10.5"}'),
  ).listen(0, '127.0.0.1');
  afterTest(() => void server.close().closeAllConnections());
  await once(server, 'listening');
  const { port } = server.address() as AddressInfo;
  const stripe = new Stripe('sk_test_1', {
    host: '127.0.0.1',
    port,
    protocol: 'http',
    telemetry: false,
  });

  const price = await stripe.prices.create({ currency: 'eur' });
  const replayed = await expectSameReplay(price);
  expect({
    status: [price.lastResponse.statusCode, replayed.lastResponse],
    isSameAmount: replayed.unit_amount_decimal.eq(price.unit_amount_decimal),
  }).toEqual({ status: [200, undefined], isSameAmount: true });
});

describeWith(['postgres'], 'on PostgreSQL', () => {
  it('replays what Prisma returns, with computed fields and numbers of raw queries', async () => {
    const { PrismaPg } = load('@prisma/adapter-pg');
    const prisma = new PrismaClient({
      adapter: new PrismaPg({ connectionString: await postgresUrl() }),
    });
    afterTest(() => prisma.$disconnect());
    await prisma.$executeRaw`CREATE TABLE effects (id serial PRIMARY KEY, name text)`;
    const loud = { needs: { name: true }, compute: ({ name }) => name.toUpperCase() };
    const extended = prisma.$extends({ result: { effect: { loud } } });
    const value = {
      plain: await prisma.effect.create({ data: { name: 'a' } }),
      computed: await extended.effect.create({ data: { name: 'b' } }),
      raw: await prisma.$queryRaw`SELECT 1.10::numeric AS total, now() AS at, 'a'::bytea AS bytes`,
    };
    const { computed, raw } = await expectSameJson(value);
    expect([computed.loud, raw[0].total.plus(1).toString()]).toEqual(['B', '2.1']);
  });

  it('replays a MikroORM entity, unless a relation would differ', async () => {
    @mikro.Entity()
    class Author {
      @mikro.PrimaryKey({ type: 'number' }) id!: number;
      @mikro.Property({ type: 'string', hidden: true }) password = 'secret';
    }
    @mikro.Entity()
    class Book {
      @mikro.PrimaryKey({ type: 'number' }) id!: number;
      @mikro.ManyToOne(() => Author) author!: Author;
    }
    @mikro.Entity()
    class Shelf {
      @mikro.PrimaryKey({ type: 'number' }) id!: number;
      @mikro.ManyToMany(() => Book) books = new mikro.Collection<Book>(this);
    }
    const entities = [Author, Book, Shelf];
    const orm = await mikro.MikroORM.init({ clientUrl: await postgresUrl(), entities });
    afterTest(() => orm.close());
    await orm.schema.createSchema();
    const [author, shelf] = [new Author(), new Shelf()];
    await orm.em
      .fork()
      .persist([Object.assign(new Book(), { author }), shelf])
      .flush();

    const replayed = await expectSameJson([author, await orm.em.fork().findOneOrFail(Author, 1)]);
    expect({ json: JSON.stringify(replayed), isAuthor: replayed[1] instanceof Author }).toEqual({
      json: '[{"id":1},{"id":1}]',
      isAuthor: true,
    });
    const book = await orm.em.fork().findOneOrFail(Book, 1);
    await expectSameJson([mikro.wrap(book).toObject(), mikro.wrap(shelf).toObject()]);
    await replay(book);
    expect((await replay(shelf)).log).toEqual([
      lineAbout('Book', 'result'),
      lineAbout('Collection', 'result.books'),
    ]);
  });

  it('replays a Sequelize model only by its type, since Sequelize has no registry', async () => {
    class Ticket extends Model {}
    const sequelize = new Sequelize(await postgresUrl(), { logging: false, dialectModule: pg });
    afterTest(() => sequelize.close());
    await Ticket.init({ seat: DataTypes.TEXT }, { sequelize }).sync();
    for (const ticket of [await Ticket.create({ seat: '1A' }), await Ticket.findOne()]) {
      expect((await expectSameJson(ticket, Ticket)).seat).toBe('1A');
    }
    expect(await replay(await Ticket.findOne())).toEqual(
      notKept('Ticket', 'result', 'type: Ticket'),
    );
  });
});

describeWith([MONGOD], 'Mongoose', () => {
  const { Schema, Types } = mongoose;
  const payers = new Schema({ name: String, password: String });
  payers.set('toJSON', { transform: (_document, { name }) => ({ name }) });
  const payments = new Schema(
    {
      total: Schema.Types.Decimal128,
      status: { type: String, default: 'new' },
      lines: [{ sku: String }],
      notes: { type: Map, of: String },
      receipt: Buffer,
      payer: { type: Schema.Types.ObjectId, ref: 'Payer' },
    },
    { timestamps: true },
  );
  const connection = mongoose.createConnection();
  const Payer = connection.model('Payer', payers);
  const Payment = connection.model('Payment', payments);
  const create = async () =>
    Payment.create({
      total: Types.Decimal128.fromString('1.10'),
      status: 'paid',
      lines: [{ sku: 'a' }],
      notes: { a: 'b' },
      receipt: Buffer.of(1),
      payer: (await Payer.create({ name: 'Ann', password: 'secret' }))._id,
    });

  beforeAll(async () => {
    await connection.openUri((await startMongo({ standalone: true })).url);
  });
  afterAll(() => connection.close());

  it.each<[string, (id) => Promise<unknown>]>([
    ['created', create],
    ['found', (id) => Payment.findById(id).exec()],
    ['found in part', (id) => Payment.findById(id).select('total').exec()],
    ['populated', (id) => Payment.findById(id).populate('payer').exec()],
  ])('replays a document that was %s', async (_name, get) => {
    const payment = await get((await create())._id);
    const { replayed, log } = await replay(payment);
    const json = (document) => JSON.parse(JSON.stringify(document));
    expect({ json: json(replayed), isPayment: replayed instanceof Payment, log }).toEqual({
      json: json(payment),
      isPayment: true,
      log: [],
    });
  });

  it("replays a lean document and the driver's results, with their BSON values", async () => {
    const { _id } = await create();
    const inserted = await connection.collection('other').insertOne({});
    const value = { lean: await Payment.findById(_id).lean(), inserted, uuid: new Types.UUID() };
    expect((await expectSameReplay(value)).lean._id).toBeInstanceOf(Types.ObjectId);
  });

  it.each<[string, () => unknown]>([
    ['is not saved', () => new Payment()],
    ['has unsaved changes', async () => (await create()).set('status', 'void')],
    ['comes from useDb()', () => connection.useDb('tenant').model('Payer', payers).create({})],
  ])('does not keep a document that %s', async (_name, make) => {
    expect(await replay(await make())).toEqual(notKept('model', 'result', 'toObject'));
  });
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

  let db: DataSource, pool: pg.Pool;
  let queries = 0;
  const find = () => db.manager.findOneByOrFail(Invoice, { id: 1 });

  beforeAll(async () => {
    const url = await postgresUrl();
    pool = poolFor(url);
    const entities = [Customer, Invoice];
    db = new DataSource({ type: 'postgres', url, driver: pg, entities, synchronize: true });
    await db.initialize();
    await db.query(
      `INSERT INTO customer (name) VALUES ('Ann'); INSERT INTO invoice VALUES (1, now(), 1)`,
    );
    db.logger.logQuery = () => void queries++;
  });
  afterAll(() => Promise.all([pool.end(), db.destroy()]));

  it.each([false, true])('replay with a lazy relation (loaded: %s)', async (isLoaded) => {
    const invoice = await find();
    if (isLoaded) await invoice.customer;
    queries = 0;
    const replayed = await expectSameReplay(invoice);
    expect({ queries }).toEqual({ queries: 0 });
    expect((await replayed.customer).name).toBe('Ann');
  });

  it('replay as they were saved, and the result of an update as plain data', async () => {
    const saved = await db.manager.save(Object.assign(new Customer(), { name: 'Bob' }));
    const updated = await db.manager.update(Customer, saved.id, { name: 'Bo' });
    const replayed = await expectSameJson({ saved, updated });
    expect(replayed.saved).toBeInstanceOf(Customer);
  });

  it('are not kept under v8Codec, which loads no relation either', async () => {
    const invoice = await find();
    queries = 0;
    expect({ ...(await replay({ invoice }, { codec: v8Codec() })), queries }).toEqual({
      ...notKept('Invoice', 'result.invoice'),
      queries: 0,
    });
  });

  it('are not kept while a relation is loading', async () => {
    const invoice = await find();
    const loading = gate();
    invoice.customer = loading.pass().then(() => new Customer());
    expect(await replay(invoice)).toEqual(notKept('Invoice', 'result.__promise_customer__'));
  });

  it.each(ADAPTERS)('stop completeIn on %s if a relation was not awaited', async (adapter) => {
    const app = await startRoute(
      adapter,
      async ({ attempt }) => {
        const { id, customer } = await find();
        await customer;
        await inTransaction(pool, (tx) => attempt.completeIn(tx, { id, customer }));
      },
      { module: { store: await migratedStore(pool) } },
    );
    expect((await app.send()).status).toBe(500);
    expect(logged('error')).toContainEqual(lineAbout('Promise', 'result.customer'));
  });
});

import { inspect } from 'node:util';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import { ApolloDriver } from '@nestjs/apollo';
import { Controller, Injectable, UseInterceptors } from '@nestjs/common';
import { GraphQLModule, Mutation, Resolver } from '@nestjs/graphql';
import { ClientProxyFactory, MessagePattern, Transport } from '@nestjs/microservices';
import { Decimal } from '@prisma/client-runtime-utils';
import { Idempotent, jsonCodec, v8Codec, type Class } from 'nestjs-idempotency';
import pg from 'pg';
import { lastValueFrom, timeout } from 'rxjs';
import { Column, DataSource, Entity, ManyToOne, PrimaryGeneratedColumn } from 'typeorm';
import { inTransaction } from '../support/stores.js';
import { ADAPTERS, startApp, startContext, startRoute } from '../support/apps.js';
import { startPostgres } from '../support/servers/postgres.js';
import { freePort, LOOPBACK } from '../support/servers/process.js';
import { migratedStore, poolFor } from '../support/stores.js';
import { afterTest, describeWith, gate, logged } from '../support/tools.js';

class Order {
  constructor(fields = {}) {
    Object.assign(this, fields);
  }
}
class Sealed {
  readonly #cents = 5;
  get cents() {
    return this.#cents;
  }
}
class SealedChild extends Sealed {}
class Query {
  then() {}
}
class Declined extends Error {}
class Lines extends Array {}
class Totals extends Map<number, number> {}
class Day extends Date {}

const CODECS = [jsonCodec(), v8Codec()];
const hidden = (object, descriptor) => Object.defineProperty(object, 'note', descriptor);
const shape = (value) => inspect(value, { depth: null });

/** What a retry gets, which is the refusal's code if the value was not kept. */
async function replay(value, module = {}, type?: Class) {
  const { service } = await startContext({ module });
  let runs = 0;
  const call = () => service.execute('key', () => (runs++, value), { type });
  await call();
  const replayed = await call().catch((error) => error.code);
  expect({ runs }).toEqual({ runs: 1 });
  return { replayed, warnings: logged('warn') };
}

function warningOf(className: string, path: string) {
  const escaped = path.replace(/[.[\]*]/g, '\\$&');
  return expect.stringMatching(new RegExp(`^(?=.*\\b${className}\\b).* at ${escaped}[, ]`));
}

describe.each(CODECS)('under the $name codec', (codec) => {
  it.each<[string, unknown, string, string, Class?]>([
    ['a promise', { a: [{ b: Promise.resolve(1) }] }, 'Promise', 'result.a[].b'],
    ['a promise in its type', new Order({ b: Promise.resolve() }), 'Order', 'result.b', Order],
    ['a promise in a map', new Map([['ann', Promise.resolve()]]), 'Promise', 'result[]'],
    ['a promise that is its type', [Promise.resolve()], 'Promise', 'result[]', Promise],
    ['a plain thenable', { b: { then() {} } }, 'promise', 'result.b'],
    ['a thenable class', { b: new Query() }, 'Query', 'result.b'],
    ['toJSON', { b: { toJSON: () => 1 } }, 'Object', 'result.b.toJSON'],
    ['a function', new Order({ total: () => 1 }), 'Order', 'result.total', Order],
    ['a non-enumerable field', hidden({}, { value: 1 }), 'Object', 'result.note'],
    ['a symbol as a key', { [Symbol('tag')]: 1 }, 'Object', 'result.*'],
    ['a field of a date', { b: Object.assign(new Date(), { zone: 1 }) }, 'Date', 'result.b.zone'],
    ['#private fields', new Sealed(), 'Sealed', 'result', Sealed],
    ["a parent's #private fields", new SealedChild(), 'SealedChild', 'result', SealedChild],
    ['an error', { b: Object.assign(new Error('no'), { code: 1 }) }, 'Error', 'result.b'],
    ['an error that is its type', new Declined('no'), 'Declined', 'result', Declined],
    ['a subclass of Array', { b: Lines.of(1) }, 'Lines', 'result.b'],
    ['a subclass of Map', new Totals([[1, 2]]), 'Totals', 'result', Totals],
    ['a subclass of Date', { b: new Day(0) }, 'Day', 'result.b'],
    ["Prisma's Decimal", { total: new Decimal('1.10') }, 'Decimal', 'result.total'],
  ])(
    '%s is warned of with its class and path',
    async (_name, value, className, path, type = undefined) => {
      expect((await replay(value, { codec }, type)).warnings).toEqual([warningOf(className, path)]);
    },
  );

  it.each<[string, unknown, Class?]>([
    ['a date that is its type', new Date(0), Date],
    ['a map that is its type', new Map([[1, 2]]), Map],
    ['a buffer that is its type', Buffer.of(1), Buffer],
    ['plain data', { a: [1, new Set([new Date(0)])], then: 1, bytes: Uint8Array.of(1) }],
  ])('%s replays as it was, with no warning', async (_name, value, type = undefined) => {
    const { replayed, warnings } = await replay(value, { codec }, type);
    expect({ replayed: shape(replayed), warnings }).toEqual({
      replayed: shape(value),
      warnings: [],
    });
  });

  it('a lazy getter is warned of, and not called', async () => {
    let reads = 0;
    const value = hidden(new Order(), { get: () => ++reads });
    const { warnings } = await replay(value, { codec }, Order);
    expect({ warnings, reads }).toEqual({
      warnings: [warningOf('Order', 'result.note')],
      reads: 0,
    });
  });

  it('each loss in one value is warned of', async () => {
    const { warnings } = await replay({ a: new Order(), b: Promise.resolve() }, { codec });
    expect(warnings).toEqual([warningOf('Order', 'result.a'), warningOf('Promise', 'result.b')]);
  });

  it('data in the keys of a value neither reaches the log nor floods it', async () => {
    const byEmail = Array.from({ length: 50 }, (_, n) => [`${n}@example.com`, new Order()]);
    const byName = Array.from({ length: 26 }, (_, n) => [(n + 10).toString(36), new Sealed()]);
    const { warnings } = await replay([byEmail, byName].map(Object.fromEntries), { codec });
    expect(warnings.filter((line) => line.includes('Order'))).toEqual([
      warningOf('Order', 'result[].*'),
    ]);
    expect(warnings.length).toBeLessThan(10);
  });

  it('a message, a mutation, a method and a step are warned of alike', async () => {
    const value = () => new Order({ id: 1, lines: Promise.resolve([]) });
    @Controller()
    class Messages {
      @MessagePattern('pay') @Idempotent({ type: Order }) pay() {
        return value();
      }
    }
    @Resolver()
    class Mutations {
      @Mutation('pay') @Idempotent({ type: Order }) pay() {
        return value();
      }
    }
    @Injectable()
    class Methods {
      @Idempotent({ key: () => 'key', type: Order }) async pay() {
        return value();
      }
    }
    const options = { host: LOOPBACK, port: await freePort() };
    const transport = { transport: Transport.TCP, options } as const;
    const typeDefs = 'type Query { a: Int } type Order { id: Int } type Mutation { pay: Order }';
    const { app, service, send } = await startApp('Express', {
      module: { codec },
      imports: [GraphQLModule.forRoot({ driver: ApolloDriver, typeDefs })],
      controllers: [Messages],
      providers: [Mutations, Methods],
      setUp: (app) => app.connectMicroservice(transport).listen(),
    });
    const client = ClientProxyFactory.create(transport);
    afterTest(() => client.close());

    await lastValueFrom(client.send('pay', { idempotencyKey: 'key' }));
    await send({ path: '/graphql', body: { query: 'mutation { pay { id } }' } });
    await app.get(Methods).pay();
    await service.execute('key', async (attempt) => {
      await attempt.step('pay', value, { type: Order });
    });
    expect(logged('warn').filter((line) => line.includes('result.lines'))).toEqual(
      ['Messages.pay', 'Mutations.pay', 'Methods.pay', 'step "pay"'].map((name) =>
        expect.stringContaining(name),
      ),
    );
  });

  describe.each(ADAPTERS)('a value that outlives a timeout on %s', (adapter) => {
    async function retryOf(value) {
      const work = gate();
      const app = await startRoute(adapter, () => work.pass().then(() => value), {
        module: { codec },
        options: { type: Order },
        decorators: [UseInterceptors({ intercept: (_, next) => next.handle().pipe(timeout(200)) })],
      });
      await app.send();
      work.open();
      await app.seen('complete');
      return { status: (await app.send()).status, runs: app.runs };
    }

    it('is not kept if it holds a promise', async () => {
      const outcome = await retryOf(new Order({ lines: Promise.resolve([]) }));
      expect(outcome).toEqual({ status: 410, runs: 1 });
      expect(logged('error')).toContainEqual(warningOf('Promise', 'result.lines'));
    });

    it('is warned of if it loses a field', async () => {
      expect(await retryOf(hidden(new Order(), { value: 1 }))).toEqual({ status: 200, runs: 1 });
      expect(logged('warn')).toEqual([warningOf('Order', 'result.note')]);
    });
  });
});

it.each<[string, unknown, string]>([
  ['RegExp', /a/g, 'result.b'],
  ['Float64Array', Float64Array.of(1.5), 'result.b'],
  ['Array', Object.assign([1], { total: 9 }), 'result.b.total'],
])('%s: V8 keeps what JSON is warned of', async (className, b, path) => {
  const { replayed, warnings } = await replay({ b }, { codec: v8Codec() });
  expect({ replayed: shape(replayed), warnings }).toEqual({ replayed: shape({ b }), warnings: [] });
  expect((await replay({ b })).warnings).toEqual([warningOf(className, path)]);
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

it("trusts the app's own codec with the classes that it lists", async () => {
  const codec = { classes: [Sealed], encode: () => '', decode: () => new Sealed() };
  expect((await replay(new Sealed(), { codec })).warnings).toEqual([]);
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

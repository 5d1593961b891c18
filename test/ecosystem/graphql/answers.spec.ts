// A mutation's retry gets the answer that the first client got. The shapes are those of a Vendure shop.
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from '@jest/globals';
import { ApolloDriver } from '@nestjs/apollo';
import { UseFilters, UseInterceptors } from '@nestjs/common';
import { GraphQLModule, Mutation, Resolver } from '@nestjs/graphql';
import { GraphQLError, GraphQLScalarType } from 'graphql';
import { Idempotent, isReplay, MemoryStore } from 'nestjs-idempotency';
import { lastValueFrom, map, of, timeout } from 'rxjs';
import { ADAPTERS, startApp, type AdapterName } from '../../support/apps.js';
import { gate, logged, tampered } from '../../support/tools.js';

const typeDefs = `
  scalar Money
  scalar Json
  enum State { OPEN PAID }
  interface Node { id: ID! }
  type Line implements Node { id: ID!, price: Money! }
  type Order implements Node {
    id: ID!, total: Money, state: State, notes: Json, lines: [Line], related: [Node!]
    stock(add: Int = 0): Int, courier: String, carrier: String!
  }
  type OutOfStock { message: String! }
  union Result = Order | OutOfStock
  type Query { order: Order }
  type Mutation { add(item: Int): Result!, addMany: [Order], quote: Money }`;

class Order {
  state = 1;
  lines = [{ id: 'line-1', price: 250, order: this }, null];
  constructor(readonly id: number) {
    // An entity's getter, whose relation is not loaded.
    Object.defineProperty(this, 'discounts', {
      enumerable: true,
      get() {
        throw new Error('The relation is not loaded.');
      },
    });
  }
  get total() {
    return 500;
  }
}

class OutOfStock {
  message = 'OUT_OF_STOCK';
}

const ADD = 'mutation { add { ... on Order { id total stock } } }';
const selecting = (fields: string) => `mutation { add { ... on Order { ${fields} } } }`;
const plain = (id: number) => ({ id, total: 500 });
const entity = (id: number) => new Order(id);
const codesOf = ({ errors }) => errors?.map(({ extensions }) => extensions.code);
const UNAVAILABLE = ['IDEMPOTENCY_RESULT_UNAVAILABLE'];

interface Shop {
  adapter?: AdapterName;
  options?: object;
  module?: object;
  apollo?: object;
  fields?: object;
  intercept?: (context, next) => unknown;
}

async function startShop(handle: (run: number) => unknown, shop: Shop = {}) {
  const counts = { runs: 0, stock: 0, filters: 0 };
  const filter = { catch: (error) => (counts.filters++, error) };
  const intercept = shop.intercept ?? ((_context, next) => next.handle());

  @Resolver()
  @UseFilters(filter)
  @UseInterceptors({ intercept } as never)
  @Idempotent(shop.options)
  class Orders {
    @Mutation('add') add() {
      return handle(++counts.runs);
    }
    @Mutation('addMany') addMany() {
      return handle(++counts.runs);
    }
    @Mutation('quote') quote() {
      return handle(++counts.runs);
    }
  }
  const resolvers = {
    Money: new GraphQLScalarType({ name: 'Money', serialize: (cents) => Number(cents) / 100 }),
    State: { OPEN: 0, PAID: 1 },
    Result: {
      __resolveType: (value) => sleep(2, 'message' in value ? 'OutOfStock' : 'Order'),
    },
    Line: { __isTypeOf: (value) => 'price' in value },
    Order: {
      __isTypeOf: (value) => 'total' in value,
      // It differs on each call.
      stock: (_order, { add }) => sleep(2, ++counts.stock + add),
      ...shop.fields,
    },
    Query: { order: () => entity(0) },
  };
  const apollo = { allowBatchedHttpRequests: true, includeStacktraceInErrorResponses: false };
  const app = await startApp(shop.adapter ?? 'Express', {
    module: shop.module,
    imports: [
      GraphQLModule.forRoot({
        driver: ApolloDriver,
        typeDefs,
        resolvers,
        ...apollo,
        ...shop.apollo,
      }),
    ],
    providers: [Orders],
  });
  const post = async (body: object) =>
    JSON.parse((await app.send({ path: '/graphql', body })).text);
  const ask = (query = ADD, variables = {}) => post({ query, variables });
  /** Sends a query twice, and gives the one answer. */
  const askTwice = async (query = ADD) => {
    const first = await ask(query);
    expect({ retry: JSON.stringify(await ask(query)), runs: counts.runs }).toEqual({
      retry: JSON.stringify(first),
      runs: 1,
    });
    return first;
  };
  return { ...app, counts, post, ask, askTwice };
}

const FIRST = { data: { add: { id: '1', total: 5, stock: 1 } } };

describe.each(ADAPTERS)('on %s, a retry gets the first answer', (adapter) => {
  it('for an entity whose getter throws, and no error is logged', async () => {
    const { askTwice } = await startShop(entity, { adapter });
    expect({ answer: await askTwice(), errors: logged('error') }).toEqual({
      answer: FIRST,
      errors: [],
    });
  });

  it('for an error result that an interceptor translates by its class', async () => {
    const translate = (result) =>
      result instanceof OutOfStock ? Object.assign(result, { message: 'Sold out' }) : result;
    const { askTwice } = await startShop(() => new OutOfStock(), {
      adapter,
      intercept: (_context, next) => next.handle().pipe(map(translate)),
    });
    expect(await askTwice('mutation { add { ... on OutOfStock { message } } }')).toEqual({
      data: { add: { message: 'Sold out' } },
    });
  });

  it('for each field of each operation in a batch', async () => {
    const { post, counts } = await startShop(entity, { adapter });
    const add = (alias: string) => `${alias}: add { ... on Order { id stock } }`;
    const batch = [
      { query: `mutation { ${add('a')} ${add('b')} }` },
      { query: `mutation { ${add('c')} }` },
    ];
    const first = await post(batch);
    expect({ retry: await post(batch), runs: counts.runs, errors: first.flatMap(codesOf) }).toEqual(
      {
        retry: first,
        runs: 3,
        errors: [undefined, undefined],
      },
    );
  });
});

describe('the answer', () => {
  it('keeps enums, custom scalars, lists, aliases, interfaces and unions', async () => {
    const { askTwice } = await startShop(entity, {
      fields: {
        notes: () => ({ __typename: 'x', serialized: [1], failure: null }),
        related: (order) => new Set([Promise.resolve(order), order.lines[0]]),
      },
    });
    const fields =
      '__typename state notes then: total lines { price } related { __typename ... on Line { id } }';
    expect((await askTwice(selecting(fields))).data.add).toEqual({
      __typename: 'Order',
      state: 'PAID',
      notes: { __typename: 'x', serialized: [1], failure: null },
      then: 5,
      lines: [{ price: 2.5 }, null],
      related: [{ __typename: 'Order' }, { __typename: 'Line', id: 'line-1' }],
    });
  });

  it.each([
    ['a list', 'addMany { stock }', () => [entity(1), null], { addMany: [{ stock: 1 }, null] }],
    ['a scalar', 'quote', () => Object.assign(entity(1), { valueOf: () => 150 }), { quote: 1.5 }],
    ['only a type', 'add { __typename }', entity, { add: { __typename: 'Order' } }],
  ])('may be %s', async (_name, field, handle, data) => {
    const { askTwice } = await startShop(handle);
    expect(await askTwice(`mutation { ${field} }`)).toEqual({ data });
  });

  it('is preferred to a value that was kept, and no field resolver runs again', async () => {
    const { askTwice, counts } = await startShop(plain);
    expect({ answer: await askTwice(), stock: counts.stock }).toEqual({ answer: FIRST, stock: 1 });
  });

  it('has a field whose resolver calls that of another', async () => {
    const courier = (order, args, context, info) =>
      info.parentType.getFields().id.resolve(order, args, context, { ...info, fieldName: 'id' });
    const { askTwice } = await startShop(entity, { fields: { courier } });
    expect(await askTwice(selecting('courier'))).toEqual({ data: { add: { courier: '1' } } });
  });

  it('leaves queries alone', async () => {
    const { askTwice, ask } = await startShop(entity);
    await askTwice();
    expect(await ask('{ order { state total stock } }')).toEqual({
      data: { order: { state: 'PAID', total: 5, stock: 2 } },
    });
  });

  it('is encrypted with the rest of its record', async () => {
    const store = new MemoryStore();
    const records: string[] = [];
    const complete = (key, claim, record) => {
      records.push(record.toString('latin1'));
      return store.complete(key, claim, record);
    };
    const { askTwice } = await startShop(plain, {
      module: { store: tampered(store, { complete }), encryption: { keys: [Buffer.alloc(32, 7)] } },
    });
    await askTwice();
    expect(records.map((record) => record.includes('stock'))).toEqual([false, false]);
  });
});

describe('a field that failed', () => {
  const failing = (error: Error) => () => Promise.reject(error);

  it.each([
    ['courier', new GraphQLError('No courier.', { extensions: { code: 'NO_COURIER' } })],
    ['carrier', new Error('No carrier.')],
  ])('fails again as it did: %s', async (field, error) => {
    const { askTwice } = await startShop(entity, { fields: { [field]: failing(error) } });
    expect((await askTwice(selecting(`stock ${field}`))).errors).toMatchObject([
      { message: error.message, path: ['add', field] },
    ]);
  });

  it('never shows a message that the app hides by the class of the error', async () => {
    class QueryFailed extends Error {}
    const { ask } = await startShop(entity, {
      fields: { courier: failing(new QueryFailed('SELECT secret')) },
      apollo: {
        formatError: (formatted, { originalError }) =>
          originalError instanceof QueryFailed ? { message: 'Hidden.' } : formatted,
      },
    });
    const { data } = await ask(selecting('stock courier'));
    const retry = await ask(selecting('stock courier'));
    expect({ data: retry.data, codes: codesOf(retry) }).toEqual({ data, codes: UNAVAILABLE });
  });
});

describe('a retry with another selection', () => {
  const query = (fields: string) =>
    `mutation ($n: Int) { add { ...F } } fragment F on Order { n: stock(add: $n) ${fields} }`;

  it.each([
    ['field', query('id'), { n: 0 }],
    ['variable', query(''), { n: 10 }],
  ])('is refused if the value was not kept: another %s', async (_name, other, variables) => {
    const { ask, counts } = await startShop(entity);
    await ask(query(''), { n: 0 });
    expect({ codes: codesOf(await ask(other, variables)), runs: counts.runs }).toEqual({
      codes: UNAVAILABLE,
      runs: 1,
    });
    expect(await ask(`# Laid out anew\n${query('  ')}`, { n: 0 })).toEqual({
      data: { add: { n: 1 } },
    });
  });

  it('is answered from the value if that was kept', async () => {
    const { ask, counts } = await startShop(plain);
    await ask(selecting('id'));
    expect({ retry: await ask(selecting('id: total')), runs: counts.runs }).toEqual({
      retry: { data: { add: { id: 5 } } },
      runs: 1,
    });
  });
});

describe("the app's interceptors", () => {
  it.each([
    ['the value', plain, { id: 1, total: 500 }],
    ['the answer, if the value was not kept', entity, { __typename: 'Order', ...FIRST.data.add }],
  ])('end on a replay, with %s, and no filter runs', async (_name, handle, result) => {
    const replays: unknown[] = [];
    const transact = async (context, next) => {
      const result = await lastValueFrom(next.handle());
      if (isReplay(context)) replays.push(result);
      return result;
    };
    const { askTwice, counts } = await startShop(handle, {
      intercept: (context, next) => of(transact(context, next)),
    });
    await askTwice();
    expect({ replays, filters: counts.filters }).toEqual({ replays: [result], filters: 0 });
  });

  it('can still refuse a replay', async () => {
    const refuse = (context) => (result) => {
      if (isReplay(context)) throw new GraphQLError('No.', { extensions: { code: 'FORBIDDEN' } });
      return result;
    };
    const { ask } = await startShop(entity, {
      intercept: (context, next) => next.handle().pipe(map(refuse(context))),
    });
    await ask();
    expect(codesOf(await ask())).toEqual(['FORBIDDEN']);
  });

  it('do not get their answer to a timeout recorded', async () => {
    const work = gate();
    const fallback = { first: 100, with: () => of({ message: 'Later' }) };
    const { ask, seen } = await startShop((run) => work.pass().then(() => plain(run)), {
      intercept: (_context, next) => next.handle().pipe(timeout(fallback)),
    });
    await ask();
    work.open();
    await seen('complete');
    expect(await ask()).toEqual(FIRST);
  });
});

describe('an early retry', () => {
  it('gets the answer, though the store is slow to take it', async () => {
    const store = new MemoryStore();
    const complete = (key, claim, record) =>
      sleep(100).then(() => store.complete(key, claim, record));
    const { askTwice } = await startShop(plain, {
      module: { store: tampered(store, { complete }) },
    });
    expect(await askTwice()).toEqual(FIRST);
  });

  it('waits for an answer whose fields are still being resolved', async () => {
    const field = gate();
    const { ask, counts } = await startShop(entity, {
      fields: { stock: () => field.pass().then(() => 1) },
    });
    const first = ask();
    await field.reached;
    const retry = ask();
    await sleep(100);
    field.open();
    expect({ answers: [await first, await retry], runs: counts.runs }).toEqual({
      answers: [FIRST, FIRST],
      runs: 1,
    });
  });
});

describe('options', () => {
  it('onReplay changes the value, from which the retry is then answered', async () => {
    const onReplay = (order) => ({ ...order, total: 0 });
    const { ask } = await startShop(plain, { options: { onReplay } });
    await ask();
    expect((await ask()).data.add.total).toBe(0);
  });

  it('recordIf frees the key, and no answer is recorded', async () => {
    const recordIf = (order) => order.id > 1;
    const { ask } = await startShop(entity, { options: { recordIf } });
    const answers = [await ask(), await ask(), await ask()];
    expect(answers.map(({ data }) => data.add.id)).toEqual(['1', '2', '2']);
  });

  it('maxResponseSize drops the value before the answer', async () => {
    const { askTwice } = await startShop((run) => ({ ...plain(run), notes: 'x'.repeat(150) }), {
      options: { maxResponseSize: 200 },
    });
    expect(await askTwice()).toEqual(FIRST);
  });

  it('maxResponseSize limits the answer, and the lost result is then logged', async () => {
    const { ask, counts } = await startShop(entity, { options: { maxResponseSize: 20 } });
    const first = await ask();
    expect({ first, codes: codesOf(await ask()), runs: counts.runs }).toEqual({
      first: FIRST,
      codes: UNAVAILABLE,
      runs: 1,
    });
    expect(logged('error')).toEqual([expect.stringContaining('could not keep a result')]);
  });
});

it("replays the value where Apollo's cache control is off", async () => {
  const { ApolloServerPluginCacheControlDisabled } = await import('@apollo/server/plugin/disabled');
  const { ask, counts } = await startShop(plain, {
    apollo: { plugins: [ApolloServerPluginCacheControlDisabled()] },
  });
  await ask();
  expect({ retry: (await ask()).data.add, runs: counts.runs }).toEqual({
    retry: { id: '1', total: 5, stock: 2 },
    runs: 1,
  });
});

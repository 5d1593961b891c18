// What is a key, and under which name it is stored.
import { describe, expect, it } from '@jest/globals';
import { Controller, Module, Post, Version, VersioningType } from '@nestjs/common';
import { RouterModule } from '@nestjs/core';
import { Idempotent, MemoryStore } from 'nestjs-idempotency';
import { ADAPTERS, expectRefusal, startApp, startRoute } from '../support/apps.js';
import { startMessage, startMethod } from '../support/calls.js';
import { ENTRY_POINTS, HANDLERS, numbered, ROUTES } from '../support/entry-points.js';
import { startIdempotency } from '../support/plain.js';
import { failureOf } from '../support/tools.js';

const MISSING = [
  'undefined',
  'stop:undefined',
  'null',
  'NaN',
  '[object Object]-1',
  '00000000-0000-0000-0000-000000000000',
  ['stop', null],
  ['stop', ''],
  ['stop', 'undefined'],
];

const codeOf = async (call) => {
  const { code, message } = await failureOf(call);
  return code ?? JSON.parse(message).code;
};

describe.each(ENTRY_POINTS)('on $kind', ({ start }) => {
  it.each([false, true])('a key that lacks its id is refused (hashKey: %s)', async (hashKey) => {
    const app = await start(numbered, { options: { hashKey } });
    for (const id of MISSING) {
      expect(await codeOf(app.call({ id }))).toBe('IDEMPOTENCY_KEY_INVALID');
    }
    expect(app.runs).toBe(0);
  });

  it('a list is a key, whose members stay apart', async () => {
    const app = await start(numbered, { options: { fingerprint: false } });
    const runs: number[] = [];
    for (const id of [['a', 1], ['a', '1'], ['a,1'], ['a1'], 'is-undefinedness', 'coupon:null']) {
      runs.push((await app.call({ id })).run);
    }
    expect(runs).toEqual([1, 1, 2, 3, 4, 5]);
  });
});

describe.each(HANDLERS)('on $kind', ({ start }) => {
  const module = { header: false } as const;

  it('a misspelt key refuses each call', async () => {
    const app = await start(numbered, { module, options: { key: 'misspelt' } });
    expect({ code: await codeOf(app.call()), runs: app.runs }).toEqual({
      code: 'IDEMPOTENCY_KEY_REQUIRED',
      runs: 0,
    });
  });

  it('under required: false, calls with no id all run', async () => {
    const app = await start(numbered, { module, options: { required: false } });
    for (const id of [undefined, undefined, 'stop:undefined', 'stop:undefined']) {
      await app.call({ id });
    }
    expect(app.runs).toBe(4);
  });

  it.each([
    ['a path', 'misspelt'],
    ['a function', ({ misspelt }) => ({ misspelt })],
  ])('a fingerprint that finds nothing refuses the call: %s', async (_name, fingerprint) => {
    const app = await start(numbered, { options: { fingerprint } });
    expect(await codeOf(app.call())).toMatch(/KEY_INVALID|MISUSE/);
    expect(app.runs).toBe(0);
  });

  it('a list as the scope is not its JSON text', async () => {
    const scopes = [['a', 'b'], '["a","b"]', ['a', 'b']];
    const app = await start(numbered, { options: { scope: () => scopes.shift() } });
    expect([await app.call(), await codeOf(app.call()), await app.call()]).toEqual([
      { run: 1 },
      'IDEMPOTENCY_KEY_REUSED',
      { run: 1 },
    ]);
  });
});

it('a service call has those rules for its scope and its fingerprint', async () => {
  const service = startIdempotency();
  const pay = (options) => service.execute('key', () => 'paid', { process: 'pay', ...options });
  await expect(pay({ fingerprint: undefined })).rejects.toThrow('compares nothing');
  await pay({ scope: ['a', 'b'] });
  await expect(pay({ scope: '["a","b"]' })).rejects.toThrow('another scope');
});

it.each(ADAPTERS)('a header that says "undefined" gets a 400 on %s', async (adapter) => {
  const app = await startRoute(adapter, numbered);
  expectRefusal(await app.send({ key: 'undefined' }), 400, 'KEY_INVALID');
});

it.each([
  (tenantId) => ({ id: 1, tenantId }),
  (tenantId) => ({ id: 1, meta: { tenantId } }),
  (tenantId) => ({ id: 1, detail: { tenantId } }),
])("a method does not give one tenant's result to another (%#)", async (of) => {
  const app = await startMethod(numbered);
  await app.call(of('a'));
  await expect(app.call(of('b'))).rejects.toThrow('another tenant');
  expect(await app.call({ ...of('a'), sentAt: 2 })).toEqual({ run: 1 });
});

describe('a request message', () => {
  it("does not get the reply to another's payload", async () => {
    const app = await startMessage(numbered);
    const order = (customer) => ({ id: 'order-1', customer });
    await app.call(order('ann'));
    expect((await failureOf(app.call(order('bob')))).message).toContain('another payload');
    expect(await app.call(order('ann'))).toEqual({ run: 1 });
  });

  it("may have a new trace, and a guard's fresh copy of its user", async () => {
    const app = await startMessage(numbered);
    const sent = (n, id = 'ann') => ({ id: 1, traceparent: n, user: { id, balance: n } });
    expect([await app.call(sent(1)), await app.call(sent(2))]).toEqual([{ run: 1 }, { run: 1 }]);
    expect((await failureOf(app.call(sent(1, 'bob')))).message).toContain('another payload');
  });

  it('may change its payload under fingerprint: false', async () => {
    const app = await startMessage(numbered, { options: { fingerprint: false } });
    await app.call({ id: 1, sentAt: 1 });
    expect(await app.call({ id: 1, sentAt: 2 })).toEqual({ run: 1 });
  });
});

describe.each(ADAPTERS)("a route's default process on %s", (adapter) => {
  const sent = (path) => ({ path, key: null, body: { id: 1 } });
  const options = { key: 'body.id', fingerprint: false };

  it('survives a new class name, method name, parameter name and global prefix', async () => {
    @Controller('orders')
    class Before {
      @Post(':id/pay') @Idempotent(options) pay() {
        return 'first';
      }
    }
    @Controller()
    class After {
      @Post('/orders/:orderId/pay') @Idempotent(options) settle() {
        return 'again';
      }
    }
    const module = { store: new MemoryStore() };
    const setUp = (app) => app.setGlobalPrefix('api');
    await (await startApp(adapter, { module, controllers: [Before] })).send(sent('/orders/1/pay'));
    const after = await startApp(adapter, { module, controllers: [After], setUp });
    expect((await after.send(sent('/api/orders/1/pay'))).text).toBe('first');
  });

  it('differs between versions, and between modules that are mounted apart', async () => {
    const mounted = (path: string) => {
      @Controller('orders')
      class Orders {
        @Post() @Version('1') @Idempotent(options) one() {
          return `${path} 1`;
        }
        @Post() @Version('2') @Idempotent(options) two() {
          return `${path} 2`;
        }
      }
      @Module({ controllers: [Orders] })
      class Part {}
      return { path, module: Part };
    };
    const parts = [mounted('shop'), mounted('admin')];
    const app = await startApp(adapter, {
      imports: [...parts.map(({ module }) => module), RouterModule.register(parts)],
      setUp: (nest) => nest.enableVersioning({ type: VersioningType.URI }),
    });
    const texts: string[] = [];
    for (const path of ['/v1/shop/orders', '/v2/shop/orders', '/v1/admin/orders']) {
      texts.push((await app.send(sent(path))).text);
    }
    expect(texts).toEqual(['shop 1', 'shop 2', 'admin 1']);
    expect(app.service.handlers[0]).toMatchObject({
      process: 'POST /shop/orders v1',
      route: 'POST /shop/orders',
    });
  });
});

describe.each(ROUTES)('a key that is imported for $kind', ({ start }) => {
  const response = { status: 201, body: { order: 1 } };
  const from = 'header';

  it('needs its route', async () => {
    const { service } = await start(numbered);
    await expect(service.resolve('key-1', { response }, { from })).rejects.toThrow(
      "route: 'POST /orders'",
    );
  });

  it('replays only there', async () => {
    const app = await start(numbered);
    await app.service.resolve('key-1', { response }, { from, route: 'post /things/7/' });
    expectRefusal(await app['send']({ path: '/things/8' }), 422, 'KEY_REUSED');
    expectRefusal(await app['send']({ path: '/things/7', method: 'DELETE' }), 422, 'KEY_REUSED');
    const { json } = await app['send']({ path: '/things/7', body: { any: 'body' } });
    expect({ json, runs: app.runs }).toEqual({ json: { order: 1 }, runs: 0 });
  });
});

it.each(ADAPTERS)(
  'an imported key may name its route as that is declared, on %s',
  async (adapter) => {
    @Controller('orders')
    class Orders {
      @Post(':id/pay') @Idempotent() pay() {}
    }
    const app = await startApp(adapter, { controllers: [Orders] });
    await app.service.resolve(
      'key-1',
      { value: 'paid' },
      { from: 'header', route: 'POST /orders/:n/pay' },
    );
    expect((await app.send({ path: '/orders/7/pay' })).text).toBe('paid');
  },
);

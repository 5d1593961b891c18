// Where the middleware and the plugin can stand: beside Nest, in front of it, and more than once.
import { describe, expect, it } from '@jest/globals';
import { IdempotencyService, MemoryStore } from 'nestjs-idempotency';
import { ADAPTERS, expectRefusal, expectReplay, startApp, startRoute } from '../../support/apps.js';
import {
  CONNECT_SERVERS,
  expressOf,
  listen,
  startConnect,
  startFastify,
  startIdempotency,
} from '../../support/plain.js';
import { logged, tampered } from '../../support/tools.js';

/** A handler for Connect and one for Fastify, and a store, which count their runs and claims. */
function counted() {
  const counts = { runs: 0, claims: 0 };
  const memory = new MemoryStore();
  const claim = (key, given) => (counts.claims++, memory.claim(key, given));
  return {
    counts,
    module: { store: tampered(memory, { claim }) },
    connect: (_request, response) => void response.end(`run ${++counts.runs}`),
    handler: async () => `run ${++counts.runs}`,
  };
}

async function expectClaimedOnce(app, counts) {
  const first = await app.send({ body: { amount: 1 } });
  expect({ text: first.text, ...counts }).toEqual({ text: 'run 1', runs: 1, claims: 1 });
  expectReplay(first, await app.send({ body: { amount: 1 } }));
  expect({ ...counts, errors: logged('error') }).toEqual({ runs: 1, claims: 2, errors: [] });
}

describe.each(ADAPTERS)('in Nest on %s', (adapter) => {
  it("the service's middleware protects a route that is mounted beside Nest", async () => {
    const { counts, connect, module } = counted();
    const app = await startApp(adapter, {
      module,
      setUp(nest) {
        nest.use('/things', nest.get(IdempotencyService).middleware({ required: true }));
        nest.use('/things', connect);
      },
    });
    await expectClaimedOnce(app, counts);
    expectRefusal(await app.send({ body: { amount: 2 } }), 422, 'KEY_REUSED');
    expectRefusal(await app.send({ key: null }), 400, 'KEY_REQUIRED');
    expect(await app.service.inspect('key-1', { from: 'header' })).toMatchObject({
      state: 'completed',
    });
    await app.seen('complete');
  });

  it('a request that passes the service and then @Idempotent() is claimed once', async () => {
    const { counts, handler, module } = counted();
    const keys: unknown[] = [];
    const app = await startRoute(adapter, ({ attempt }) => (keys.push(attempt.key), handler()), {
      module,
      setUp(nest) {
        const service = nest.get(IdempotencyService);
        return adapter === 'Express'
          ? nest.use(service.middleware())
          : nest.register(service.fastify());
      },
    });
    await expectClaimedOnce(app, counts);
    expect(keys).toEqual(['key-1']);
  });
});

it("the service's plugin protects a Fastify route that is declared beside Nest", async () => {
  const { counts, handler, module } = counted();
  const app = await startApp('Fastify', {
    module,
    setUp: (nest) =>
      nest.register(async (child) => {
        await child.register(nest.get(IdempotencyService).fastify());
        child.post('/things', handler);
      }),
  });
  await expectClaimedOnce(app, counts);
});

it.each(CONNECT_SERVERS)(
  'a request that passes two middlewares on %s is claimed once',
  async (server) => {
    const { counts, connect, module } = counted();
    const idempotency = startIdempotency(module);
    const chain = [idempotency.middleware({ ttl: '1h' }), idempotency.middleware(), connect];
    await expectClaimedOnce(await startConnect(server, chain), counts);
  },
);

it.each(ADAPTERS)(
  'a later protection whose options would be ignored refuses the request (%s)',
  async (adapter) => {
    const app = await startRoute(adapter, () => 'ran', {
      options: { scope: 'headers.x-account' },
      middleware: [startIdempotency().middleware()],
    });
    expect({ status: (await app.send()).status, runs: app.runs }).toEqual({ status: 500, runs: 0 });
    expect(logged('error')).toEqual([expect.stringContaining('its scope option would be ignored')]);
  },
);

it('a request that passes the plugin of a parent and of a child is claimed once', async () => {
  const { counts, handler, module } = counted();
  const idempotency = startIdempotency(module);
  const app = await startFastify(async (fastify) => {
    await fastify.register(idempotency.fastify());
    await fastify.register(async (child) => {
      await child.register(idempotency.fastify());
      child.post('/things', handler);
    });
  });
  await expectClaimedOnce(app, counts);
});

it.each(['Express 4', 'Express 5'] as const)(
  'a router in %s compares the whole path, wherever it is mounted',
  async (server) => {
    const express = expressOf(server);
    const router = express
      .Router()
      .post('/things', startIdempotency().middleware(), counted().connect);
    const app = await listen(express().use('/a', router).use('/b', router));
    const first = await app.send({ path: '/a/things' });
    expectRefusal(await app.send({ path: '/b/things' }), 422, 'KEY_REUSED');
    expectReplay(first, await app.send({ path: '/a/things' }));
  },
);

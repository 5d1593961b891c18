// In an app with follow-ups, middleware takes a random key for a request that has none. A later protection may still find one.
import { describe, expect, it } from '@jest/globals';
import express from 'express';
import { IdempotencyService } from 'nestjs-idempotency';
import { startRoute, type AdapterName } from '../../support/apps.js';
import { listen, startFastify, startIdempotency } from '../../support/plain.js';
import { collect, Shop, SOLD, useShop } from '../../support/shop.js';
import { inTransaction } from '../../support/stores.js';
import { describeWith, down, logged } from '../../support/tools.js';

const startNest =
  (adapter: AdapterName) =>
  (handle, { module, options }) =>
    startRoute(adapter, ({ attempt }) => handle(attempt), {
      module,
      options,
      setUp(app) {
        const service = app.get(IdempotencyService);
        return adapter === 'Express'
          ? void app.use(service.middleware())
          : app.register(service.fastify());
      },
    });

const STACKS = {
  'route middleware on Express': async (handle, { module, options }) => {
    const service = startIdempotency(module);
    const app = express()
      .use(express.json(), service.middleware())
      .post('/things', service.middleware(options), async (req, res) =>
        res.json(await handle(req['idempotency'])),
      )
      .use((_error, _req, res, _next) => res.sendStatus(500));
    return { service, ...(await listen(app)) };
  },
  "a child's plugin on Fastify": async (handle, { module, options }) => {
    const service = startIdempotency(module);
    const client = await startFastify(async (fastify) => {
      await fastify.register(service.fastify());
      await fastify.register(async (child) => {
        await child.register(service.fastify(options));
        child.post('/things', (request) => handle(request.idempotency));
      });
    });
    return { service, ...client };
  },
  'a Nest route on Express': startNest('Express'),
  'a Nest route on Fastify': startNest('Fastify'),
};

describeWith(['postgres'], 'app-wide middleware with follow-ups', () => {
  const { newStore, skipWaiting, write, rows, pool } = useShop();

  describe.each(Object.entries(STACKS))('in front of %s', (name, start) => {
    /** The first run throws after its charge. */
    async function open(options) {
      const [store, shop] = [await newStore(), new Shop()];
      let runs = 0;
      const checkout = async (attempt) => {
        const run = ++runs;
        await shop.chargeIn(attempt);
        if (run === 1) await down();
        await attempt.afterCommit('paid');
        if (attempt.tx) await write(attempt.tx);
        else {
          await inTransaction(pool(), (tx) =>
            write(tx).then(() => attempt.completeIn(tx, { run })),
          );
        }
        return { run };
      };
      const { service, send } = await start(checkout, { module: { store }, options });
      shop.register(service);
      return async (...requests: object[]) => {
        const answers: string[] = [];
        for (const sent of requests) {
          const { status, replayed } = await send(sent);
          answers.push(replayed ? `${status} again` : `${status}`);
        }
        await service.runFollowUps();
        await skipWaiting(store);
        await service.runFollowUps();
        return {
          answers,
          runs,
          charges: shop.charges.size,
          books: { orders: await rows(), taken: shop.taken, events: shop.paid.length },
          running: await collect(service.list({ state: 'running' })),
          errors: logged('error').filter((line) => !line.includes('down')),
        };
      };
    }
    const clean = { books: SOLD, running: [], errors: [] };
    const inBody = { key: null, body: { id: 'order-1' } };

    it.each([
      ['in the header', {}, {}],
      ['that only the route finds', { key: 'body.id' }, inBody],
    ])('resumes and replays by a key %s', async (_where, options, sent) => {
      const sendAll = await open(options);
      expect(await sendAll(sent, sent, sent)).toEqual({
        ...clean,
        answers: ['500', '200', '200 again'],
        runs: 2,
        charges: 1,
      });
    });

    it.each(name.includes('Nest') ? [{}, { transactional: true }] : [{}])(
      'undoes and follows requests with no key, under %j',
      async (options) => {
        const sendAll = await open(options);
        expect(await sendAll({ key: null }, { key: null })).toEqual({
          ...clean,
          answers: ['500', '200'],
          runs: 2,
          charges: 2,
        });
      },
    );

    it('does not let its random key pass for one that the route requires', async () => {
      const sendAll = await open({ required: true });
      expect(await sendAll({ key: null })).toMatchObject({
        answers: ['400'],
        runs: 0,
        running: [],
      });
    });
  });
});

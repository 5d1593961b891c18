import { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { describe, expect, it } from '@jest/globals';
import { Body, HttpException, RequestTimeoutException, UseInterceptors } from '@nestjs/common';
import { catchError, concatMap, finalize, from, lastValueFrom, mergeMap, race } from 'rxjs';
import {
  ADAPTERS,
  expectRefusal,
  expectReplay,
  hijacked,
  startRoute,
  type RouteSpec,
} from '../support/apps.js';
import { useLedger } from '../support/ledger.js';
import { until } from '../support/servers/process.js';
import { inTransaction } from '../support/stores.js';
import { down, describeWith, failureOf, gate, logged } from '../support/tools.js';

class Entity {
  constructor(readonly run: number) {}
}

describeWith(['postgres'], 'a transactional route', () => {
  const { newStore, write, writeTwice, rows, pool, untilNoTransaction } = useLedger();

  describe.each(ADAPTERS)('on %s', (adapter) => {
    const start = async (handle, spec: RouteSpec = {}) =>
      startRoute(adapter, async (given) => (await write(given.attempt.tx), handle(given)), {
        ...spec,
        options: { transactional: true, ...spec.options },
        module: { store: await newStore(), ...spec.module },
      });
    const passthrough = { passthrough: true };

    it('replays the real response of a value that holds an entity, and logs nothing', async () => {
      const app = await start(({ run }) => new Entity(run));
      expectReplay(await app.send(), await app.send());
      expect({
        rows: await rows(),
        events: app.events.map(({ type }) => type),
        logs: [...logged('warn'), ...logged('error')],
      }).toEqual({ rows: 1, events: ['miss', 'complete', 'hit'], logs: [] });
    });

    it('gives a duplicate the response that is about to replace "done"', async () => {
      const slow = gate();
      const interceptor = {
        intercept: (_, next) =>
          next.handle().pipe(concatMap((value) => slow.pass().then(() => value))),
      };
      const store = await newStore();
      const claim = store.claim.bind(store);
      store.claim = (key, given) =>
        claim(key, given).then((found) => (found.state === 'completed' && slow.open(), found));
      const app = await start(({ run }) => new Entity(run), {
        module: { store },
        decorators: [UseInterceptors(interceptor)],
      });
      const first = app.send();
      await slow.reached;
      const second = await app.send();
      expectReplay(await first, second);
    });

    it('does not answer 200 with no key after an SQL error that it swallowed', async () => {
      const app = await start(({ attempt }) => attempt.tx.query('nonsense').catch(() => 'fine'));
      expect((await app.send({ key: null })).status).toBe(500);
    });

    it("keeps requests apart behind a decorator that runs one in another's context", async () => {
      const [queue, queued] = [new Array<() => void>(), gate()];
      const Throttled: MethodDecorator = (_target, _name, descriptor: PropertyDescriptor) => {
        descriptor.value = new Proxy(descriptor.value, {
          apply: (method, self, args) =>
            new Promise((resolve) => {
              if (queue.push(() => resolve(method.apply(self, args))) === 1) {
                void queued.pass().then(() => queue[1]());
              }
              if (queue.length === 1) queue[0]();
            }),
        });
      };
      const app = await start(({ req }) => req.body, { decorators: [Throttled] });
      const as = (owner) => app.send({ key: owner, body: { owner } });
      const first = await as('alice');
      const second = as('bob');
      await until('the second call', () => queue.length === 2);
      queued.open();
      await second;
      expectReplay(first, await as('alice'));
    });

    it('rolls back a thrown 402, which replays', async () => {
      const app = await start(() => Promise.reject(new HttpException('declined', 402)));
      expectReplay(await app.send(), await app.send());
      expect({ runs: app.runs, rows: await rows() }).toEqual({ runs: 1, rows: 0 });
    });

    it('commits a 402 that it returns, which replays', async () => {
      const app = await start(({ res, run }) => (res.status(402), new Entity(run)), passthrough);
      expectReplay(await app.send(), await app.send());
      expect({ runs: app.runs, rows: await rows() }).toEqual({ runs: 1, rows: 1 });
    });

    it.each([
      ['throws', down],
      ['fails at COMMIT', ({ attempt }) => writeTwice(attempt.tx)],
      ['returns with a 500 set', ({ res }) => (res.status(500), 'failed')],
      ['swallows an SQL error', ({ attempt }) => attempt.tx.query('nonsense').catch(() => 'fine')],
    ])('rolls back and frees the key if it %s', async (_name, fail) => {
      const app = await start((given) => (given.run === 1 ? fail(given) : 'paid'), passthrough);
      const [first, second] = [await app.send(), await app.send()];
      expect({ first: first.status, second: second.text, rows: await rows() }).toEqual({
        first: 500,
        second: 'paid',
        rows: 1,
      });
    });

    it('rolls back and frees the key after a 500 that it sends itself', async () => {
      const app = await start(
        ({ res, run }) => (run === 1 ? void res.status(500).send() : 'paid'),
        passthrough,
      );
      const first = await app.send();
      // That response does not wait for the rollback, and until then the key is in use.
      await until('the key to be freed', () =>
        app.events.some(({ type }) => /^(skip|release)$/.test(type)),
      );
      expect({ first: first.status, second: (await app.send()).text, rows: await rows() }).toEqual({
        first: 500,
        second: 'paid',
        rows: 1,
      });
    });

    it('commits a success that cacheable leaves out, and does not run it again', async () => {
      const app = await start(() => 'paid', { options: { cacheable: (status) => status === 201 } });
      const texts = [(await app.send()).text, (await app.send()).text];
      expect({ texts, rows: await rows() }).toEqual({ texts: ['paid', 'paid'], rows: 1 });
    });

    it('opens its transaction after the pipes, and for a request with no key too', async () => {
      const order: string[] = [];
      const run = (work) => (order.push('begin'), inTransaction(pool(), work));
      const app = await start(down, {
        module: { transactions: { run } },
        parameters: [
          Body({ transform: async () => void order.push(await Promise.resolve('pipe')) }),
        ],
      });
      for (const key of ['key', null]) await app.send({ key });
      expect({ order, rows: await rows() }).toEqual({
        // The first is the boot's.
        order: ['begin', 'pipe', 'begin', 'pipe', 'begin'],
        rows: 0,
      });
    });

    it('holds a response that it sends itself until the commit, and drops it if that fails', async () => {
      const app = await start(async ({ res, attempt, run }) => {
        res.status(201).send('paid');
        if (run === 1) await writeTwice(attempt.tx);
      }, passthrough);
      expectRefusal(await app.send(), 409, 'KEY_IN_USE');
      const first = await app.send();
      expect(await rows()).toBe(1);
      expectReplay(first, await app.send());
    });

    it('gives up on a handler that waits for its own response, which waits for the commit', async () => {
      const app = await start(({ raw }) => pipeline(Readable.from(['paid']), raw), {
        ...passthrough,
        options: { lease: 200 },
      });
      await failureOf(app.send());
      await untilNoTransaction();
      await until(
        'a free key',
        async () => !(await app.service.inspect('key-1', { from: 'header' })),
      );
      expect(await rows()).toBe(0);
    });

    it.each(['hang-up', 'timeout'])(
      'commits after a %s, and leaves no transaction open',
      async (fault) => {
        const [work, client] = [gate(), new AbortController()];
        let isArmed = fault === 'timeout';
        const fire = from(work.reached).pipe(
          mergeMap(() => ((isArmed = false), Promise.reject(new RequestTimeoutException()))),
        );
        const timeout = {
          intercept: (_, next) => (isArmed ? race(next.handle(), fire) : next.handle()),
        };
        const app = await start(() => work.pass().then(() => 'paid'), {
          decorators: [UseInterceptors(timeout)],
        });
        const first = app.send({ signal: client.signal }).catch(() => undefined);
        await work.reached;
        if (fault === 'hang-up') client.abort();
        await first;
        expectRefusal(await app.send(), 409, 'KEY_IN_USE');
        work.open();
        await Promise.all([app.seen('complete'), untilNoTransaction()]);
        expect({ text: (await app.send()).text, runs: app.runs, rows: await rows() }).toEqual({
          text: 'paid',
          runs: 1,
          rows: 1,
        });
      },
    );

    describe('and completeIn, in the transaction of an interceptor', () => {
      const owning = (finish) => ({
        intercept: (context, next) =>
          from(
            inTransaction(pool(), async (tx) => {
              context.getArgByIndex(0).tx = tx;
              return finish(await lastValueFrom(next.handle()));
            }),
          ),
      });
      const pay = async ({ req, attempt, run }) => {
        await write(req.tx);
        await attempt.completeIn(req.tx, { run });
        return { run };
      };

      it('is not done if the interceptor rolls back, and is once it commits', async () => {
        const app = await startRoute(adapter, pay, {
          module: { store: await newStore() },
          decorators: [UseInterceptors(owning((value) => (value.run === 1 ? down() : value)))],
        });
        expect((await app.send()).status).toBe(500);
        const first = await app.send();
        expectReplay(first, await app.send());
        expect({ json: first.json, rows: await rows() }).toEqual({ json: { run: 2 }, rows: 1 });
        await untilNoTransaction();
      });
    });

    it("ends an interceptor's transaction on a replay, if only an error makes it roll back", async () => {
      const interceptor = {
        async intercept(context, next) {
          const tx = (context.getArgByIndex(0).tx = await pool().connect());
          await tx.query('BEGIN');
          return next.handle().pipe(
            concatMap((value) => tx.query('COMMIT').then(() => value)),
            catchError((error: Error) => tx.query('ROLLBACK').then(() => Promise.reject(error))),
            finalize(() => tx.release()),
          );
        },
      };
      const app = await start(({ run }) => ({ run }), {
        module: { transactions: { current: (context) => context?.switchToHttp().getRequest().tx } },
        decorators: [UseInterceptors(interceptor)],
      });
      expectReplay(await app.send(), await app.send());
      await untilNoTransaction();
      expect({ rows: await rows(), errors: logged('error') }).toEqual({ rows: 1, errors: [] });
    });

    it('records a result that follows a rollback which the handler has dealt with', async () => {
      const app = await startRoute(
        adapter,
        ({ attempt, run }) =>
          inTransaction(pool(), (tx) => attempt.completeIn(tx, 'paid').then(down)).catch(() => ({
            run,
          })),
        { module: { store: await newStore() } },
      );
      expectReplay(await app.send(), await app.send());
    });
  });

  it.each(ADAPTERS)(
    'is not marked as done while it streams inside its transaction, on %s',
    async (adapter) => {
      const work = gate();
      const app = await startRoute(
        adapter,
        async (given) => {
          await write(given.attempt.tx);
          hijacked(given).writeHead(200, { 'content-length': 25_000_000 }).write('half');
          await work.pass();
        },
        {
          passthrough: true,
          options: { transactional: true },
          module: { store: await newStore() },
        },
      );
      const response = await app.open();
      for (let trip = 0; trip < 5; trip++) expectRefusal(await app.send(), 409, 'KEY_IN_USE');
      expect(await rows()).toBe(0);
      response.destroy();
    },
  );
});

import { AsyncLocalStorage } from 'node:async_hooks';
import { describe, expect, it, jest } from '@jest/globals';
import {
  ConflictException,
  Injectable,
  RequestTimeoutException,
  Scope,
  UseInterceptors,
} from '@nestjs/common';
import { FollowUp, IdempotencyService, webhook, type FollowUpCall } from 'nestjs-idempotency';
import { concat, firstValueFrom, from, mergeMap, NEVER, of, race, retry } from 'rxjs';
import {
  ADAPTERS,
  expectRefusal,
  expectReplay,
  startContext,
  startRoute,
} from '../../support/apps.js';
import { CALLS, startMessage, startMethod } from '../../support/calls.js';
import { ENTRY_POINTS, HANDLERS, ROUTES } from '../../support/entry-points.js';
import { until } from '../../support/servers/process.js';
import { collect, NOTHING, Shop, SOLD, useShop } from '../../support/shop.js';
import { inTransaction } from '../../support/stores.js';
import { describeWith, down, failureOf, gate, logged } from '../../support/tools.js';

describeWith(['postgres'], 'follow-ups', () => {
  const { newStore, skipWaiting, write, rows, pool } = useShop();

  /** The handler charges, and then does what `script` says for that run. */
  async function open(
    start,
    script: ((given) => unknown)[],
    { module = {}, ...spec }: Record<string, object> = {},
  ) {
    const [store, shop] = [await newStore(), new Shop()];
    const handle = async (given) => {
      await shop.chargeIn(given.attempt);
      return script[given.run - 1](given);
    };
    const app = await start(handle, { ...spec, module: { store, ...module } });
    shop.register(app.service);
    const books = async () => {
      await app.service.runFollowUps();
      await skipWaiting(store);
      await app.service.runFollowUps();
      return { orders: await rows(), taken: shop.taken, events: shop.paid.length };
    };
    return Object.assign(app, { shop, books });
  }

  const order = async (attempt, tx = attempt.tx) => {
    await write(tx);
    await attempt.afterCommit('paid');
    return { key: attempt.key ?? null };
  };
  const byHand = ({ attempt }) =>
    inTransaction(pool(), async (tx) => {
      const result = await order(attempt, tx);
      await attempt.completeIn(tx, result);
      return result;
    });

  it.each(ENTRY_POINTS)('work on $kind', async ({ start }) => {
    const app = await open(start, [down, byHand, down]);
    await failureOf(app.call());
    await app.call();
    await failureOf(app.call({ id: 'key-2' }));
    expect({ books: await app.books(), charges: app.shop.charges.size }).toEqual({
      books: SOLD,
      charges: 2,
    });
    await failureOf(app.call({ id: 'key-2' }));
    expect({ runs: app.runs, refusal: app.events?.at(-1)?.code ?? 'IDEMPOTENCY_UNDONE' }).toEqual({
      runs: 3,
      refusal: 'IDEMPOTENCY_UNDONE',
    });
  });

  it.each(HANDLERS)('work with no key on $kind, and keep its tenant', async ({ start }) => {
    const app = await open(start, [down, byHand], {
      options: { required: false },
      module: { tenant: () => 'acme' },
    });
    await failureOf(app.call({}));
    expect({
      answer: await app.call({}),
      books: await app.books(),
      tenants: [...app.shop.refunds, ...app.shop.paid].map(({ tenant }) => tenant),
    }).toEqual({
      answer: { key: null },
      books: SOLD,
      tenants: ['acme', 'acme'],
    });
  });

  it.each(HANDLERS)(
    'leave the store alone for a call with no key that uses none, on $kind',
    async ({ start }) => {
      const handle = ({ attempt }) =>
        attempt.step('any', () => new WeakMap()).then(() => ({ run: 1 }));
      const store = await newStore();
      const app = await start(handle, { options: { required: false }, module: { store } });
      const claim = jest.spyOn(store, 'claim');
      new Shop().register(app.service);
      expect({
        answer: await app.call({}),
        claims: claim.mock.calls,
        keys: await collect(app.service.list()),
      }).toEqual({ answer: { run: 1 }, claims: [], keys: [] });
    },
  );

  describe('with no key', () => {
    const keyless = { required: false, transactional: true };

    it("commit with the caller's transaction, however old its snapshot is", async () => {
      const callers = new AsyncLocalStorage();
      const module = { transactions: { current: () => callers.getStore() } };
      const app = await open(startMethod, [({ attempt }) => order(attempt)], {
        options: keyless,
        module,
      });
      await inTransaction(pool(), async (tx) => {
        await tx.query('SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1');
        await callers.run(tx, () => app.call({}));
      });
      expect(await app.books()).toEqual(SOLD);
    });

    it.each([
      [
        'commit once if run tries again after a lost answer',
        (work) => inTransaction(pool(), work).then(() => inTransaction(pool(), work)),
        undefined,
        SOLD,
      ],
      [
        'fail if run hides a rollback',
        (work) => inTransaction(pool(), (tx) => work(tx).then(down)).catch(() => undefined),
        'IDEMPOTENCY_MISUSE',
        NOTHING,
      ],
    ])('%s', async (_, run, code, books) => {
      let isBooted = false;
      const transactions = { run: (work) => (isBooted ? run(work) : inTransaction(pool(), work)) };
      const app = await open(startMethod, [({ attempt }) => order(attempt)], {
        options: keyless,
        module: { transactions },
      });
      isBooted = true;
      const ended = await app.call({}).catch((error) => error);
      expect({ code: ended.code, runs: app.runs, books: await app.books() }).toEqual({
        code,
        runs: 1,
        books,
      });
    });

    it('commit when a decorator runs its transaction again', async () => {
      const [callers, shop] = [new AsyncLocalStorage(), new Shop()];
      const twice = (_target, _name, descriptor) => {
        const method = descriptor.value;
        descriptor.value = function (...args) {
          const once = () =>
            inTransaction(pool(), (tx) => callers.run(tx, () => method.apply(this, args)));
          return once().catch(once);
        };
      };
      const handle = ({ attempt, run }) =>
        run === 1 ? down() : shop.chargeIn(attempt).then(() => order(attempt));
      const app = await startRoute('Express', handle, {
        decorators: [twice],
        module: { store: await newStore(), transactions: { current: () => callers.getStore() } },
      });
      shop.register(app.service);
      const { status } = await app.send({ key: null });
      await app.service.runFollowUps();
      expect({ status, orders: await rows(), taken: shop.taken, events: shop.paid.length }).toEqual(
        { status: 200, ...SOLD },
      );
    });

    it('undo nothing of work that has answered before its first step', async () => {
      const [store, shop, ended] = [await newStore(), new Shop(), gate()];
      const handle = ({ res, attempt }) =>
        void res.status(202).end(() => shop.chargeIn(attempt).then(ended.open));
      const app = await startRoute('Express', handle, { ownsResponse: true, module: { store } });
      shop.register(app.service);
      await app.send({ key: null });
      await ended.pass();
      await skipWaiting(store);
      await app.service.runFollowUps();
      expect({
        taken: shop.taken,
        failed: (await collect(app.service.list({ state: 'failed' }))).length,
      }).toEqual({ taken: 1, failed: 1 });
    });

    it('refuse one that comes after the work has ended', async () => {
      let late;
      const app = await startMethod(({ attempt }) => void (late = attempt), {
        options: keyless,
        module: { store: await newStore() },
      });
      new Shop().register(app.service);
      await app.call({});
      await expect(late.afterCommit('paid')).rejects.toThrow('after the work had ended');
    });

    it('undo what is known at once, although a later step has thrown', async () => {
      const app = await open(
        startMethod,
        [({ attempt }) => app.shop.chargeIn(attempt, { step: 'tip', after: down })],
        { options: keyless },
      );
      await failureOf(app.call({}));
      await app.service.runFollowUps();
      expect({ early: app.shop.refunds.map(({ data }) => data), books: await app.books() }).toEqual(
        { early: [{ id: 1 }], books: NOTHING },
      );
    });

    it.each([
      ['commits', byHand, SOLD, 0],
      ['fails', down, { ...NOTHING, taken: 1 }, 1],
    ])(
      'undo nothing of work that has answered first, and then %s',
      async (_, end, books, failed) => {
        const [answered, ended] = [gate(), gate()];
        const answerFirst = (given) => {
          given.res.status(202).end();
          void answered
            .pass()
            .then(() => end(given))
            .then(ended.open, ended.open);
        };
        const app = await open(
          (handle, spec) => startRoute('Express', handle, spec),
          [answerFirst],
          { ownsResponse: true as never },
        );
        await app.send({ key: null });
        await until(
          'its point of no return',
          async () =>
            (await pool().query(`SELECT FROM "${app.service.config.store.prefix}_outbox"`))
              .rowCount === 2,
        );
        answered.open();
        await ended.pass();
        expect({
          books: await app.books(),
          failed: (await collect(app.service.list({ state: 'failed' }))).length,
        }).toEqual({ books, failed });
      },
    );

    it('keep slow work from being undone, and undone work from committing', async () => {
      const slow = gate();
      const app = await open(
        startMethod,
        [({ attempt }) => slow.pass().then(() => order(attempt))],
        {
          options: { ...keyless, undoAfter: 1 },
        },
      );
      const call = failureOf(app.call({}));
      await slow.reached;
      await app.service.runFollowUps();
      const { taken } = app.shop;
      await app.books();
      slow.open();
      expect({ taken, code: (await call).code, books: await app.books() }).toEqual({
        taken: 1,
        code: 'IDEMPOTENCY_UNDONE',
        books: NOTHING,
      });
    });

    it.each([...CALLS, ...ROUTES.slice(0, 2)])(
      'fail a call that ends with no transaction on $kind',
      async ({ start }) => {
        const app = await open(start, [() => 'charged'], { options: { required: false } });
        await failureOf(app.call({}));
        expect({ taken: (await app.books()).taken, logged: logged('error')[0] }).toEqual({
          taken: 1,
          logged: expect.stringContaining('Set transactional: true'),
        });
      },
    );

    it("do not hold back a message's replies until its stream has ended", async () => {
      const app = await startMessage(() => concat(of('first'), NEVER), {
        options: { required: false },
        module: { store: await newStore() },
      });
      new Shop().register(app.service);
      expect(await firstValueFrom(app.client.send('create', {}))).toBe('first');
    });
  });

  it.each(ENTRY_POINTS)('fail a call that ends with no transaction on $kind', async ({ start }) => {
    const app = await open(start, [() => 'charged']);
    await failureOf(app.call());
    await failureOf(app.call());
    expect({
      runs: app.runs,
      taken: (await app.books()).taken,
      logged: logged('error')[0],
    }).toEqual({
      runs: 1,
      taken: 1,
      logged: expect.stringContaining('Set transactional: true'),
    });
  });

  describe.each(ADAPTERS)('on a transactional route on %s', (adapter) => {
    const onRoute = (handle, spec) =>
      startRoute(adapter, handle, { ...spec, options: { transactional: true, ...spec.options } });
    const soldOut = () => Promise.reject(new ConflictException('Sold out.'));

    it('undo a recorded failure at once, which goes on replaying and cannot be forgotten', async () => {
      const app = await open(onRoute, [down, soldOut]);
      await app.send();
      const first = await app.send();
      await app.service.runFollowUps();
      const [{ ref }] = (await collect(app.service.list())) as [{ ref }];
      expect({
        status: first.status,
        taken: app.shop.taken,
        forgotten: await app.service.forget(ref, { from: 'ref' }),
      }).toEqual({ status: 409, taken: 0, forgotten: false });
      expectReplay(first, await app.send());
    });

    it.each([
      ['returned', ({ res }) => (res.status(409), 'Sold out.'), {}],
      ['sent', ({ res }) => void res.status(409).send('Sold out.'), {}],
      ['too large to keep', ({ res }) => (res.status(409), 'Sold out.'), { maxResponseSize: 0 }],
    ])('roll back and undo a failure that is %s', async (_, fail, options) => {
      const app = await open(onRoute, [(given) => order(given.attempt).then(() => fail(given))], {
        passthrough: true as never,
        options,
      });
      const { status } = await app.send();
      await app.service.runFollowUps();
      expect({ status, taken: app.shop.taken, books: await app.books() }).toEqual({
        status: 409,
        taken: 0,
        books: NOTHING,
      });
    });

    it('leave a step with no value for later, when they undo the rest at once', async () => {
      const timesOut = ({ attempt }) =>
        app.shop.chargeIn(attempt, { step: 'tip', after: down }).catch(soldOut);
      const app = await open(onRoute, [timesOut]);
      await app.send();
      await app.service.runFollowUps();
      expect({ early: app.shop.refunds.map(({ data }) => data), books: await app.books() }).toEqual(
        { early: [{ id: 1 }], books: NOTHING },
      );
    });

    it('hold a recorded failure past the point of no return, until it is resolved', async () => {
      const ship = ({ attempt }) =>
        attempt.step('ship', () => 1, { transactional: false }).then(soldOut);
      const app = await open(onRoute, [ship]);
      await app.send();
      await app.service.runFollowUps();
      const failed = () => collect<{ ref }>(app.service.list({ state: 'failed' }));
      const [found] = await failed();
      const resolved = await app.service.resolve(found.ref, { value: 'shipped' }, { from: 'ref' });
      expect({
        resolved,
        failed: await failed(),
        retry: (await app.send()).text,
        taken: (await app.books()).taken,
      }).toEqual({ resolved: true, failed: [], retry: 'shipped', taken: 1 });
    });

    it('answer a late retry with a 410, and acknowledge a late webhook', async () => {
      const [route, hook] = [
        await open(onRoute, [down]),
        await open(onRoute, [down], { options: webhook({ key: 'body.id' }) }),
      ];
      const late = async (app) => {
        await app.send({ body: { id: 1 } });
        await app.books();
        return app.send({ body: { id: 1 } });
      };
      expectRefusal(await late(route), 410, 'UNDONE');
      expect({
        status: (await late(hook)).status,
        runs: hook.runs,
        logged: logged('error').at(-1),
      }).toEqual({
        status: 200,
        runs: 1,
        logged: expect.stringContaining('whose work was undone'),
      });
      expect(
        [route, hook].map(({ service }) => service.handlers[0].config.undoAfter / 3_600_000),
      ).toEqual([1, 35 * 24 - 1]);
    });

    it('work with no key, whose response is not kept', async () => {
      const app = await open(onRoute, [soldOut, ({ attempt }) => order(attempt)]);
      const statuses = [
        (await app.send({ key: null })).status,
        (await app.send({ key: null })).status,
      ];
      const kept = await Promise.all(
        (await collect<{ ref }>(app.service.list())).map(({ ref }) =>
          app.service.inspect(ref, { from: 'ref' }),
        ),
      );
      expect({
        statuses,
        books: await app.books(),
        kept: kept.map(({ result }) => result).sort(),
      }).toEqual({ statuses: [409, 200], books: SOLD, kept: ['not-kept', 'undone'] });
    });

    it('undo each try of a call with no key that an interceptor makes', async () => {
      const shop = new Shop();
      const handle = ({ attempt, run }) =>
        run === 1 ? shop.chargeIn(attempt).then(down) : 'sold out';
      const app = await onRoute(handle, {
        module: { store: await newStore() },
        decorators: [UseInterceptors({ intercept: (_, next) => next.handle().pipe(retry(1)) })],
      });
      shop.register(app.service);
      const { text } = await app.send({ key: null });
      await app.service.runFollowUps();
      expect({ text, charges: shop.charges.size, taken: shop.taken }).toEqual({
        text: 'sold out',
        charges: 1,
        taken: 0,
      });
    });

    it('let a handler commit after a timeout has answered', async () => {
      const slow = gate();
      const timedOut = from(slow.reached).pipe(
        mergeMap(() => Promise.reject(new RequestTimeoutException())),
      );
      const app = await open(onRoute, [({ attempt }) => slow.pass().then(() => order(attempt))], {
        decorators: [UseInterceptors({ intercept: (_, next) => race(next.handle(), timedOut) })],
      });
      const { status } = await app.send();
      slow.open();
      await until('the commit', async () => (await rows()) === 1);
      expect({ status, books: await app.books() }).toEqual({ status: 408, books: SOLD });
    });

    it.each(['key', null])(
      "keep a returned failure from committing in the caller's transaction (key: %s)",
      async (key) => {
        const intercept = (context, next) =>
          from(
            inTransaction(
              pool(),
              (tx) => ((context.getArgByIndex(0).tx = tx), firstValueFrom(next.handle())),
            ),
          );
        const app = await open(
          onRoute,
          [({ attempt, res }) => order(attempt).then(() => void res.status(409))],
          {
            passthrough: true as never,
            decorators: [UseInterceptors({ intercept })],
            module: { transactions: { current: (context) => context?.getArgByIndex(0).tx } },
          },
        );
        expect({ status: (await app.send({ key })).status, books: await app.books() }).toEqual({
          status: 500,
          books: NOTHING,
        });
      },
    );

    it('refuse completeIn under the status of a failure', async () => {
      const app = await open(onRoute, [(given) => (given.res.status(402), byHand(given))], {
        passthrough: true as never,
        options: { transactional: false },
      });
      expect({ status: (await app.send()).status, books: await app.books() }).toEqual({
        status: 500,
        books: NOTHING,
      });
    });

    it('refuse an undo in a call that the handler makes', async () => {
      const inner = () =>
        app.service.execute('inner', (attempt) => app.shop.chargeIn(attempt), {
          process: 'inner',
          transactional: true,
        });
      const app = await open(onRoute, [inner]);
      expect({ status: (await app.send()).status, charges: app.shop.charges.size }).toEqual({
        status: 500,
        charges: 1,
      });
    });
  });

  describe('@FollowUp()', () => {
    @Injectable()
    class Events {
      readonly published: unknown[] = [];

      @FollowUp('paid')
      publish({ data }: FollowUpCall<number>) {
        this.published.push(data);
      }
    }

    it('registers a method, an inherited one too, before any hook', async () => {
      @Injectable()
      class Early extends Events {
        constructor(private readonly service: IdempotencyService) {
          super();
        }
        onModuleInit() {
          return this.service.execute('key', (attempt) => attempt.afterCommit('paid', 1), {
            process: 'pay',
            transactional: true,
          });
        }
      }
      const { app, service } = await startContext({
        module: { store: await newStore() },
        providers: [Early],
      });
      await service.runFollowUps();
      expect(app.get(Early).published).toEqual([1]);
    });

    it.each([
      ['a name that two classes have', [Events, class Other extends Events {}], /registered twice/],
      [
        'a request-scoped provider',
        [{ provide: Events, useClass: Events, scope: Scope.REQUEST }],
        /Events.publish is a follow-up/,
      ],
    ])('stops the boot for %s', async (_, providers, message) => {
      await expect(
        startContext({ module: { store: await newStore() }, providers }),
      ).rejects.toThrow(message);
    });

    it('stops the boot if the outbox table is missing', async () => {
      const store = await newStore();
      await pool().query(`DROP TABLE "${store.info.prefix}_outbox"`);
      await expect(startContext({ module: { store }, providers: [Events] })).rejects.toThrow(
        'migrate()',
      );
    });
  });
});

import { afterAll, afterEach, beforeAll, describe, expect, it } from '@jest/globals';
import { UseInterceptors, type NestInterceptor } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { from, lastValueFrom } from 'rxjs';
import type { DataSource, EntityManager } from 'typeorm';
import { withInterceptor } from '../../../docs/snippets/ambient.js';
import type { CallSpec } from '../../support/calls.js';
import { collect, Shop, SOLD } from '../../support/shop.js';
import { clsService, nestjsCls, typeOrmTransactional, type Ambient } from './ambient.js';
import { MESSAGE, METHOD, ROUTES } from './entry-points.js';
import { BREAK_AT_COMMIT, startPostgresServer } from '../../support/databases/postgres/server.js';
import { checkedOutOfTypeOrm, connectTypeOrm, Effect } from './libraries/typeorm.js';
import { expectNothingHeld, useServer } from '../../support/databases/suites.js';
import { until } from '../../support/servers/process.js';
import { describeWith, down, failureOf, logged } from '../../support/tools.js';

const pay = (manager: EntityManager) =>
  manager.save(Effect, { name: 'payment' }).then(() => 'receipt');

/** Ways for a transaction to fail once the payment is written. */
const FAILURES = [
  { failure: 'an error', fail: (_manager: EntityManager) => down() },
  {
    failure: 'a COMMIT that fails',
    fail: (manager: EntityManager) => manager.query(BREAK_AT_COMMIT),
  },
];

/** Where an app may bind an interceptor. */
const PLACES: [string, (interceptor: NestInterceptor) => CallSpec][] = [
  ['for the whole app', (useValue) => ({ providers: [{ provide: APP_INTERCEPTOR, useValue }] })],
  ['above @Idempotent()', (interceptor) => ({ decorators: [UseInterceptors(interceptor)] })],
  ['below @Idempotent()', (interceptor) => ({ innerDecorators: [UseInterceptors(interceptor)] })],
];

/** Runs the handler in a transaction, and calls `beforeCommit` after its first run. */
function transactionInterceptor(
  open: (request, work: (manager: EntityManager) => Promise<unknown>) => Promise<unknown>,
  beforeCommit: (manager: EntityManager) => unknown,
): NestInterceptor {
  let calls = 0;
  return {
    intercept: (context, next) =>
      from(
        open(context.switchToHttp().getRequest(), async (manager) => {
          const result = await lastValueFrom(next.handle(), { defaultValue: undefined });
          if (++calls === 1) await beforeCommit(manager);
          return result;
        }),
      ),
  };
}

describeWith(['postgres'], 'a transaction that the app opens', () => {
  const server = useServer(startPostgresServer);

  function useDataSource() {
    let db: DataSource;
    beforeAll(async () => void (db = await connectTypeOrm(server().url, 10)));
    afterEach(() => expectNothingHeld(server(), () => checkedOutOfTypeOrm(db)));
    afterAll(() => db.destroy());
    return () => db;
  }

  /** The next call pays, and the one after it is a replay. */
  async function expectPaidOnce(app, runs: number) {
    const first = await app.call();
    await app.seen('complete');
    expect({
      first,
      retry: await app.call(),
      runs: app.runs,
      effects: await server().effects(),
      storeErrors: app.events.filter(({ type }) => type === 'error'),
    }).toEqual({ first: 'receipt', retry: 'receipt', runs, effects: ['payment'], storeErrors: [] });
  }

  /** The call fails and leaves nothing, and within a second a retry can pay. */
  async function expectUndone(app, call: Promise<unknown> = app.call()) {
    await failureOf(call);
    const isFree = () => app.events.some(({ type }) => type === 'release' || type === 'skip');
    await until('the key to be free', isFree, 1000);
    expect({
      effects: await server().effects(),
      completions: app.events.filter(({ type }) => type === 'complete'),
    }).toEqual({ effects: [], completions: [] });
    await expectPaidOnce(app, 2);
  }

  /** `start` is given what the interceptor does before it commits, and what the handler does after paying. */
  function interceptorCases(start: (beforeCommit, afterPaying?) => Promise<unknown>) {
    it('commits the row and the record', async () => {
      await expectPaidOnce(await start(() => undefined), 1);
      expect(logged('error')).toEqual([]);
    });

    it.each(FAILURES)('frees the key after $failure in the interceptor', async ({ fail }) => {
      await expectUndone(await start(fail));
    });

    it('frees the key if the interceptor rolls back after completeIn', async () => {
      await expectUndone(await start(down, (attempt, tx) => attempt.completeIn(tx, 'receipt')));
    });
  }

  describe.each([
    ['@nestjs-cls/transactional', nestjsCls],
    ['typeorm-transactional', typeOrmTransactional],
  ])('with %s', (_name, install) => {
    const db = useDataSource();
    let ambient: Ambient;
    beforeAll(async () => void (ambient = await install(db())));
    afterAll(() => ambient.uninstall());

    const appSpec = async (spec: CallSpec, storeOptions = {}): Promise<CallSpec> => ({
      imports: ambient.imports,
      module: { store: await server().newStore(storeOptions) },
      ...spec,
    });

    describe.each([METHOD, MESSAGE, ...ROUTES])('on $kind', (entry) => {
      describe.each([
        { place: 'above', transactional: true },
        { place: 'above', transactional: undefined },
        { place: 'below', transactional: true },
        { place: 'below', transactional: undefined },
      ])(
        '@Transactional() $place @Idempotent({ transactional: $transactional })',
        ({ place, transactional }) => {
          async function start(onFirstRun: (manager: EntityManager) => unknown, storeOptions = {}) {
            const list = place === 'above' ? 'decorators' : 'innerDecorators';
            const handle = async ({ run }) => {
              const receipt = await pay(ambient.manager());
              if (run === 1) await onFirstRun(ambient.manager());
              return receipt;
            };
            const spec = {
              options: { transactional, process: 'pay' },
              [list]: [ambient.Transactional()],
            };
            return entry.start(handle, await appSpec(spec, storeOptions));
          }

          it('pays once', async () => {
            await expectPaidOnce(await start(() => undefined), 1);
            expect(logged('error')).toEqual([]);
          });

          it.each(FAILURES)('rolls back and frees the key after $failure', async ({ fail }) => {
            await expectUndone(await start(fail));
          });

          // Otherwise the transaction begins and ends inside the protected work.
          if (transactional || (place === 'above' && entry === METHOD)) {
            it('commits no row without its record', async () => {
              const loseClaim = () => server().pool.query('DELETE FROM lost_claims');
              const app = await start(loseClaim, { table: 'lost_claims' });
              await failureOf(app.call());
              expect(await server().effects()).toEqual([]);
            });
          }
        },
      );
    });

    describe.each([true, undefined])(
      "a method with transactional: %s, in its caller's transaction",
      (transactional) => {
        const start = async () =>
          METHOD.start(
            () => pay(ambient.manager()),
            await appSpec({
              options: { transactional, process: 'pay' },
              innerDecorators: [ambient.Transactional()],
            }),
          );

        it('is done once that commits', async () => {
          const app = await start();
          await ambient.transaction(() => app.call());
          await expectPaidOnce(app, 1);
          expect(logged('error')).toEqual([]);
        });

        it.each(FAILURES)('runs again after $failure in the caller', async ({ fail }) => {
          const app = await start();
          const caller = () => app.call().then(() => fail(ambient.manager()));
          await expectUndone(app, ambient.transaction(caller));
          expect(logged('error')).toEqual([]);
        });
      },
    );

    it.each([
      ...[METHOD, ROUTES[0]].flatMap((entry) => [
        { ...entry, place: 'above', transactional: true },
        { ...entry, place: 'below', transactional: true },
      ]),
      { ...METHOD, place: 'above', transactional: undefined },
    ])(
      'runs follow-ups outside the context of $kind, with @Transactional() $place transactional: $transactional',
      async ({ start, place, transactional }) => {
        const [shop, cls] = [new Shop(), await clsService()];
        const contexts: object[] = [];
        const noteContext = () =>
          contexts.push({
            hasTransaction: ambient.manager().queryRunner !== undefined,
            user: cls.get('user'),
          });
        const handle = async ({ attempt, run }) => {
          noteContext();
          // Later runs pay through another provider, so their commit leaves this undo standing.
          if (run === 1) await shop.chargeIn(attempt, { step: 'first' }).then(down);
          await shop.chargeIn(attempt);
          await attempt.afterCommit('paid');
          return pay(ambient.manager()).finally(() => run === 2 && down());
        };
        const asAnn = (work) => cls.runWith({ ...cls.get(), user: 'ann' } as never, work);
        const app = await start(
          (given) => asAnn(() => handle(given)),
          await appSpec({
            options: { transactional, process: 'pay' },
            [place === 'above' ? 'decorators' : 'innerDecorators']: [ambient.Transactional()],
          }),
        );
        shop.register({
          followUp: (name, run) => app.service.followUp(name, (call) => (noteContext(), run(call))),
        });
        for (const _failure of [1, 2]) await failureOf(asAnn(() => app.call()) as never);
        await asAnn(() => app.call());
        await until('every follow-up', async () => {
          await asAnn(() => ambient.transaction(() => app.service.runFollowUps()));
          return (await collect(app.service.listFollowUps())).length === 0;
        });
        expect({
          orders: (await server().effects()).length,
          taken: shop.taken,
          events: shop.paid.length,
          contexts,
        }).toEqual({
          ...SOLD,
          contexts: [
            ...Array(3).fill({ hasTransaction: true, user: 'ann' }),
            ...Array(2).fill({ hasTransaction: false, user: undefined }),
          ],
        });
      },
    );

    it('gives attempt.tx the transaction that the rest of the app sees', async () => {
      const app = await METHOD.start(
        ({ attempt }) => ({
          isAmbient: attempt.tx === ambient.manager(),
          isOpen: attempt.tx.queryRunner.isTransactionActive,
        }),
        await appSpec({ options: { transactional: true, process: 'pay' } }),
      );
      expect(await app.call()).toEqual({ isAmbient: true, isOpen: true });
    });

    describe.each(ROUTES)('on $kind', (route) => {
      describe.each(PLACES)('an interceptor %s', (_place, bind) => {
        interceptorCases(async (beforeCommit, afterPaying) => {
          const open = (_request, work) => ambient.transaction(() => work(ambient.manager()));
          const handle = async ({ attempt }) => {
            const receipt = await pay(ambient.manager());
            await afterPaying?.(attempt, ambient.manager());
            return receipt;
          };
          return route.start(
            handle,
            await appSpec(bind(transactionInterceptor(open, beforeCommit))),
          );
        });
      });
    });
  });

  describe('with an interceptor that puts its manager on the request', () => {
    const db = useDataSource();
    const open = (request, work) =>
      db().transaction((manager) => work((request.manager = manager)));

    describe.each(ROUTES)('on $kind', (route) => {
      describe.each(PLACES)('%s', (_place, bind) => {
        interceptorCases(async (beforeCommit, afterPaying) => {
          const handle = async ({ req, attempt }) => {
            const receipt = await pay(attempt.tx);
            await afterPaying?.(attempt, req.manager);
            return receipt;
          };
          return route.start(handle, {
            module: { ...withInterceptor(db()), store: await server().newStore() },
            ...bind(transactionInterceptor(open, beforeCommit)),
          });
        });
      });
    });
  });
});

import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, beforeEach, describe, expect, it } from '@jest/globals';
import { HttpException, Injectable, UseInterceptors } from '@nestjs/common';
import { CurrentAttempt, Idempotent } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { map } from 'rxjs';
import {
  ADAPTERS,
  expectRefusal,
  expectReplay,
  startContext,
  startRoute,
} from '../support/apps.js';
import { startPostgres } from '../support/servers/postgres.js';
import { until } from '../support/servers/process.js';
import { inTransaction, migratedStore, poolFor } from '../support/stores.js';
import {
  afterTest,
  describeWith,
  down,
  failureOf,
  gate,
  logged,
  tampered,
} from '../support/tools.js';

const WRITE = 'INSERT INTO effects DEFAULT VALUES';

describeWith(['postgres'], 'PostgresStore', () => {
  let url: string, pool: pg.Pool, store: PostgresStore;

  beforeAll(async () => {
    ({ url } = await startPostgres());
    pool = poolFor(url);
    await pool.query('CREATE TABLE effects ()');
  });
  afterAll(() => pool.end());
  beforeEach(async () => {
    await pool.query('TRUNCATE effects');
    store = await migratedStore(pool);
  });

  const count = async (table = 'effects') =>
    Number((await pool.query(`SELECT count(*) FROM "${table}"`)).rows[0].count);
  const serviceOn = async (given, module = {}) =>
    (await startContext({ module: { store: given, ...module } })).service;
  const pay = (attempt, value: unknown = 'receipt', beforeCommit = (): unknown => undefined) =>
    inTransaction(pool, async (tx) => {
      await tx.query(WRITE);
      await attempt.completeIn(tx, value);
      await beforeCommit();
      return value;
    });

  describe('its tables', () => {
    it('can be migrated by many instances at once, under any name', async () => {
      await pool.query('CREATE SCHEMA "odd schema"');
      const table = 'odd schema.x"; DROP TABLE effects; --$1';
      const stores = Array.from({ length: 8 }, () => new PostgresStore(pool, { table }));
      await Promise.all(stores.map((each) => each.migrate()));
      const service = await serviceOn(stores[0]);
      expect({
        first: await service.execute('key', pay, { process: 'default' }),
        retry: await service.execute('key', pay, { process: 'default' }),
        rows: await count(),
      }).toEqual({ first: 'receipt', retry: 'receipt', rows: 1 });
    });

    it('are made by the shipped SQL file just as by migrate()', async () => {
      const client = await pool.connect();
      const statements: string[] = [];
      const query = (sql, values?) => (statements.push(sql), client.query(sql, values));
      afterTest(() => client.release());
      const watched = Object.assign(Object.create(client), { query, release() {} });
      await new PostgresStore({
        totalCount: 0,
        query: (sql, values) => pool.query(sql, values),
        connect: async () => watched,
      }).migrate();
      // A table with no comment is version 1, so the file needs none until there is a version 2.
      const [lock, keys, close, , outbox] = statements.filter(
        (sql) => !/^(BEGIN|COMMIT)|json_build|schema 1'/.test(sql),
      );
      // The file closes all three tables at once.
      const closeAll = close.replace(`"']`, `"', E'"idempotency_records_outbox"']`);
      expect(readFileSync('postgres.sql', 'utf8').replace(/^(--.*\n)+\n/, '')).toBe(
        [lock, keys + outbox.replaceAll('public.', ''), closeAll].join('\n'),
      );
    });

    it('say what to run if they are missing', async () => {
      const service = await serviceOn(new PostgresStore(pool, { table: 'missing' }));
      expect(await until('the boot warning', () => logged('warn')[0])).toContain('store.migrate()');
      expect(
        (await failureOf(service.execute('key', () => 1, { process: 'default' }))).cause.message,
      ).toMatch(/"missing".*migrate\(\).*postgres\.sql/);
    });

    it('are pruned in batches, of expired rows only', async () => {
      const pruning = await migratedStore(pool, { table: 'pruned', cleanupInterval: 20 });
      await pool.query(
        `INSERT INTO pruned SELECT n, '', '', false, now(), now(), '' FROM generate_series(1, 2500) n`,
      );
      expect(await pruning.prune()).toBe(2500);

      const claim = { token: 't', fingerprint: '', lease: 500, ttl: 1, mayTakeOver: true };
      await pruning.claim('renewed', claim);
      await pruning.renew('renewed', { ...claim, lease: 60_000 });
      await pruning.claim('dead', claim);
      await pruning.renew('dead', claim);
      await until(
        'the pruning',
        async () => (await count('pruned')) === 1 && (await count('pruned_leases')) === 1,
      );
      await pruning.onShutdown();
      expect((await pruning.get('renewed'))?.state).toBe('running');
    });

    it('hold no connection while a handler runs', async () => {
      const single = poolFor(url, { max: 1 });
      afterTest(() => single.end());
      const service = await serviceOn(await migratedStore(single));
      expect(
        await service.execute('key', async () => (await single.query('SELECT 1 AS one')).rows, {
          process: 'default',
        }),
      ).toEqual([{ one: 1 }]);
    });
  });

  describe('completeIn with a pg client', () => {
    const transact = (work) => inTransaction(pool, (tx) => tx.query(WRITE).then(() => work(tx)));

    it('is done after a commit, even if the operation then throws, and is not after a rollback', async () => {
      const service = await serviceOn(store);
      await failureOf(
        service.execute(
          'key',
          (attempt) => transact((tx) => attempt.completeIn(tx, 'rolled back').then(down)),
          { process: 'default' },
        ),
      );
      expect({ entry: await service.inspect('key'), rows: await count() }).toEqual({
        entry: undefined,
        rows: 0,
      });
      await failureOf(
        service.execute(
          'key',
          (attempt) => transact((tx) => attempt.completeIn(tx, { at: new Date(0) })).then(down),
          { process: 'default' },
        ),
      );
      expect({
        result: await service.execute('key', pay, { process: 'default' }),
        rows: await count(),
      }).toEqual({
        result: { at: new Date(0) },
        rows: 1,
      });
    });

    it('throws once the claim is lost, and the write rolls back even if the app swallows that', async () => {
      const [stalled, heir] = [
        await serviceOn(tampered(store, { renew: down }), { lease: 30 }),
        await serviceOn(store),
      ];
      let error;
      const late = stalled.execute(
        'key',
        async (attempt) => {
          await heir.execute('key', (other) => pay(other, 'heir'), { process: 'default' });
          return transact((tx) =>
            attempt.completeIn(tx, 'late').catch((thrown) => void (error = thrown)),
          );
        },
        { process: 'default' },
      );
      await failureOf(late);
      expect({
        code: error.code,
        rows: await count(),
        stored: (await heir.inspect('key'))?.value,
      }).toEqual({ code: 'IDEMPOTENCY_KEY_IN_USE', rows: 1, stored: 'heir' });
    });
  });

  describe('completeIn', () => {
    it.each([
      ['a pool', () => pool],
      ['a function over a pool', () => (sql, values) => pool.query(sql, values)],
      ['nothing', () => undefined],
    ])('refuses %s, which is no transaction', async (_name, tx) => {
      const service = await serviceOn(store);
      expect(
        (
          await failureOf(
            service.execute('key', (attempt) => attempt.completeIn(tx() as never, 1), {
              process: 'default',
            }),
          )
        ).message,
      ).toContain('needs an open transaction');
      expect(await service.inspect('key')).toBeUndefined();
    });

    it('is refused, and nothing commits, on a wrapper that passes on only some transaction methods', async () => {
      const { commitStatus: _, ...partial } = tampered(store, {});
      const { message } = await failureOf(
        (await serviceOn(partial)).execute('key', pay, { process: 'default' }),
      );
      expect({ message, rows: await count() }).toEqual({
        message: expect.stringContaining('cannot join a transaction'),
        rows: 0,
      });
    });

    it('says so on a store that cannot do it', async () => {
      const { service } = await startContext();
      expect(
        (await failureOf(service.execute('key', pay, { process: 'default' }))).message,
      ).toContain('MemoryStore cannot join a transaction');
      expect(await count()).toBe(0);
    });

    it.each(['REPEATABLE READ', 'SERIALIZABLE'])(
      'works under %s with renewals before and after it',
      async (level) => {
        let renewals = 0;
        const renew = (key, claim) => store.renew(key, claim).finally(() => renewals++);
        const twoRenewals = (start = renewals) => until('two renewals', () => renewals > start + 2);
        const { service, events } = await startContext({
          module: { store: tampered(store, { renew }), lease: 600 },
        });
        await service.execute(
          'key',
          (attempt) =>
            inTransaction(pool, async (tx) => {
              await tx.query(`SET TRANSACTION ISOLATION LEVEL ${level}; ${WRITE}`);
              await twoRenewals();
              await attempt.completeIn(tx, 1);
              await twoRenewals();
            }),
          { process: 'default' },
        );
        expect({ events: events.map(({ type }) => type), rows: await count() }).toEqual({
          events: ['miss', 'complete'],
          rows: 1,
        });
      },
    );

    it('lets a transaction that is still open when the operation ends decide', async () => {
      const service = await serviceOn(store, { storeTimeout: 300 });
      await failureOf(
        inTransaction(pool, (tx) =>
          service
            .execute('key', (attempt) => attempt.completeIn(tx, 1), { process: 'default' })
            .then(down),
        ),
      );
      await until('the key to be free', async () => (await service.inspect('key')) === undefined);
      await inTransaction(pool, (tx) =>
        service.execute('key', (attempt) => attempt.completeIn(tx, 1).then(() => 1), {
          process: 'default',
        }),
      );
      expect(await service.run('key', () => 2, { process: 'default' })).toEqual({
        value: 1,
        replayed: true,
      });
    });

    it('records nothing after a lost claim that the app swallowed, though the key is free again', async () => {
      const [stalled, heir] = [
        await serviceOn(tampered(store, { renew: down }), { lease: 30 }),
        await serviceOn(store),
      ];
      const late = stalled.execute(
        'key',
        async (attempt) => {
          await failureOf(heir.execute('key', down, { process: 'default' }));
          return inTransaction(pool, (tx) =>
            tx.query(WRITE).then(() => attempt.completeIn(tx, 'paid').catch(() => 'paid')),
          );
        },
        { process: 'default' },
      );
      expect({
        code: (await failureOf(late)).code,
        rows: await count(),
        entry: await heir.inspect('key'),
      }).toEqual({
        code: 'IDEMPOTENCY_KEY_IN_USE',
        rows: 0,
        entry: { state: 'abandoned', expiresAt: expect.any(Date), steps: [] },
      });
    });

    it('says so if the transaction is too old to see the claim', async () => {
      const service = await serviceOn(store);
      const error = await failureOf(
        inTransaction(pool, async (tx) => {
          await tx.query('SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1');
          await service.execute('key', (attempt) => attempt.completeIn(tx, 1), {
            process: 'default',
          });
        }),
      );
      expect({ retryable: error.retryable, message: error.message }).toEqual({
        retryable: false,
        message: expect.stringContaining('Begin it inside'),
      });
    });

    it('keeps the committed value if the returned one cannot be kept', async () => {
      const service = await serviceOn(store, { maxResponseSize: 100 });
      await service.execute('key', (attempt) => pay(attempt).then(() => 'x'.repeat(200)), {
        process: 'default',
      });
      expect({
        result: await service.execute('key', pay, { process: 'default' }),
        rows: await count(),
      }).toEqual({
        result: 'receipt',
        rows: 1,
      });
    });

    it('works in a decorated consumer', async () => {
      @Injectable()
      class Consumer {
        @Idempotent({ key: 'id', process: 'consume' })
        async consume(_message, @CurrentAttempt() attempt?) {
          return pay(attempt).then(down);
        }
      }
      const consumer = (await startContext({ module: { store }, providers: [Consumer] })).app.get(
        Consumer,
      );
      await failureOf(consumer.consume({ id: 1 }));
      expect({ result: await consumer.consume({ id: 1 }), rows: await count() }).toEqual({
        result: 'receipt',
        rows: 1,
      });
    });
  });

  describe.each(ADAPTERS)('completeIn on a route with %s', (adapter) => {
    const decorators = [
      UseInterceptors({
        intercept: (_context, next) => next.handle().pipe(map((data) => ({ data }))),
      }),
    ];

    it('answers 409 while the row is locked, even past the lease, then the value, then the real response', async () => {
      const [commit, finish] = [gate(), gate()];
      let signal;
      const app = await startRoute(
        adapter,
        async ({ attempt, res }) => {
          ({ signal } = attempt);
          res.status(201).header('location', '/receipts/1');
          await pay(attempt, 'receipt', commit.pass);
          await finish.pass();
          res.header('x-real', 'yes');
          return 'receipt';
        },
        { decorators, module: { store: tampered(store, { renew: down }), lease: 50 } },
      );
      const first = app.send();
      await commit.reached;
      await until(
        'the lease to lapse',
        async () =>
          signal.aborted &&
          (await app.service.inspect('key-1', { from: 'header' }))?.state === 'abandoned',
      );
      expectRefusal(await app.send(), 409, 'KEY_IN_USE');
      commit.open();
      await finish.reached;
      const { status, headers, json, replayed } = await app.send();
      expect({ status, location: headers.location, json, replayed }).toEqual({
        status: 201,
        location: '/receipts/1',
        json: { data: 'receipt' },
        replayed: true,
      });
      finish.open();
      expectReplay(await first, await app.send());
      expect({ runs: app.runs, rows: await count() }).toEqual({ runs: 1, rows: 1 });
    });

    it.each([500, 409])(
      'gives the receipt to a retry after a %i that follows the commit',
      async (status) => {
        const app = await startRoute(
          adapter,
          ({ attempt }) =>
            pay(attempt).then(() => Promise.reject(new HttpException('late', status))),
          { module: { store } },
        );
        expect({
          firstStatus: (await app.send()).status,
          retryText: (await app.send()).text,
          runs: app.runs,
        }).toEqual({ firstStatus: status, retryText: 'receipt', runs: 1 });
      },
    );

    it('records a 402 that follows a rollback', async () => {
      const app = await startRoute(
        adapter,
        ({ attempt }) => pay(attempt, 1, () => Promise.reject(new HttpException('no', 402))),
        { module: { store } },
      );
      expectReplay(await app.send(), await app.send());
      expect(await count()).toBe(0);
    });

    it('sends the value on a @Res() route', async () => {
      const app = await startRoute(
        adapter,
        ({ attempt }) => pay(attempt, { paid: true }).then(down),
        { module: { store }, ownsResponse: true },
      );
      expect({
        firstStatus: (await app.send()).status,
        retryBody: (await app.send()).json,
      }).toEqual({ firstStatus: 500, retryBody: { paid: true } });
    });

    it('throws for an instance of a class that nothing names', async () => {
      class Entity {
        describe() {}
      }
      const app = await startRoute(adapter, ({ attempt }) => pay(attempt, [new Entity()]), {
        module: { store },
      });
      expect({ status: (await app.send()).status, rows: await count() }).toEqual({
        status: 500,
        rows: 0,
      });
      expect(logged('error')).toEqual([expect.stringContaining('Set type: Entity')]);
    });
  });
});

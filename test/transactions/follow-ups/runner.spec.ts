import { AsyncLocalStorage } from 'node:async_hooks';
import { describe, expect, it, jest } from '@jest/globals';
import { sleep } from '../../support/clock.js';
import { keys } from '../../support/instances.js';
import { until } from '../../support/servers/process.js';
import { collect, useShop } from '../../support/shop.js';
import { inTransaction, poolFor } from '../../support/stores.js';
import { afterTest, describeWith, down, failureOf, gate, logged } from '../../support/tools.js';

describeWith(['postgres'], 'afterCommit', () => {
  const { database, open, openInstance, newStore, skipWaiting, write, writeTwice, pool } =
    useShop();
  const publish =
    (data, name = 'paid') =>
    (attempt) =>
      attempt.afterCommit(name, data);
  const published = async ({ service, shop }) => {
    await service.runFollowUps();
    return shop.paid.map(({ data }) => data).sort();
  };

  it('runs only for the run that commits, with the data as it was when it was given', async () => {
    const app = await open();
    for (const [run, end] of [down, writeTwice, write, write].entries()) {
      await app.call('key', async (attempt) => {
        const data = { run };
        await attempt.afterCommit('paid', data);
        data.run = -1;
        await end(attempt.tx);
      });
    }
    expect(await published(app)).toEqual([{ run: 2 }]);
  });

  it('gives each follow-up of a call its own key', async () => {
    const app = await open();
    await app.call('key', (attempt) => Promise.all([1, 2].map((item) => publish(item)(attempt))));
    expect({
      data: await published(app),
      keys: new Set(app.shop.paid.map(({ key }) => key)).size,
    }).toEqual({ data: [1, 2], keys: 2 });
  });

  it('forgets what a transaction that was tried again had asked for', async () => {
    let tries = 0;
    const run = (work) => inTransaction(pool(), work).catch(() => inTransaction(pool(), work));
    const app = await open({ transactions: { run } });
    await app.call('key', (attempt) => publish(++tries)(attempt).then(() => tries === 1 && down()));
    expect(await published(app)).toEqual([2]);
  });

  it("waits for the caller's transaction", async () => {
    const callers = new AsyncLocalStorage();
    const app = await open({ transactions: { current: () => callers.getStore() } });
    const asCaller = (key, end) =>
      inTransaction(pool(), (tx) => callers.run(tx, () => app.call(key, publish(key))).then(end));
    await failureOf(asCaller('rolled back', down));
    const early = await asCaller('committed', () => published(app));
    expect({ early, late: await published(app) }).toEqual({ early: [], late: ['committed'] });
  });

  describe('in work that opens its own transaction', () => {
    const own = { transactional: false };
    const commit = (attempt, data, end = (): unknown => undefined) =>
      inTransaction(pool(), async (tx) => {
        await attempt.afterCommit('paid', data);
        await attempt.completeIn(tx, 'done');
        await end();
      });

    it('commits with completeIn, also on a second try', async () => {
      const app = await open(own);
      await app.call('key', (attempt) => commit(attempt, 1, down).catch(() => commit(attempt, 2)));
      expect(await published(app)).toEqual([2]);
    });

    it.each([
      [
        'twice, since the first may have been rolled back',
        (attempt) => publish(1)(attempt).then(() => commit(attempt, 2)),
        [],
      ],
      ['after completeIn', (attempt) => commit(attempt, 1).then(() => publish(2)(attempt)), [1]],
      [
        'if it went with a rolled back transaction, and the next has not repeated it',
        (attempt) =>
          commit(attempt, 1, down).catch(() =>
            inTransaction(pool(), (tx) => attempt.completeIn(tx, 'other')),
          ),
        [],
      ],
      ['with no completeIn', publish(1), []],
    ])('is refused %s', async (_, work, data) => {
      const app = await open(own);
      expect({ answer: await app.call('key', work), data: await published(app) }).toEqual({
        answer: 'MISUSE',
        data,
      });
    });
  });

  it.each([
    [
      'inside a step',
      (attempt) => attempt.step('a', () => publish(1)(attempt), { transactional: true }),
      /inside a step/,
    ],
    ['for a name that nothing has', publish(1, 'payed'), /"payed", which nothing/],
    [
      'for data that would not come back as it was',
      publish({ callback() {}, map: new WeakMap() }),
      /afterCommit\('paid'\)/,
    ],
    ['for over 1 MiB', publish('x'.repeat(1024 * 1024)), /Pass an id/],
  ])('is refused %s', async (_, work, message) => {
    const { service } = await open();
    const error = await failureOf(service.execute('key', work, { process: 'pay' }));
    expect(error.message).toMatch(message);
  });

  it('may be used beside a step, and in a nested call', async () => {
    const [app, slow] = [await open(), gate()];
    await app.call('key', async (attempt) => {
      const step = attempt.step('slow', slow.pass, { transactional: false });
      await slow.reached;
      await publish(1)(attempt);
      await app.call('inner', publish(2));
      slow.open();
      await step;
    });
    expect(await published(app)).toEqual([1, 2]);
  });

  describe('the runner', () => {
    it('tries again after a growing pause, under the same key, and reports each try', async () => {
      const app = await open();
      const given: string[] = [];
      app.service.followUp('flaky', ({ key }) => given.push(key) < 3 && down());
      await app.call('key', publish(1, 'flaky'));
      const pauses: number[] = [];
      for (const _try of [1, 2, 3]) {
        await app.service.runFollowUps();
        const [left] = await collect(app.service.listFollowUps({ state: 'failed' }));
        if (left) pauses.push(Math.ceil((Number(left.dueAt) - Date.now() - 20) / 1000));
        await skipWaiting(app.store);
      }
      expect({
        keys: new Set(given).size,
        pauses,
        events: app.events.flatMap((event) =>
          'tries' in event ? `${event.type} ${event.tries}` : [],
        ),
        logged: logged('error'),
      }).toEqual({
        keys: 1,
        pauses: [1, 2],
        events: ['due 1', 'failed 1', 'due 2', 'failed 2', 'due 3', 'done 3'].map(
          (each) => `follow-up-${each}`,
        ),
        logged: [
          expect.stringContaining('"flaky" of default failed on try 1, and will come again: down'),
        ],
      });
    });

    it.each([
      ['text', 'refused', 'refused'],
      [
        "Nest's RabbitMQ client",
        { err: new Error('refused'), url: 'amqp://a:secret@b' },
        'refused',
      ],
      ['an error with only a code', Object.assign(new Error(), { code: 'EPIPE' }), 'EPIPE'],
      ['an error with a cause', new Error('failed', { cause: new Error('why') }), 'failed: why'],
    ])('logs the reason that %s gives', async (_kind, thrown, reason) => {
      const app = await open();
      app.service.followUp('flaky', () => Promise.reject(thrown as Error));
      await app.call('key', publish(1, 'flaky'));
      await app.service.runFollowUps();
      expect(logged('error')[0].split('will come again: ')[1]).toBe(reason);
    });

    it('shares a backlog between instances, and runs none twice', async () => {
      const store = await newStore();
      const [writer, ...workers] = [1, 2, 3].map(() => openInstance(store));
      writer.service.followUp('job', down);
      await Promise.all(keys(120).map((key) => writer.call(key, publish(key, 'job'))));
      await writer.service.close();
      await skipWaiting(store);
      const ran: unknown[] = [];
      for (const { service } of workers) service.followUp('job', ({ data }) => ran.push(data));
      await Promise.all(workers.map(({ service }) => service.runFollowUps()));
      await until('the backlog to clear', () => ran.length >= 120);
      expect(ran.sort()).toEqual(keys(120).sort());
    });

    it('keeps a slow one for longer than a lease, while others of its key go on', async () => {
      const [app, slow] = [await open({ lease: 300 }), gate()];
      const other = openInstance(app.store);
      let runs = 0;
      app.service.followUp('slow', () => (runs++, slow.pass()));
      await app.call('key', (attempt) =>
        publish(1, 'slow')(attempt).then(() => publish(2)(attempt)),
      );
      await slow.reached;
      other.service.followUp('slow', () => runs++);
      await sleep(500);
      await other.service.runFollowUps();
      expect({
        runs,
        paid: app.shop.paid.length,
        left: await collect(other.service.listFollowUps()),
      }).toEqual({
        runs: 1,
        paid: 1,
        left: [expect.objectContaining({ name: 'slow', state: 'running' })],
      });
    });

    it('lets other names go on while one hangs, also where it heads the undos of a key', async () => {
      const [app, hung] = [await open(), gate()];
      let running = 0;
      app.service.followUp('hung', () => (running++, hung.pass()));
      await app.call('fill', (attempt) =>
        Promise.all(keys(50).map((item) => publish(item, 'hung')(attempt))),
      );
      await until('the name to be full', () => running === 50);
      const withHung = (attempt) => attempt.step('b', down, { transactional: false, undo: 'hung' });
      await Promise.all(
        keys(30).map((key) =>
          app.call(key, (attempt) => app.shop.chargeIn(attempt).then(() => withHung(attempt))),
        ),
      );
      await skipWaiting(app.store);
      await app.call('alone', app.checkout(down), { undoAfter: 1 });
      await until('the one refund that need not wait', () => app.shop.refunds.length === 1);
      expect(running).toBe(50);
    });

    it('ends runFollowUps() although new ones keep coming', async () => {
      const app = await open();
      let isOver = false;
      const again = ({ data }) => isOver || app.call(`key-${data}`, publish(data + 1, 'again'));
      app.service.followUp('again', again);
      await again({ data: 0 });
      await expect(app.service.runFollowUps()).resolves.toBeUndefined();
      isOver = true;
    });

    it('does not start one again while it runs, although an outage has let its lease lapse', async () => {
      const [app, slow] = [await open(), gate()];
      let runs = 0;
      app.service.followUp('slow', () => (runs++, slow.pass()));
      await app.call('key', publish(1, 'slow'));
      await slow.reached;
      await skipWaiting(app.store);
      const isLookedAt = async () =>
        Number((await collect(app.service.listFollowUps()))[0]?.dueAt) > Date.now();
      await until('a poll', isLookedAt);
      expect(runs).toBe(1);
    });

    it('needs no connection inside the transactions of other work, which may hold the whole pool', async () => {
      const shared = poolFor(database().url, { max: 2 });
      afterTest(() => shared.end());
      const app = openInstance(await newStore(shared), { transactional: false });
      app.service.followUp('unrelated', down);
      const work = (attempt) =>
        inTransaction(shared, (tx) => attempt.completeIn(tx, 1).then(() => 1));
      expect(await Promise.all(keys(6).map((key) => app.call(key, work)))).toEqual(
        Array(6).fill(1),
      );
    });

    it('counts one that outlasts maxRunTime as failed', async () => {
      const app = await open({ lease: 200, maxRunTime: 100 });
      app.service.followUp('hung', gate().pass);
      await app.call('key', publish(1, 'hung'));
      await app.service.runFollowUps();
      expect(logged('error')).toEqual([expect.stringContaining('not ended within maxRunTime')]);
    });

    it('leaves a name that it does not have, and reports it once it is overdue', async () => {
      const store = await newStore();
      const [before, after] = [openInstance(store), openInstance(store)];
      before.service.followUp('old name', down);
      await before.call('key', publish(1, 'old name'));
      await before.service.close();
      await pool().query(
        `UPDATE "${store.info.prefix}_outbox" SET due_at = now() - interval '6 minutes'`,
      );
      after.service.followUp('new name', down);
      await after.service.runFollowUps();
      await until('the report', () => after.events.length > 0);
      expect({ events: after.events, left: await collect(after.service.listFollowUps()) }).toEqual({
        events: [
          expect.objectContaining({ type: 'follow-up-overdue', name: 'old name', key: 'key' }),
        ],
        left: [expect.objectContaining({ state: 'overdue', tries: 1 })],
      });
    });

    it('runs outside the async context of the call, and shutdown waits for it', async () => {
      const [app, slow, request] = [await open(), gate(), new AsyncLocalStorage()];
      const seen: unknown[] = [];
      app.service.followUp('slow', () => slow.pass().then(() => seen.push(request.getStore())));
      await request.run('a user', () => app.call('key', publish(1, 'slow')));
      await slow.reached;
      const closed = app.service.close();
      slow.open();
      await closed;
      expect({
        seen,
        left: await collect(openInstance(app.store).service.listFollowUps()),
      }).toEqual({ seen: [undefined], left: [] });
    });

    it('never touches the outbox in an app that registers none', async () => {
      const store = await newStore();
      const uses = (['read', 'due', 'names', 'insert'] as const).map((name) =>
        jest.spyOn(store.outbox, name),
      );
      const app = openInstance(store);
      await app.call('key', (attempt) => attempt.step('a', () => 1, { transactional: false }));
      await app.service.runFollowUps();
      expect({ runs: app.runs, uses: uses.filter(({ mock }) => mock.calls.length > 0) }).toEqual({
        runs: 1,
        uses: [],
      });
    });

    it('refuses a name twice', async () => {
      const { service } = await open();
      expect(() => service.followUp('paid', down)).toThrow('registered twice');
    });
  });
});

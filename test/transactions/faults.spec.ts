import { describe, expect, it, jest } from '@jest/globals';
import { startContext } from '../support/apps.js';
import { useLedger } from '../support/ledger.js';
import { until } from '../support/servers/process.js';
import { startProxy } from '../support/servers/proxy.js';
import { inTransaction, poolFor } from '../support/stores.js';
import { afterTest, describeWith, down, failureOf, gate, logged } from '../support/tools.js';

describeWith(['postgres'], 'a transaction', () => {
  const { newStore, write, rows, pool, database, untilNoTransaction } = useLedger();
  const serviceWith = async (module = {}) =>
    startContext({ module: { store: await newStore(), transactional: true, ...module } });
  const pay = ({ tx }: { tx?: unknown }) => write(tx).then(() => 'paid');

  async function losingCommit(what: 'dropsRequest' | 'dropsReply') {
    const proxy = await startProxy(database().port);
    afterTest(() => proxy.close());
    const store = await newStore(database().url.replace(`${database().port}`, `${proxy.port}`));
    let losses = 1;
    proxy[what] = (request) => request.includes('COMMIT\0') && losses-- > 0;
    return { ...(await serviceWith({ store })), hasStruck: () => losses < 1 };
  }

  it('whose COMMIT arrived has succeeded, although the answer was lost', async () => {
    const { service, hasStruck } = await losingCommit('dropsReply');
    const results = [
      await service.run('key', pay, { process: 'default' }),
      await service.run('key', pay, { process: 'default' }),
    ];
    expect({ results, rows: await rows(), hasStruck: hasStruck() }).toEqual({
      results: [false, true].map((replayed) => ({ value: 'paid', replayed })),
      rows: 1,
      hasStruck: true,
    });
  });

  it('whose COMMIT was lost on the way has failed, and frees its key', async () => {
    const { service } = await losingCommit('dropsRequest');
    await failureOf(service.execute('key', pay, { process: 'default' }));
    expect({
      retry: await service.run('key', pay, { process: 'default' }),
      rows: await rows(),
    }).toEqual({
      retry: { value: 'paid', replayed: false },
      rows: 1,
    });
  });

  describe.each([
    ["the store's own", () => ({})],
    ["the app's", () => ({ transactions: { run: (work) => inTransaction(pool(), work) } })],
  ])('from %s run(), whose lease is lost', (_name, runner) => {
    it('gives up its locks at once, and can write nothing more', async () => {
      const [store, work] = [await newStore(), gate()];
      const { service } = await serviceWith({ store, ...runner() });
      const lock = ({ tx }) => tx.query('SELECT pg_advisory_xact_lock(7)');
      const zombie = async (attempt) => {
        await lock(attempt);
        await work.pass();
        return pay(attempt);
      };
      const late = failureOf(
        service.execute('key', zombie, { process: 'default', lease: 150, maxRunTime: 1 }),
      );
      await work.reached;
      const heir = await service.execute(
        'key',
        (attempt) => lock(attempt as never).then(() => pay(attempt)),
        { process: 'default' },
      );
      work.open();
      await untilNoTransaction();
      expect({ heir, late: (await late).code, rows: await rows() }).toEqual({
        heir: 'paid',
        late: 'IDEMPOTENCY_KEY_IN_USE',
        rows: 1,
      });
    });

    it('lets go of its key and its caller although its work hangs, and that work writes nothing', async () => {
      const [store, work] = [await newStore(), gate()];
      const { service, seen } = await serviceWith({ store, ...runner() });
      const renew = jest.spyOn(store, 'renew').mockImplementation(down);
      const hangs = (attempt) => work.pass().then(() => pay(attempt));
      const hung = failureOf(service.execute('key', hangs, { process: 'default', lease: 300 }));
      await seen('lease-lost');
      renew.mockRestore();
      const { code } = await hung;
      const heir = await service.execute('key', pay, { process: 'default', onConflict: 'reject' });
      work.open();
      await untilNoTransaction();
      expect({ heir, code, rows: await rows() }).toEqual({
        heir: 'paid',
        code: 'IDEMPOTENCY_KEY_IN_USE',
        rows: 1,
      });
    });
  });

  it.each([
    [
      'rolls back and resolves',
      (work) => inTransaction(pool(), (tx) => work(tx).then(down)).catch(() => 0),
      'was rolled back',
    ],
    ['never calls the work', async () => undefined, 'ended before the work'],
    ['gives a pool', (work) => work(pool()), 'needs an open transaction'],
  ])('from a run() that %s is not taken for a success', async (_name, run, message) => {
    const { service } = await serviceWith({ transactions: { run } });
    expect(
      (await failureOf(service.execute('key', pay, { process: 'default' }))).message,
    ).toContain(message);
    expect({ key: await service.inspect('key'), rows: await rows() }).toEqual({ rows: 0 });
  });

  it('may be tried again by run(), with its steps', async () => {
    const run = (work) =>
      inTransaction(pool(), (tx) => work(tx).then(down)).catch(() => inTransaction(pool(), work));
    const { service } = await serviceWith({ transactions: { run } });
    let charges = 0;
    await service.execute(
      'key',
      async (attempt) => {
        await attempt.step('charge', () => ++charges, { transactional: false });
        return attempt.step('row', (tx) => pay({ tx }), { transactional: true });
      },
      { process: 'default' },
    );
    expect({ charges, rows: await rows() }).toEqual({ charges: 1, rows: 1 });
  });

  it('is opened by a transactional step that finds none', async () => {
    const { service } = await serviceWith({ transactional: false });
    const step = (attempt, last) =>
      attempt.step('row', (tx) => pay({ tx }).then(last), { transactional: true });
    await failureOf(
      service.execute('key', (attempt) => step(attempt, down), { process: 'default' }),
    );
    await failureOf(
      service.execute('key', (attempt) => step(attempt, () => 'second').then(down), {
        process: 'default',
      }),
    );
    const value = await service.execute('key', (attempt) => step(attempt, () => 'third'), {
      process: 'default',
    });
    expect({ value, rows: await rows() }).toEqual({ value: 'second', rows: 1 });
  });

  it("that outlives completeIn's call logs nothing, and reports its commit", async () => {
    const { service, events, seen } = await serviceWith({ transactional: false });
    await inTransaction(pool(), async (tx) => {
      await service.execute('key', (attempt) => attempt.completeIn(tx, 1).then(() => 1), {
        process: 'default',
      });
      await tx.query('SELECT pg_sleep(0.2)');
      expect(events.map(({ type }) => type)).toEqual(['miss']);
    });
    await seen('complete');
    expect(logged('error')).toEqual([]);
  });

  it("leaves the store a connection of the app's pool of two, for 40 keys with a step each", async () => {
    const two = poolFor(database().url, { max: 2 });
    afterTest(() => two.end());
    const { service } = await serviceWith({ store: await newStore(two) });
    const operation = (attempt) =>
      attempt.step('charge', () => 1, { transactional: false }).then(() => pay(attempt));
    await Promise.all(
      Array.from({ length: 40 }, (_, key) =>
        service.execute(key, operation, { process: 'default' }),
      ),
    );
    expect(await rows()).toBe(40);
  });

  it('has no connection left once a store that was given a URL has shut down', async () => {
    const { app, service } = await serviceWith({
      store: await newStore(`${database().url}?application_name=own\n`),
    });
    const connections = async () =>
      (await pool().query(`SELECT FROM pg_stat_activity WHERE application_name = 'own'`)).rowCount;
    await service.execute('key', pay, { process: 'default' });
    expect(await connections()).toBeGreaterThan(0);
    await app.close();
    await until('the pools to close', async () => (await connections()) === 0);
  });
});

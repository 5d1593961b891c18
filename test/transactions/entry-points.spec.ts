import { describe, expect, it } from '@jest/globals';
import { Idempotent, MemoryStore, type Attempt } from 'nestjs-idempotency';
import { createIdempotency } from 'nestjs-idempotency/core';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import type pg from 'pg';
import { defer, map } from 'rxjs';
import { startContext, startRoute } from '../support/apps.js';
import { CALLS, startMessage, startMethod } from '../support/calls.js';
import { useLedger } from '../support/ledger.js';
import { inTransaction } from '../support/stores.js';
import { afterTest, describeWith, down, failureOf, logged, logger } from '../support/tools.js';

const options = { transactional: true };

describeWith(['postgres'], 'transactional', () => {
  const { newStore, write, writeTwice, rows, pool, thirdTimeLucky } = useLedger();

  async function startService(handle, spec) {
    const idempotency = createIdempotency({ ...spec.module, logger });
    afterTest(() => idempotency.close());
    const counter = { runs: 0 };
    const call = () =>
      idempotency.execute('key-1', (attempt) => handle({ attempt, run: ++counter.runs }), {
        process: 'default',
        ...spec.options,
      });
    return Object.assign(counter, { call });
  }

  describe.each([...CALLS, { kind: 'execute(), without Nest', start: startService }])(
    'on $kind',
    ({ start }) => {
      it('commits the row with the record, and neither after an error or a failed commit', async () => {
        const app = await start(thirdTimeLucky, { options, module: { store: await newStore() } });
        for (const _failure of [1, 2]) await failureOf(app.call());
        const values = [await app.call(), await app.call()];
        expect({ values, runs: app.runs, rows: await rows() }).toEqual({
          values: [{ run: 3 }, { run: 3 }],
          runs: 3,
          rows: 1,
        });
      });

      it('rolls back a result that recordIf turns down or fails on', async () => {
        const recordIf = async ({ run }) => (run === 2 ? down() : run === 3);
        const app = await start(({ attempt, run }) => write(attempt.tx).then(() => ({ run })), {
          options: { ...options, recordIf },
          module: { store: await newStore() },
        });
        expect(await app.call()).toEqual({ run: 1 });
        await failureOf(app.call());
        await app.call();
        expect({ retry: await app.call(), rows: await rows() }).toEqual({
          retry: { run: 3 },
          rows: 1,
        });
      });

      it('under strict, refuses a step that does not say whether it is transactional', async () => {
        let effects = 0;
        const declared = [{ transactional: false }, {}];
        const app = await start(
          ({ attempt }) => attempt.step('charge', () => ++effects, declared.pop()),
          {
            options: { ...options, strict: true, process: 'pay', scope: false },
            module: { store: await newStore() },
          },
        );
        await failureOf(app.call());
        expect({ effects, declared: await app.call() }).toEqual({ effects: 0, declared: 1 });
      });

      it('still gives a transaction when it is disabled, whatever the store', async () => {
        const transactions = { run: (work) => inTransaction(pool(), work) };
        const app = await start(thirdTimeLucky, {
          options,
          module: { enabled: false, transactions },
        });
        for (const _failure of [1, 2]) await failureOf(app.call());
        for (const run of [3, 4]) expect(await app.call()).toEqual({ run });
        expect(await rows()).toBe(2);
      });
    },
  );

  it.each(CALLS)('gives a transaction to $kind that has no key', async ({ start }) => {
    const app = await start(thirdTimeLucky, {
      options: { ...options, required: false },
      module: { store: await newStore() },
    });
    for (const _failure of [1, 2]) await failureOf(app.call({}));
    expect({ value: await app.call({}), rows: await rows() }).toEqual({
      value: { run: 3 },
      rows: 1,
    });
  });

  it("subscribes to a handler's Observable inside the transaction", async () => {
    const app = await startMessage(
      ({ attempt: { tx }, run }) =>
        defer(() => (run === 1 ? writeTwice : write)(tx)).pipe(map(() => run)),
      { options, module: { store: await newStore() } },
    );
    await failureOf(app.call());
    const values = [await app.call(), await app.call()];
    expect({ values, rows: await rows() }).toEqual({ values: [2, 2], rows: 1 });
  });

  it('is taken from the module or from the class, and shows in the snapshot', async () => {
    const module = { store: await newStore(), transactions: { current: () => undefined } };
    const hasTx = ({ attempt }) => attempt.tx !== undefined;
    const onModule = await startMethod(hasTx, { module: { ...module, ...options } });
    const onClass = await startMessage(hasTx, { module, classDecorators: [Idempotent(options)] });
    const off = await startMessage(hasTx, {
      module: { ...module, ...options },
      options: { transactional: false },
    });
    expect({
      onModule: await onModule.call({ id: 1 }),
      onClass: await onClass.call({ id: 2 }),
      off: await off.call({ id: 3 }),
    }).toEqual({ onModule: true, onClass: true, off: false });
    expect(onModule.service.config).toMatchObject({
      transactional: true,
      transactions: ['current'],
    });
  });

  it('types the transaction, for the attempt and for a step', async () => {
    const { service } = await startContext({ module: { store: await newStore() } });
    const counted = await service.execute(
      'key',
      async (attempt: Attempt<pg.PoolClient>) => {
        await attempt.step('row', (tx) => write(tx).then(() => 1), options);
        return (await attempt.tx.query('SELECT FROM ledger')).rowCount;
      },
      { process: 'default', ...options },
    );
    expect(counted).toBe(1);
  });

  it('joins the transaction of the protected call that it is in, or is refused if it does not say', async () => {
    const { service } = await startContext({ module: { store: await newStore() } });
    const book = (key, inner) =>
      service.execute(key, ({ tx }) => write(tx).then(() => 1), { ...inner, process: 'book' });
    await failureOf(
      service.execute('outer', () => book('a', options).then(down), {
        process: 'default',
        ...options,
      }),
    );
    await service.execute('outer', () => book('a', options), { process: 'default', ...options });
    expect({ rows: await rows(), warnings: logged('warn') }).toEqual({ rows: 1, warnings: [] });
    const mail = () => service.execute('b', down, { process: 'mail' });
    await expect(
      service.execute('other', mail, { process: 'default', ...options }),
    ).rejects.toThrow('mail runs inside a transaction');
  });

  it('refuses a step that does not say whether it is transactional, before it runs', async () => {
    const { service } = await startContext({ module: { store: await newStore(), ...options } });
    let mails = 0;
    const mail = (key, said?) =>
      service.execute(key, (attempt) => attempt.step('mail', () => ++mails, said), {
        process: 'pay',
      });
    await mail('a', { transactional: false });
    await expect(mail('b')).rejects.toThrow('would outlive a rollback');
    expect(mails).toBe(1);
  });

  it('stops the boot where the handler sends its own response', async () => {
    const module = { store: await newStore() };
    const error = await failureOf(
      startRoute('Express', down, { module, options, ownsResponse: true }),
    );
    expect(error.message).toMatch(/"transactional" on Things\.create.*passthrough/);
    const idempotency = createIdempotency(module);
    expect(() => idempotency.middleware(options)).toThrow('before the commit');
    expect(() => idempotency.fastify(options)).toThrow('before the commit');
  });
});

describe('a store that cannot join a transaction', () => {
  it('stops the boot under transactional, and is named', async () => {
    const message = /"transactional".*MemoryStore cannot join/;
    expect((await failureOf(startMethod(down, { options }))).message).toMatch(message);
    expect(() => createIdempotency({ store: new MemoryStore(), ...options })).toThrow(message);
  });

  it.each(CALLS)('refuses $kind inside a transaction before its work starts', async ({ start }) => {
    const app = await start(() => 1, { module: { transactions: { current: () => ({}) } } });
    await failureOf(app.call());
    expect({ runs: app.runs, events: app.events.map(({ type }) => type) }).toEqual({
      runs: 0,
      events: ['miss', 'release'],
    });
  });

  it('refuses a transactional step before it runs', async () => {
    const { service } = await startContext();
    const error = await failureOf(
      service.execute('key', (attempt) => attempt.step('row', down, options), {
        process: 'default',
      }),
    );
    expect(error.message).toContain('MemoryStore cannot join');
  });
});

it.each([undefined, '', 'user:secret@db/app'])(
  'PostgresStore refuses %p as its URL, and shows no secret',
  (url) => {
    expect(() => new PostgresStore(url)).toThrow(/^(?!.*secret).*postgres:\/\/ URL/);
  },
);

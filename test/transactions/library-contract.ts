// What each driver and ORM must do, on each database that it supports.
import { randomUUID } from 'node:crypto';
import { format, inspect } from 'node:util';
import { describe, expect, it, jest } from '@jest/globals';
import { ConsoleLogger } from '@nestjs/common';
import type { Attempt } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { crashTest } from 'nestjs-idempotency/testing';
import { startMethod } from '../support/calls.js';
import type { Database, Library } from '../support/databases/database.js';
import { BREAK_AT_COMMIT } from '../support/databases/postgres/server.js';
import type { Refuse } from '../support/databases/refusals.js';
import { expectNothingHeld, type Rig } from '../support/databases/suites.js';
import { countingWayTo } from '../support/round-trips.js';
import { until } from '../support/servers/process.js';
import { collect, Shop } from '../support/shop.js';
import { IS_LONG_RUN } from '../support/tier.js';
import { afterTest, down, failureOf, gate, logged, logs } from '../support/tools.js';

export const transactional = { process: 'default', transactional: true };
export const RAN = { value: 'receipt', replayed: false };
export const REPLAYED = { value: 'receipt', replayed: true };
const EVENT_TEXT = `支払い 💳 \0 ? $1 $$ :name ' " \\`;
const NO_TRANSACTION = expect.stringContaining('open transaction');

export const untilFree = (service) =>
  until('the key to be free', async () => !(await service.inspect('key')), 1000);

/** The failure, with the errors that a library wraps in it. */
export const describeFailure = async (call: Promise<unknown>) =>
  inspect(await failureOf(call), { depth: 4 });

export async function expectRolledBack(rig: Rig, service) {
  expect({
    effects: await rig.server.effects(),
    retry: await service.run('key', ({ tx }) => rig.pay(tx), transactional),
  }).toEqual({ effects: [], retry: RAN });
}

export async function expectOnce(rig: Rig, service, work) {
  expect({
    first: await service.run('key', work, transactional),
    retry: await service.run('key', work, transactional),
    effects: await rig.server.effects(),
    errors: logged('error'),
  }).toEqual({ first: RAN, retry: REPLAYED, effects: ['payment'], errors: [] });
}

/** Unless `isWhole`, only the cases that depend on the library and the database together. */
export function libraryContract(
  rig: Rig,
  library: Library,
  database: Database,
  { isWhole = true } = {},
) {
  describe('transactional: true', () => openedCases(rig));
  describe('an object that is no transaction', () => refusalCases(rig));
  describe('a record that the server refuses', () => leakCases(rig, library, database));
  describe('follow-ups', () => {
    it('undo a checkout that throws, and follow one that is retried', async () =>
      expectFollowUps(rig, await rig.startApp()));
    if (library !== database.driver) return;
    if (IS_LONG_RUN || database.name !== 'MariaDB') followUpCases(rig, database);
  });
  if (library === database.driver && database.name !== 'MongoDB') idleConnectionCase(rig);
  if (database.driver.name === 'mysql2') deadlockCase(rig, database);
  if (database.name === 'PostgreSQL') roundTripCase(rig, library);
  if (!isWhole) return;
  describe('completeIn', () => completeInCases(rig, (tx) => tx));
  if (library.bridge) {
    describe("completeIn through the manual's function", () =>
      completeInCases(rig, (tx) => library.bridge!(tx)));
  }
  describe("a call in its caller's transaction", () => joinedCases(rig, library, database));
  if (database.name === 'PostgreSQL') postgresCases(rig);
}

function openedCases(rig: Rig) {
  const pay = ({ tx }: Attempt) => rig.pay(tx);

  it('commits the row and the record together', async () => {
    const commit = gate();
    const { transactions } = rig.client.options;
    const { service } = await rig.startApp({
      transactions: {
        run: (work) => transactions!.run!((tx) => work(tx).finally(commit.pass)),
      },
    });
    const seen = async () => ({
      state: (await service.inspect('key'))?.state,
      effects: await rig.server.effects(),
    });
    const first = service.run('key', pay, transactional);
    await Promise.race([commit.reached, first]);
    expect(await seen()).toEqual({ state: 'running', effects: [] });
    commit.open();
    expect(await first).toEqual(RAN);
    expect(await seen()).toEqual({ state: 'completed', effects: ['payment'] });
  });

  it('rolls back if the claim was lost', async () => {
    const { service } = await rig.startApp();
    const late = async (attempt: Attempt) => {
      await service.forget('key');
      return pay(attempt);
    };
    expect({
      code: (await failureOf(service.run('key', late, transactional))).code,
      effects: await rig.server.effects(),
    }).toEqual({ code: 'IDEMPOTENCY_KEY_IN_USE', effects: [] });
  });

  it('replays a value with every byte and with text that is not ASCII', async () => {
    const { service } = await rig.startApp();
    const key = `clé ? $1 :name ' \\ 💳`;
    const value = {
      bytes: Buffer.from(Array.from({ length: 256 }, (_, byte) => byte)),
      text: `支払い 💳 \0 ? $1 $$ :name ' " \\`,
    };
    await service.run(
      key,
      (attempt) => attempt.completeIn(attempt.tx!, value).then(() => value),
      transactional,
    );
    await service.run('key', () => value, transactional);
    expect({
      completeIn: await service.execute(key, down, { process: 'default' }),
      returned: await service.execute('key', down, { process: 'default' }),
    }).toEqual({ completeIn: value, returned: value });
  });

  it('rolls back on an error, with its transactional step and without its other, and frees the key', async () => {
    const { service } = await rig.startApp();
    const runs = { plain: 0, transactional: 0 };
    const steps = async (attempt: Attempt) => {
      await attempt.step('charge', () => ++runs.plain, { transactional: false });
      return attempt.step('book', (tx) => (runs.transactional++, rig.pay(tx)), {
        transactional: true,
      });
    };
    const error = await failureOf(
      service.run('key', (each) => steps(each).then(down), transactional),
    );
    expect({ error: error.message, effects: await rig.server.effects() }).toEqual({
      error: 'down',
      effects: [],
    });
    await expectOnce(rig, service, steps);
    expect(runs).toEqual({ plain: 1, transactional: 2 });
  });
}

/** Has `order` write the order in a transaction. */
type Place = (attempt: Attempt, order: (tx) => Promise<string>) => Promise<unknown>;

/** Two checkouts throw once they have written everything. One is retried, and the other is left. */
async function expectFollowUps(
  rig: Rig,
  { service },
  {
    place = (attempt, order) => order(attempt.tx),
    around = (call) => call(),
    options = transactional,
  }: {
    place?: Place;
    around?: (call: () => Promise<unknown>) => Promise<unknown>;
    options?: object;
  } = {},
) {
  const shop = new Shop();
  shop.register(service);
  let runs = 0;
  const checkout = (key: string, last: () => unknown, more = {}) => {
    const work = async (attempt: Attempt) => {
      runs++;
      const charge = await shop.chargeIn(attempt);
      await attempt.afterCommit('paid', { key, charge, text: EVENT_TEXT });
      return place(attempt, (tx) => rig.pay(tx, key).finally(last));
    };
    return around(() => service.execute(key, work, { ...options, ...more }));
  };
  const errors = [
    await failureOf(checkout('left', down, { undoAfter: 1 })),
    await failureOf(checkout('retried', down)),
  ];
  await checkout('retried', () => undefined);
  await until('every follow-up', async () => {
    await service.runFollowUps();
    return (await collect(service.listFollowUps())).length === 0;
  });
  errors.push(await failureOf(checkout('left', () => undefined)));
  expect({
    errors: errors.map(({ code, message }) => code ?? message),
    runs,
    orders: await rig.server.effects(),
    charges: [...shop.charges.values()],
    refunds: shop.refunds.map(({ data }) => data),
    events: shop.paid.map(({ data }) => data),
    logged: logged('error'),
  }).toEqual({
    errors: ['down', 'down', 'IDEMPOTENCY_UNDONE'],
    runs: 3,
    orders: ['retried'],
    charges: [
      { id: 1, isRefunded: true },
      { id: 2, isRefunded: false },
    ],
    refunds: [{ id: 1 }],
    events: [{ key: 'retried', charge: { id: 2 }, text: EVENT_TEXT }],
    logged: [],
  });
}

function followUpCases(rig: Rig, { name, isolationLevels }: Database) {
  const options = { process: 'default' };

  it.each(isolationLevels)('work under %s', async (level) =>
    expectFollowUps(rig, await rig.startAppAt(level)),
  );

  it('work in a call with no key', async () => {
    const shop = new Shop();
    const checkout = async ({ attempt, run }) => {
      await shop.chargeIn(attempt);
      await attempt.step('order', (tx) => rig.pay(tx, `order ${run}`), { transactional: true });
      await attempt.afterCommit('paid', run);
      return run === 1 && down();
    };
    const app = await startMethod(checkout, {
      options: { required: false, transactional: true },
      module: { ...rig.client.options, store: await rig.server.newStore() },
    });
    shop.register(app.service);
    await failureOf(app.call({}));
    await app.call({});
    await app.service.runFollowUps();
    expect({
      orders: await rig.server.effects(),
      refunds: shop.refunds.map(({ data }) => data),
      events: shop.paid.map(({ data }) => data),
      left: await collect(app.service.listFollowUps()),
    }).toEqual({ orders: ['order 2'], refunds: [{ id: 1 }], events: [2], left: [] });
  });

  it('work through completeIn', async () => {
    const place: Place = (attempt, order) =>
      rig.client.transaction(async (tx) => {
        await attempt.completeIn(tx as never, 'receipt');
        return order(tx);
      });
    await expectFollowUps(rig, await rig.startApp(), { place, options });
  });

  it("work in the caller's transaction", async () =>
    expectFollowUps(rig, await rig.startJoiningApp(), {
      around: (call) => rig.asCaller(call),
      options,
    }));

  it('take a transactional step that was rolled back for no point of no return', async () => {
    const place: Place = async (attempt, order) => {
      let written!: Promise<string>;
      const book = (tx) => Promise.allSettled([(written = order(tx))]).then(() => 'booked');
      await attempt.step('book', book, { transactional: true });
      return written;
    };
    await expectFollowUps(rig, await rig.startApp(), { place });
  });

  it('undo a transactional step that has committed by itself', async () => {
    const { service } = await rig.startApp();
    const shop = new Shop();
    shop.register(service);
    const reserve = (attempt: Attempt) =>
      attempt.step('reserve', (tx) => rig.pay(tx), { transactional: true, undo: 'refund' });
    await failureOf(
      service.run('key', (attempt) => reserve(attempt).then(down), { ...options, undoAfter: 1 }),
    );
    await until('the undo', () => service.runFollowUps().then(() => shop.refunds.length));
    expect({
      effects: await rig.server.effects(),
      undone: shop.refunds.map(({ data }) => data),
      retry: (await failureOf(service.run('key', reserve, options))).code,
    }).toEqual({ effects: ['payment'], undone: ['receipt'], retry: 'IDEMPOTENCY_UNDONE' });
  });

  // PostgreSQL has follow-ups/crash-test.spec.ts.
  if (name !== 'MySQL' && name !== 'MongoDB') return;

  it('pass crashTest, which catches a missing undo', async () => {
    const { service } = await rig.startApp();
    const shop = new Shop();
    shop.register(service);
    const crash = (undo?: string) => {
      const checkout = async (attempt: Attempt) => {
        const charge = () => shop.charge(attempt.deriveKey('charge'));
        await attempt.step('charge', charge, { transactional: false, undo });
        await attempt.afterCommit('paid', undefined);
        return rig.pay(attempt.tx);
      };
      return crashTest(service, {
        run: (key) => service.run(key, checkout, transactional),
        async check() {
          const orders = (await rig.server.effects()).length;
          expect([shop.taken, shop.paid.length]).toEqual([orders, orders]);
        },
      });
    };
    expect((await crash('refund')).scenarios).toHaveLength(10);
    await expect(crash()).rejects.toThrow(
      'after the effect of the step "charge", and the client never returns',
    );
  });
}

function completeInCases(rig: Rig, handOver: (tx) => Parameters<Attempt['completeIn']>[0]) {
  const payThen = (beforeCommit: () => unknown) => (attempt: Attempt) =>
    rig.client.transaction(async (tx) => {
      await attempt.completeIn(handOver(tx), await rig.pay(tx));
      await beforeCommit();
      return 'receipt';
    });
  const pay = payThen(() => undefined);

  it('is not done after a rollback, and is after a commit even if the operation then throws', async () => {
    const { service } = await rig.startApp();
    expect({
      error: (await failureOf(service.run('key', payThen(down), { process: 'default' }))).message,
      entry: await service.inspect('key'),
      effects: await rig.server.effects(),
    }).toEqual({ error: 'down', entry: undefined, effects: [] });
    expect({
      error: (
        await failureOf(
          service.run('key', (attempt) => pay(attempt).then(down), { process: 'default' }),
        )
      ).message,
      retry: await service.run('key', pay, { process: 'default' }),
      effects: await rig.server.effects(),
    }).toEqual({ error: 'down', retry: REPLAYED, effects: ['payment'] });
  });

  it('throws once the claim is lost, and nothing commits even if the app swallows that', async () => {
    const { service } = await rig.startApp();
    let swallowed;
    const late = service.run(
      'key',
      async (attempt) => {
        await service.forget('key');
        await service.run('key', () => 'heir', { process: 'default' });
        await rig.client.transaction(async (tx) => {
          swallowed = await failureOf(attempt.completeIn(handOver(tx), await rig.pay(tx)));
        });
      },
      { process: 'default' },
    );
    await failureOf(late);
    expect({
      code: swallowed.code,
      stored: await service.execute('key', down, { process: 'default' }),
      effects: await rig.server.effects(),
    }).toEqual({ code: 'IDEMPOTENCY_KEY_IN_USE', stored: 'heir', effects: [] });
  });

  it("refuses the library's root object", async () => {
    const { service } = await rig.startApp();
    const [root] = Object.values(rig.client.nonTransactions);
    const error = await failureOf(
      service.run('key', (attempt) => attempt.completeIn(handOver(root), 1), {
        process: 'default',
      }),
    );
    expect({ error: error.message, entry: await service.inspect('key') }).toEqual({
      error: expect.stringContaining('needs an open transaction'),
      entry: undefined,
    });
  });

  it('records nothing through a transaction that has ended', async () => {
    const { service } = await rig.startApp();
    let ended;
    await failureOf(rig.client.transaction((tx) => ((ended = tx), down())));
    await failureOf(
      service.run('key', (attempt) => attempt.completeIn(handOver(ended), 1), {
        process: 'default',
      }),
    );
    expect(await service.inspect('key')).toBeUndefined();
  });
}

function refusalCases(rig: Rig) {
  it.each([
    ['run', (given) => ({ run: (work) => work(given()) })],
    ['current', (given) => ({ ...rig.client.options.transactions, current: given })],
  ])('is refused before the work starts, if transactions.%s gives it', async (_name, giving) => {
    let given;
    const { service } = await rig.startApp({ transactions: giving(() => given) });
    for (const [name, object] of Object.entries(rig.client.nonTransactions)) {
      given = object;
      let runs = 0;
      const error = await failureOf(service.run('key', () => ++runs, transactional));
      expect({ name, error: error.message, runs, entry: await service.inspect('key') }).toEqual({
        name,
        error: NO_TRANSACTION,
        runs: 0,
        entry: undefined,
      });
    }
  });
}

/** Its first bytes are enough to find it, since a server or a logger may cut a value short. */
const SECRET = 'card-4242-4242-4242\nof Ann';

/** The encodings in which `text` shows the start of the secret. */
function leaksIn(text: string) {
  const bytes = Buffer.from(SECRET.slice(0, 9));
  const forms = {
    text: String(bytes),
    hex: bytes.toString('hex'),
    list: bytes.join(),
    // Each three bytes are encoded together, and the secret may start at any of them.
    ...Object.fromEntries(
      [0, 1, 2].map((at) => [`base64 from ${at}`, bytes.toString('base64', at, at + 6)]),
    ),
  };
  const dense = text.replace(/\s/g, '').toLowerCase();
  return Object.keys(forms).filter((name) => dense.includes(forms[name].toLowerCase()));
}

/** Collects what is printed, until the test ends. */
function capturePrinting() {
  const lines: string[] = [];
  const keep = (...args: unknown[]) => void lines.push(format(...args));
  const spies = [
    ...(['log', 'info', 'warn', 'error', 'debug'] as const).map((level) =>
      jest.spyOn(console, level).mockImplementation(keep),
    ),
    ...[process.stdout, process.stderr].map((stream) =>
      jest.spyOn(stream, 'write').mockImplementation((text) => (keep(text), true)),
    ),
  ];
  afterTest(() => spies.forEach((spy) => spy.mockRestore()));
  return lines;
}

/** What an app can tell an error by: the class and the codes of it, and of each error that it wraps. */
const kindOf = (error) =>
  error && {
    class: error.constructor.name,
    codes: [error.code, error.errno, error.sqlState, error.originalCode, error.kind],
    wraps: ['cause', 'driverError', 'parent', 'original', 'meta', 'driverAdapterError'].map(
      (field) => kindOf(error[field]),
    ),
  };

function leakCases(rig: Rig, library: Library, { refusals, driver }: Database) {
  /** Fails one call, on a client that logs all it can. */
  async function failWith(refuse: Refuse) {
    const printed = capturePrinting();
    const client = await library.connect(rig.server.url, 2, true);
    afterTest(() =>
      expectNothingHeld(rig.server, () => client.checkedOut()).finally(() => client.close()),
    );
    const table = `t${randomUUID().slice(0, 8)}`;
    const store = await rig.server.newStore({ table });
    await refuse(rig.server, table);
    // What the app's own `run` would catch, to try again.
    let seenByRun;
    const run = (work) =>
      client.options.transactions!.run!((tx) =>
        work(tx).catch((error) => {
          seenByRun = error;
          throw error;
        }),
      );
    const { service } = await rig.startApp({ store, transactions: { run } });
    const work = async ({ tx }: Attempt) => (await client.insert(tx, 'payment'), SECRET);
    const error = await failureOf(service.run('key', work, transactional));

    const errors = [error, seenByRun];
    const log = printed.splice(0).join('\n');
    if (library !== driver && refusals.conflicting) expect(log).toContain('effects');
    const byLibrary = leaksIn(
      library.logsDetail ? log.replace(/^DETAIL: Failing row.*/gm, '') : log,
    );
    for (const json of [false, true]) {
      errors.forEach((each) => new ConsoleLogger({ json }).error(each));
    }
    const unlimited = {
      depth: null,
      showHidden: true,
      maxArrayLength: null,
      maxStringLength: null,
    };
    expect({
      byLibrary,
      byNest: leaksIn([...printed, ...logs].join()),
      inspected: leaksIn(inspect(errors, unlimited)),
      asJson: leaksIn(JSON.stringify(errors)),
      effects: await rig.server.effects(),
      entry: await service.inspect('key'),
    }).toEqual({
      byLibrary: [],
      byNest: [],
      inspected: [],
      asJson: [],
      effects: [],
      entry: undefined,
    });
    return { seenByRun, table, store };
  }

  it('fails the call, and is quoted in no error and no log', async () => {
    const { seenByRun } = await failWith(refusals.invalid);
    expect(inspect(seenByRun, { depth: null })).toMatch(/_refuses|failed validation/);
  });

  const { conflicting } = refusals;
  if (!conflicting) return;

  it("in a conflict, gives the kind of error that the app's own statement would", async () => {
    const { seenByRun, table, store } = await failWith(conflicting);
    await store.claim('row', {
      token: 'token',
      fingerprint: '',
      lease: 1000,
      ttl: 1000,
      mayTakeOver: true,
    });
    let own;
    await failureOf(
      rig.client.transaction(async (tx) => {
        own = await failureOf(
          Promise.resolve(rig.client.execute(tx, `UPDATE ${table} SET record = ''`)),
        );
        throw own;
      }),
    );
    expect(kindOf(seenByRun)).toEqual(kindOf(own));
    expect(inspect(seenByRun, { depth: null })).toMatch(
      /could not serialize|deadlock|write.?conflict/i,
    );
  });
}

function joinedCases(rig: Rig, { hasSavepoints }: Library, { isolationLevels }: Database) {
  const pay = ({ tx }: Attempt) => rig.pay(tx);

  it('is done when that commits, and no sooner', async () => {
    const { service, events, seen } = await rig.startJoiningApp();
    const types = () => events.map(({ type }) => type);
    await rig.asCaller(async (callers) => {
      let given;
      await service.run('key', (attempt) => ((given = attempt.tx), pay(attempt)), {
        process: 'default',
      });
      expect({
        isCallers: given === callers,
        state: (await service.inspect('key'))?.state,
        events: types(),
      }).toEqual({ isCallers: true, state: 'running', events: ['miss'] });
    });
    await seen('complete');
    expect({
      events: types(),
      retry: await service.run('key', pay, transactional),
      effects: await rig.server.effects(),
      errors: logged('error'),
    }).toEqual({ events: ['miss', 'complete'], retry: REPLAYED, effects: ['payment'], errors: [] });
  });

  it('cannot commit after a lost claim, even if the caller swallows the error', async () => {
    const { service } = await rig.startJoiningApp();
    let swallowed;
    const late = (attempt: Attempt) => service.forget('key').then(() => pay(attempt));
    await Promise.allSettled([
      rig.asCaller(
        async () => (swallowed = await failureOf(service.run('key', late, { process: 'default' }))),
      ),
    ]);
    expect({ code: swallowed.code, effects: await rig.server.effects() }).toEqual({
      code: 'IDEMPOTENCY_KEY_IN_USE',
      effects: [],
    });
  });

  it.each(isolationLevels)(
    'commits the row only with the record, if that is older than the claim, under %s',
    async (level) => {
      const { service } = await rig.startJoiningApp();
      await Promise.allSettled([
        rig.asCaller(async (tx) => {
          await rig.pay(tx, 'earlier');
          await Promise.allSettled([service.run('key', pay, { process: 'default' })]);
        }, level),
      ]);
      await service.run('key', pay, transactional);
      expect((await rig.server.effects()).filter((name) => name === 'payment')).toHaveLength(1);
    },
  );

  if (!hasSavepoints) return;

  it('rolls back with its savepoint, though the transaction commits', async () => {
    const { service } = await rig.startJoiningApp();
    await rig.asCaller(async (tx) => {
      await failureOf(
        rig.asCallerInSavepoint(tx, () =>
          service.run('key', pay, { process: 'default' }).then(down),
        ),
      );
      await rig.pay(tx, 'outer');
    });
    await untilFree(service);
    expect({
      effects: await rig.server.effects(),
      retry: await service.run('key', pay, transactional),
      errors: logged('error'),
    }).toEqual({ effects: ['outer'], retry: RAN, errors: [] });
  });
}

/** On MySQL a deadlock ends the transaction, and some libraries give no number for it. */
function deadlockCase(rig: Rig, { driver }: Database) {
  it("lets `run` try again after a deadlock in the record's write", async () => {
    const other = await driver.connect(rig.server.url, 1);
    afterTest(() => other.close());
    const table = `t${randomUUID().slice(0, 8)}`;
    let [runs, caught] = [0, ''];
    let rival: Promise<unknown> | undefined;
    const hasKeysRow = gate();
    // The server rolls back the transaction that has written less, and so not this one.
    const lockKeyThenEffects = async (tx) => {
      await other.execute(tx, `INSERT effects (name) VALUES ${Array(50).fill("('rival')").join()}`);
      await other.execute(tx, `SELECT id FROM ${table} FOR UPDATE`);
      hasKeysRow.open();
      await other.execute(tx, 'SELECT id FROM effects FOR UPDATE');
      return down();
    };
    const run = (work) =>
      rig.client.transaction(work).catch(async (error) => {
        caught = inspect(error, { depth: null });
        await rival;
        return rig.client.transaction(work);
      });
    const { service } = await rig.startApp({
      store: await rig.server.newStore({ table }),
      transactions: { run },
    });
    await expectOnce(rig, service, async ({ tx }: Attempt) => {
      runs++;
      await rig.pay(tx);
      rival ??= failureOf(other.transaction(lockKeyThenEffects, 'READ COMMITTED'));
      await hasKeysRow.pass();
      return 'receipt';
    });
    expect({ runs, caught }).toEqual({
      runs: 2,
      caught: expect.stringMatching(/deadlock|write.?conflict/i),
    });
  });
}

function idleConnectionCase(rig: Rig) {
  it('refuses a connection with no transaction before the work, although run() gave good ones before', async () => {
    let [runs, isIdle] = [0, false];
    const run = (work) =>
      rig.client.transaction(async (tx) => {
        if (isIdle) await rig.client.execute(tx, 'ROLLBACK');
        return work(tx);
      });
    const { service } = await rig.startApp({ transactions: { run } });
    await service.run('earlier', () => 'receipt', transactional);
    isIdle = true;
    const { message } = await failureOf(service.run('key', () => ++runs, transactional));
    expect({ message, runs }).toEqual({ message: NO_TRANSACTION, runs: 0 });
  });
}

function roundTripCase(rig: Rig, library: Library) {
  it('adds the claim and the record to a transaction, and a read only if the library hides its client', async () => {
    const way = await countingWayTo(rig.server.url);
    const client = await library.connect(way.url, 1);
    afterTest(() => client.close());
    const store = new PostgresStore(way.url, { table: `t${randomUUID()}` });
    await store.migrate();
    const { service } = await rig.startApp({ ...client.options, store });
    const pay = async (tx) => void (await client.insert(tx, 'payment'));
    const bare = await way.roundTrips(() => client.transaction(pay));
    const ours = await way.roundTrips((key) =>
      service.run(key, ({ tx }) => pay(tx), transactional),
    );
    expect(ours - bare).toBe(/Prisma|Kysely|MikroORM 7/.test(library.name) ? 3 : 2);
  });
}

function postgresCases(rig: Rig) {
  const payAnd =
    (statement: string) =>
    async ({ tx }: Attempt) => {
      await rig.pay(tx);
      await rig.client.execute(tx, statement);
      return 'receipt';
    };

  it('frees the key when a deferred constraint fails at COMMIT', async () => {
    const { service } = await rig.startApp();
    const call = service.run('key', payAnd(BREAK_AT_COMMIT), transactional);
    expect(await describeFailure(call)).toMatch(/deferred_id_key|Unique constraint failed/);
    await expectRolledBack(rig, service);
  });

  it('fails if the work swallows an error that aborted the transaction', async () => {
    const { service } = await rig.startApp();
    const swallow = (attempt) => payAnd('SELECT 1 / 0')(attempt).catch(() => 'receipt');
    await failureOf(service.run('key', swallow, transactional));
    await expectRolledBack(rig, service);
  });

  it.each([
    ['a swallowed error', ['SELECT 1 / 0']],
    ['a ROLLBACK', ['ROLLBACK']],
    ['a rollback to a savepoint', ['ROLLBACK TO SAVEPOINT start']],
    ['a failed COMMIT', [BREAK_AT_COMMIT, 'COMMIT', 'BEGIN']],
  ])('is not taken for a success after %s that follows its record', async (_name, statements) => {
    let late: string[] = [];
    const run = (work) =>
      rig.client.options.transactions!.run!(async (tx) => {
        await rig.client.execute(tx, 'SAVEPOINT start');
        await work(tx);
        for (const sql of late) await Promise.allSettled([rig.client.execute(tx, sql)]);
      });
    const { service } = await rig.startApp({ transactions: { run } });
    await service.run('earlier', () => 'receipt', transactional);
    late = statements;
    await failureOf(service.run('key', payAnd('SELECT 1'), transactional));
    late = [];
    await expectRolledBack(rig, service);
  });

  it('records in a table whose name holds placeholders and quotes', async () => {
    const table = `tenant.${randomUUID().slice(0, 8)} ? ?? \\? $1 $$ $a :b "c" 'd --`;
    const { service } = await rig.startApp({ store: await rig.server.newStore({ table }) });
    await expectOnce(rig, service, (attempt: Attempt) =>
      attempt.step('book', (tx) => rig.pay(tx), { transactional: true }),
    );
  });
}

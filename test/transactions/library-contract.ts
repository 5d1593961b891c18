// What each driver and ORM must do, on each database that it supports.
import { randomUUID } from 'node:crypto';
import { inspect } from 'node:util';
import { describe, expect, it } from '@jest/globals';
import type { Attempt } from 'nestjs-idempotency';
import type { Database, Library } from '../support/databases/database.js';
import { BREAK_AT_COMMIT } from '../support/databases/postgres/server.js';
import type { Rig } from '../support/databases/suites.js';
import { until } from '../support/servers/process.js';
import { down, failureOf, gate, logged } from '../support/tools.js';

export const transactional = { process: 'default', transactional: true };
export const RAN = { value: 'receipt', replayed: false };
export const REPLAYED = { value: 'receipt', replayed: true };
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

export function libraryContract(rig: Rig, library: Library, database: Database) {
  describe('transactional: true', () => openedCases(rig));
  describe('completeIn', () => completeInCases(rig, (tx) => tx));
  if (library.bridge) {
    describe("completeIn through the manual's function", () =>
      completeInCases(rig, (tx) => library.bridge!(tx)));
  }
  describe('an object that is no transaction', () => refusalCases(rig));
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
    expect(await describeFailure(call)).toContain('deferred_id_key');
    await expectRolledBack(rig, service);
  });

  it('fails if the work swallows an error that aborted the transaction', async () => {
    const { service } = await rig.startApp();
    const swallow = (attempt) => payAnd('SELECT 1 / 0')(attempt).catch(() => 'receipt');
    await failureOf(service.run('key', swallow, transactional));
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

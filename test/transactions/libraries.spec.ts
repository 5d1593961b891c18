import { describe, expect, it } from '@jest/globals';
import type { Attempt } from 'nestjs-idempotency';
import type { Database, Library } from '../support/databases/database.js';
import { DATABASES } from '../support/databases/index.js';
import {
  describeLibrary,
  expectNothingHeld,
  useServer,
  type Rig,
} from '../support/databases/suites.js';
import { until } from '../support/servers/process.js';
import { afterTest, describeWith, down, failureOf, gate, logged } from '../support/tools.js';

const transactional = { transactional: true };
const RAN = { value: 'receipt', replayed: false };
const REPLAYED = { value: 'receipt', replayed: true };
const NO_TRANSACTION = expect.stringContaining('open transaction');

const keys = (count: number) => Array.from({ length: count }, (_, index) => `key-${10 + index}`);
const untilFree = (service) =>
  until('the key to be free', async () => !(await service.inspect('key')), 1000);

for (const database of DATABASES) {
  describeWith(database.programs, `transactions on ${database.name}`, () => {
    const server = useServer(() => database.start());
    for (const library of database.libraries) {
      describeLibrary(library, server, (rig) => {
        describe('transactional: true', () => openedCases(rig, library));
        describe('completeIn', () => completeInCases(rig, (tx) => tx));
        if (library.bridge) {
          describe("completeIn through the manual's function", () =>
            completeInCases(rig, (tx) => library.bridge!(tx)));
        }
        describe('an object that is no transaction', () => refusalCases(rig));
        describe("a call in its caller's transaction", () => joinedCases(rig));
        describe('a step', () => stepCases(rig));
        isolationCases(rig, database);
        if (library.hasSavepoints) describe('a savepoint', () => savepointCases(rig));
      });
    }
  });
}

function openedCases(rig: Rig, library: Library) {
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

  it('is done if the commit succeeds and its answer is lost', async () => {
    const { service } = await rig.startApp({
      transactions: { run: (work) => rig.client.transaction(work).then(down) },
    });
    await Promise.allSettled([service.run('key', pay, transactional)]);
    expect({
      retry: await service.run('key', pay, transactional),
      effects: await rig.server.effects(),
    }).toEqual({ retry: REPLAYED, effects: ['payment'] });
  });

  it('rolls back on an error, and frees the key', async () => {
    const { service } = await rig.startApp();
    const error = await failureOf(
      service.run('key', (attempt) => pay(attempt).then(down), transactional),
    );
    expect({ error: error.message, effects: await rig.server.effects() }).toEqual({
      error: 'down',
      effects: [],
    });
    expect({
      retry: await service.run('key', pay, transactional),
      duplicate: await service.run('key', pay, transactional),
      effects: await rig.server.effects(),
    }).toEqual({ retry: RAN, duplicate: REPLAYED, effects: ['payment'] });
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
      completeIn: await service.execute(key, down),
      returned: await service.execute('key', down),
    }).toEqual({ completeIn: value, returned: value });
  });

  it('serves 40 concurrent keys, each with a step, on an app pool of two', async () => {
    const small = await library.connect(rig.server.url, 2);
    afterTest(() => small.close());
    const { service } = await rig.startApp(small.options);
    let charges = 0;
    const chargeAndPay = async (attempt: Attempt) => {
      await attempt.step('charge', () => ++charges);
      await small.insert(attempt.tx, attempt.key!);
    };
    await Promise.all(keys(40).map((key) => service.run(key, chargeAndPay, transactional)));
    expect({ charges, effects: await rig.server.effects(), errors: logged('error') }).toEqual({
      charges: 40,
      effects: keys(40),
      errors: [],
    });
    await expectNothingHeld(rig.server, () => small.checkedOut());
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
      error: (await failureOf(service.run('key', payThen(down)))).message,
      entry: await service.inspect('key'),
      effects: await rig.server.effects(),
    }).toEqual({ error: 'down', entry: undefined, effects: [] });
    expect({
      error: (await failureOf(service.run('key', (attempt) => pay(attempt).then(down)))).message,
      retry: await service.run('key', pay),
      effects: await rig.server.effects(),
    }).toEqual({ error: 'down', retry: REPLAYED, effects: ['payment'] });
  });

  it('throws once the claim is lost, and nothing commits even if the app swallows that', async () => {
    const { service } = await rig.startApp();
    let swallowed;
    const late = service.run('key', async (attempt) => {
      await service.forget('key');
      await service.run('key', () => 'heir');
      await rig.client.transaction(async (tx) => {
        swallowed = await failureOf(attempt.completeIn(handOver(tx), await rig.pay(tx)));
      });
    });
    await failureOf(late);
    expect({
      code: swallowed.code,
      stored: await service.execute('key', down),
      effects: await rig.server.effects(),
    }).toEqual({ code: 'IDEMPOTENCY_KEY_IN_USE', stored: 'heir', effects: [] });
  });

  it("refuses the library's root object", async () => {
    const { service } = await rig.startApp();
    const [root] = Object.values(rig.client.nonTransactions);
    const error = await failureOf(
      service.run('key', (attempt) => attempt.completeIn(handOver(root), 1)),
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
    await failureOf(service.run('key', (attempt) => attempt.completeIn(handOver(ended), 1)));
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

function joinedCases(rig: Rig) {
  const pay = ({ tx }: Attempt) => rig.pay(tx);

  it('is done when that commits, and no sooner', async () => {
    const { service, events, seen } = await rig.startJoiningApp();
    const types = () => events.map(({ type }) => type);
    await rig.asCaller(async (callers) => {
      let given;
      await service.run('key', (attempt) => ((given = attempt.tx), pay(attempt)));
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

  it('frees its key within a second when that rolls back', async () => {
    const { service, events } = await rig.startJoiningApp();
    await failureOf(rig.asCaller(() => service.run('key', pay, transactional).then(down)));
    await untilFree(service);
    expect({
      completions: events.filter(({ type }) => type === 'complete'),
      effects: await rig.server.effects(),
      retry: await service.run('key', pay, transactional),
      errors: logged('error'),
    }).toEqual({ completions: [], effects: [], retry: RAN, errors: [] });
  });

  it('cannot commit after a lost claim, even if the caller swallows the error', async () => {
    const { service } = await rig.startJoiningApp();
    let swallowed;
    const late = (attempt: Attempt) => service.forget('key').then(() => pay(attempt));
    await Promise.allSettled([
      rig.asCaller(async () => (swallowed = await failureOf(service.run('key', late)))),
    ]);
    expect({ code: swallowed.code, effects: await rig.server.effects() }).toEqual({
      code: 'IDEMPOTENCY_KEY_IN_USE',
      effects: [],
    });
  });
}

function stepCases(rig: Rig) {
  /** Runs one step of each kind, fails after them, and is retried. */
  async function failAndRetry(options) {
    const { service } = await rig.startApp();
    const runs = { plain: 0, transactional: 0 };
    const steps = async (attempt: Attempt) => {
      await attempt.step('charge', () => ++runs.plain);
      return attempt.step('book', (tx) => (runs.transactional++, rig.pay(tx)), {
        transactional: true,
      });
    };
    const error = await failureOf(service.run('key', (each) => steps(each).then(down), options));
    const afterFailure = await rig.server.effects();
    const retry = await service.run('key', steps, options);
    return { error: error.message, afterFailure, retry, runs, effects: await rig.server.effects() };
  }

  it('rolls back with the transaction if it is transactional, and outlives it if not', async () => {
    expect(await failAndRetry(transactional)).toEqual({
      error: 'down',
      afterFailure: [],
      retry: RAN,
      runs: { plain: 1, transactional: 2 },
      effects: ['payment'],
    });
  });

  it('commits in a transaction of its own if none is open', async () => {
    expect(await failAndRetry({})).toEqual({
      error: 'down',
      afterFailure: ['payment'],
      retry: RAN,
      runs: { plain: 1, transactional: 1 },
      effects: ['payment'],
    });
  });
}

function isolationCases(rig: Rig, { isolationLevels }: Database) {
  describe.each(isolationLevels)('under %s', (level) => {
    it('a transaction commits with steps that start after its first write', async () => {
      const { service } = await rig.startAppAt(level);
      const pay = async (attempt: Attempt) => {
        await rig.pay(attempt.tx, 'first');
        await attempt.step('charge', () => 'charged');
        return attempt.step('book', (tx) => rig.pay(tx, 'step'), { transactional: true });
      };
      expect({
        first: await service.run('key', pay, transactional),
        retry: await service.run('key', pay, transactional),
        effects: await rig.server.effects(),
        errors: logged('error'),
      }).toEqual({ first: RAN, retry: REPLAYED, effects: ['first', 'step'], errors: [] });
    });

    it('overlapping transactions on unrelated keys all commit', async () => {
      const { service } = await rig.startAppAt(level);
      const allOpen = gate();
      let open = 0;
      const pay = async (attempt: Attempt) => {
        await attempt.step('book', (tx) => rig.pay(tx, attempt.key), { transactional: true });
        if (++open === 4) allOpen.open();
        await allOpen.pass();
      };
      const outcomes = await Promise.allSettled(
        keys(4).map((key) => service.run(key, pay, transactional).finally(allOpen.open)),
      );
      expect({
        failures: outcomes.filter(({ status }) => status === 'rejected'),
        effects: await rig.server.effects(),
      }).toEqual({ failures: [], effects: keys(4) });
    });

    it("a caller's transaction that is older than the claim commits the row only with the record", async () => {
      const { service } = await rig.startJoiningApp();
      const pay = ({ tx }: Attempt) => rig.pay(tx);
      await Promise.allSettled([
        rig.asCaller(async (tx) => {
          await rig.pay(tx, 'earlier');
          await Promise.allSettled([service.run('key', pay)]);
        }, level),
      ]);
      await service.run('key', pay, transactional);
      expect((await rig.server.effects()).filter((name) => name === 'payment')).toHaveLength(1);
    });
  });
}

function savepointCases(rig: Rig) {
  const pay = ({ tx }: Attempt) => rig.pay(tx);

  it('that rolls back inside the work leaves the rest to commit with the record', async () => {
    const { service } = await rig.startApp();
    const tryTwo = async ({ tx }: Attempt) => {
      await failureOf(rig.client.savepoint(tx, (inner) => rig.pay(inner, 'undone').then(down)));
      return rig.client.savepoint(tx, (inner) => rig.pay(inner));
    };
    expect({
      first: await service.run('key', tryTwo, transactional),
      retry: await service.run('key', tryTwo, transactional),
      effects: await rig.server.effects(),
    }).toEqual({ first: RAN, retry: REPLAYED, effects: ['payment'] });
  });

  it('that rolls back takes a joined call with it, though the transaction commits', async () => {
    const { service } = await rig.startJoiningApp();
    await rig.asCaller(async (tx) => {
      await failureOf(rig.asCallerInSavepoint(tx, () => service.run('key', pay).then(down)));
      await rig.pay(tx, 'outer');
    });
    await untilFree(service);
    expect({
      effects: await rig.server.effects(),
      retry: await service.run('key', pay, transactional),
      errors: logged('error'),
    }).toEqual({ effects: ['outer'], retry: RAN, errors: [] });
  });

  it('that is released leaves a joined call to the outer transaction', async () => {
    const { service } = await rig.startJoiningApp();
    const payInSavepoint = (tx) => rig.asCallerInSavepoint(tx, () => service.run('key', pay));
    await failureOf(rig.asCaller((tx) => payInSavepoint(tx).then(down)));
    await untilFree(service);
    expect({
      second: await rig.asCaller(payInSavepoint),
      third: await service.run('key', pay, transactional),
      effects: await rig.server.effects(),
      errors: logged('error'),
    }).toEqual({ second: RAN, third: REPLAYED, effects: ['payment'], errors: [] });
  });
}

import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, jest } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { startPostgres } from '../support/servers/postgres.js';
import { until } from '../support/servers/process.js';
import { eachStore, inTransaction, migratedStore, poolFor } from '../support/stores.js';
import { afterTest, describeWith, down, failureOf, gate, tampered } from '../support/tools.js';
import { AT, collect, LEASE, onCall, PAY } from './support.js';

const ORDER = { ...PAY, fingerprint: { amount: 5 } };
const OTHER_ORDER = { ...PAY, fingerprint: { amount: 6 } };
const RESUME = { ...PAY, ifState: 'abandoned', keepSteps: true } as const;
const SEALED = { encryption: { keys: [randomBytes(32)] } };
const never = () => Promise.reject(new Error('It ran again.'));
const codeOf = async (promise) => (await failureOf(promise)).code;
const daysLeft = async (service) =>
  Math.round(((await service.inspect('key', PAY)).expiresAt - Date.now()) / 86_400_000);

/** Dies inside its second step. */
async function halfway({ attempt, hang }) {
  await attempt.step('charge', () => 'ch_1');
  await attempt.step('ship', hang);
}

/** Runs the same steps, and says which of them really ran. */
async function rerun(service, key = 'key') {
  const ran: string[] = [];
  const work = async (attempt) => {
    for (const name of ['charge', 'ship']) await attempt.step(name, () => ran.push(name));
  };
  await service.execute(key, work, PAY);
  return ran;
}

eachStore((newStore) => {
  it('resolves an abandoned key for its own request, for as long as its handler meant', async () => {
    const { service, abandon } = await onCall(await newStore(), SEALED);
    await abandon('key', undefined, { ...ORDER, ttl: '7d' });
    const before = await codeOf(service.execute('key', never, ORDER));
    const [{ ref }] = await collect(service.list({ state: 'abandoned' }));
    expect({
      before,
      first: await service.resolve(ref, { value: { charge: 'ch_1' } }, AT),
      second: await service.resolve(ref, { value: 'other' }, AT),
      retry: await service.run('key', never, ORDER),
      otherRequest: await codeOf(service.execute('key', never, OTHER_ORDER)),
      days: await daysLeft(service),
    }).toEqual({
      before: 'IDEMPOTENCY_OUTCOME_UNKNOWN',
      first: true,
      second: false,
      retry: { value: { charge: 'ch_1' }, replayed: true },
      otherRequest: 'IDEMPOTENCY_KEY_REUSED',
      days: 7,
    });
  });

  it("keeps a resolved result for the lookup's ttl, if the key had less left", async () => {
    const { service, abandon } = await onCall(await newStore());
    await abandon('key', undefined, { ttl: '1m' });
    await service.resolve('key', { value: 1 }, { ...PAY, ttl: '2d' });
    expect(await daysLeft(service)).toBe(2);
  });

  it('resolves an absent key for any request in its scope', async () => {
    const { service } = await onCall(await newStore(), SEALED);
    const ann = { scope: 'ann' };
    expect({
      isResolved: await service.resolve('key', { value: 'imported' }, { ...PAY, ...ann }),
      one: await service.execute('key', never, { ...ORDER, ...ann }),
      other: await service.execute('key', never, { ...OTHER_ORDER, ...ann }),
      bob: await service.execute('key', () => 'ran', { ...ORDER, scope: 'bob' }),
    }).toEqual({ isResolved: true, one: 'imported', other: 'imported', bob: 'ran' });
  });

  it('leaves a running key and its steps alone', async () => {
    const { service } = await onCall(await newStore());
    const work = gate();
    const running = service.execute(
      'key',
      (attempt) => attempt.step('charge', () => 'real').finally(work.pass),
      PAY,
    );
    await work.reached;
    const acted = [
      await service.resolve('key', { value: 'guess' }, PAY),
      await service.forget('key', { ...PAY, ifState: 'abandoned' }),
      await service.forget('key', { ...PAY, ifState: 'completed' }),
    ];
    work.open();
    await running;
    acted.push(await service.forget('key', { ...PAY, ifState: 'running' }));
    expect({ acted, found: await service.inspect('key', PAY) }).toMatchObject({
      acted: [false, false, false, false],
      found: { value: 'real', steps: [{ name: 'charge', state: 'completed' }] },
    });
  });

  it.each([
    [true, ['ship']],
    [false, ['charge', 'ship']],
  ])(
    'forgets an abandoned key with keepSteps: %s, and the rerun does %j',
    async (keepSteps, ran) => {
      const { service, abandon } = await onCall(await newStore(), SEALED);
      await abandon('key', halfway);
      expect({
        isForgotten: await service.forget('key', { ...RESUME, keepSteps }),
        ran: await rerun(service),
      }).toEqual({ isForgotten: true, ran });
    },
  );

  it('gives one answer and one effect when operators and retries race', async () => {
    const { service, abandon } = await onCall(await newStore());
    const race = async (round) => {
      const key = `key-${round}`;
      await abandon(key);
      let runs = 0;
      const answers = new Set();
      const retry = async (delay) => {
        for (let turn = 0; turn < delay; turn++) await service.ping();
        const options = { process: 'pay', wait: { interval: 5, retries: 12 } };
        answers.add(await service.execute(key, () => `run ${++runs}`, options));
      };
      const operators = [
        () => service.resolve(key, { value: 'resolved' }, PAY).then((did) => ((runs += +did), did)),
        () => service.forget(key, RESUME),
      ];
      const [first, second] = [operators[round % 2], operators[(round >> 1) % 2]];
      await Promise.all([first(), second(), retry(round >> 2), retry(round >> 1)]);
      await retry(0);
      return { effects: runs, answers: answers.size };
    };
    const rounds = await Promise.all(Array.from({ length: 16 }, (_, round) => race(round)));
    expect(rounds).toEqual(Array(16).fill({ effects: 1, answers: 1 }));
  });
});

describe("on a store with none of the optional methods, such as a user's own", () => {
  const plain = () => onCall(tampered(new MemoryStore(), {}));

  it('resolves, forgets an abandoned key, inspects and pings', async () => {
    const { service, abandon } = await plain();
    await Promise.all([abandon('key', halfway), abandon('other')]);
    await service.ping();
    expect({
      found: await service.inspect('other', PAY),
      isResolved: await service.resolve('other', { value: 1 }, PAY),
      isForgotten: await service.forget('key', RESUME),
      ran: await rerun(service),
    }).toEqual({
      found: { state: 'abandoned', steps: [] },
      isResolved: true,
      isForgotten: true,
      ran: ['ship'],
    });
  });

  it('refuses a condition that it cannot check in one step, and removes nothing', async () => {
    const { service } = await plain();
    await rerun(service);
    const error = await failureOf(service.forget('key', { ...PAY, ifState: 'completed' }));
    expect({ message: error.message, found: await service.inspect('key', PAY) }).toMatchObject({
      message: expect.stringContaining('deleteIf()'),
      found: { state: 'completed', steps: { length: 2 } },
    });
  });
});

describe('an operator who has read the key', () => {
  /** Holds the first call of a store method. */
  function pauseAt(store, method) {
    const pause = gate();
    const real = store[method].bind(store);
    let isArmed = true;
    store[method] = async (...args) => {
      if (isArmed) {
        isArmed = false;
        await pause.pass();
      }
      return real(...args);
    };
    return pause;
  }

  it.each([
    ['resolve', (service) => service.resolve('key', { value: 'guess' }, PAY)],
    ['forget', (service) => service.forget('key', { ...PAY, ifState: 'abandoned' })],
  ])('cannot %s it once a retry has taken it over', async (_, act) => {
    const { service, store, abandon } = await onCall();
    await abandon('key', ({ attempt, hang }) => attempt.step('charge', () => 1).then(hang));
    const pause = pauseAt(store, 'claim');
    const acting = act(service);
    await pause.reached;
    const work = gate();
    const retry = service.execute('key', () => work.pass().then(() => 'real'), { process: 'pay' });
    await work.reached;
    pause.open();
    const hasActed = await acting;
    work.open();
    expect({
      hasActed,
      retry: await retry,
      found: await service.inspect('key', PAY),
    }).toMatchObject({
      hasActed: false,
      retry: 'real',
      found: { value: 'real', steps: [{ name: 'charge' }] },
    });
  });

  it('cannot resolve an absent key once a request has claimed it', async () => {
    const { service, store } = await onCall();
    const pause = pauseAt(store, 'complete');
    const resolving = service.resolve('key', { value: 'guess' }, PAY);
    await pause.reached;
    await service.execute('key', () => 'real', PAY);
    pause.open();
    expect({
      isResolved: await resolving,
      retry: await service.execute('key', never, PAY),
    }).toEqual({ isResolved: false, retry: 'real' });
  });

  it('keeps a retry out while the steps are being removed', async () => {
    const { service, store, abandon } = await onCall();
    await abandon('key', halfway);
    const pause = pauseAt(store, 'delete');
    const forgetting = service.forget('key', { ...PAY, ifState: 'abandoned' });
    await pause.reached;
    const during = await codeOf(service.execute('key', never, { ...PAY, onAbandoned: 'retry' }));
    pause.open();
    expect({ during, isForgotten: await forgetting, ran: await rerun(service) }).toEqual({
      during: 'IDEMPOTENCY_KEY_IN_USE',
      isForgotten: true,
      ran: ['charge', 'ship'],
    });
  });

  /** A rerun that has charged, and is held before its end. */
  async function startRerun(service) {
    const end = gate();
    const work = (attempt) => attempt.step('charge', () => 1).then(end.pass);
    service.execute('key', work, PAY).catch(() => undefined);
    await end.reached;
  }
  const RERUNNING = { state: 'running', steps: [{ name: 'charge', state: 'completed' }] };

  it('leaves alone the rerun, and its steps, that followed the forget of another operator', async () => {
    const { service, store } = await onCall();
    await rerun(service);
    const [get, pause] = [store.get.bind(store), gate()];
    jest.spyOn(store, 'get').mockImplementationOnce((key) => get(key).finally(pause.pass));
    const forget = () => service.forget('key', { ...PAY, ifState: 'completed' });
    const slow = forget();
    await pause.reached;
    const quick = await forget();
    await startRerun(service);
    pause.open();
    expect({ quick, slow: await slow, found: await service.inspect('key', PAY) }).toMatchObject({
      quick: true,
      slow: false,
      found: RERUNNING,
    });
  });

  it('leaves the steps to a retry that comes as soon as a running key is gone', async () => {
    const { service, store } = await onCall();
    await startRerun(service);
    const [remove, pause] = [store.deleteIf!.bind(store), gate()];
    store.deleteIf = (...args) => remove(...args).finally(pause.pass);
    const forgetting = service.forget('key', { ...PAY, ifState: 'running' });
    await pause.reached;
    await startRerun(service);
    pause.open();
    expect({
      isForgotten: await forgetting,
      found: await service.inspect('key', PAY),
    }).toMatchObject({
      isForgotten: true,
      found: RERUNNING,
    });
  });
});

it.each([
  ['resolve', 0, (service) => service.resolve('key', { value: 'by hand' }, PAY)],
  ['nothing', 1, async () => true],
])('after %s, an attempt that only hung runs its next step %d times', async (_, runs, act) => {
  const { service } = await onCall();
  const [hang, payout] = [gate(), jest.fn()];
  const work = (attempt) => hang.pass().then(() => attempt.step('payout', payout));
  const hung = service.execute('key', work, { ...PAY, lease: LEASE, maxRunTime: 1 });
  await until('the lapse', async () => (await service.inspect('key', PAY))?.state === 'abandoned');
  const hasActed = await act(service);
  hang.open();
  await hung.catch(() => undefined);
  expect({ hasActed, runs: payout.mock.calls.length }).toEqual({ hasActed: true, runs });
});

it.each(['get', 'renew'] as const)(
  'starts no step after resolve, though its %s fails',
  async (method) => {
    const { service, store } = await onCall();
    const [hang, payout] = [gate(), jest.fn()];
    const work = (attempt) => hang.pass().then(() => attempt.step('payout', payout));
    const hung = failureOf(service.execute('key', work, { ...PAY, lease: LEASE, maxRunTime: 1 }));
    await until(
      'the lapse',
      async () => (await service.inspect('key', PAY))?.state === 'abandoned',
    );
    await service.resolve('key', { value: 'by hand' }, PAY);
    jest.spyOn(store, method).mockImplementationOnce(down);
    hang.open();
    await hung;
    expect(payout).not.toHaveBeenCalled();
  },
);

it('starts no step after resolve in a branch of a handler that has thrown', async () => {
  const { service } = await onCall();
  const payout = jest.fn();
  let kept;
  await failureOf(service.execute('key', (attempt) => ((kept = attempt), down()), PAY));
  await service.resolve('key', { value: 'by hand' }, PAY);
  expect({
    code: await codeOf(kept.step('payout', payout)),
    runs: payout.mock.calls.length,
  }).toEqual({
    code: 'IDEMPOTENCY_KEY_IN_USE',
    runs: 0,
  });
});

describeWith(['postgres'], 'a transactional step', () => {
  it('does not commit if its key was resolved while its process stood still', async () => {
    const pool = poolFor((await startPostgres()).url);
    afterTest(() => pool.end());
    await pool.query('CREATE TABLE ledger (amount int)');
    const store = await migratedStore(pool);
    const transactions = { run: (work) => inTransaction(pool, work) };
    const { service } = await startContext({ module: { store, transactions } });
    const book = async (tx) => {
      await tx.query('INSERT INTO ledger VALUES (1)');
      // What a pause leaves: the lease has lapsed, and none of its timers has fired.
      await pool.query(`UPDATE "${store.info.prefix}" SET lease_end = now() WHERE record IS NULL`);
      await service.resolve('key', { value: 'by hand' }, PAY);
      const clock = jest.spyOn(performance, 'now').mockReturnValue(performance.now() + 60_000);
      afterTest(() => clock.mockRestore());
    };
    const work = (attempt) => attempt.step('book', book, { transactional: true });
    await failureOf(service.execute('key', work, PAY));
    expect({
      rows: (await pool.query('SELECT FROM ledger')).rowCount,
      retry: await service.execute('key', never, PAY),
    }).toEqual({ rows: 0, retry: 'by hand' });
  });
});

it('takes a key that has the shape of a ref, if its scope is given', async () => {
  const { service } = await onCall();
  const key = 'cus_0123456789ab:pay:42';
  await service.resolve(key, { value: 'imported' }, { ...PAY, scope: false });
  expect(await service.execute(key, never, PAY)).toBe('imported');
});

describe('an attempt whose lease has lapsed, where nobody resolves its key', () => {
  const HUNG = { process: 'pay', lease: LEASE, maxRunTime: 1 };
  const lapse = (service) =>
    until('the lapse', async () => (await service.inspect('key', PAY))?.state === 'abandoned');

  it('still gets the value of a step that its heir has finished', async () => {
    const { service } = await onCall();
    const [hang, seen] = [gate(), jest.fn()];
    const ship = (attempt) => attempt.step('ship', () => 'by the heir');
    const stale = failureOf(
      service.execute(
        'key',
        (attempt) =>
          hang
            .pass()
            .then(() => ship(attempt))
            .then(seen),
        HUNG,
      ),
    );
    await lapse(service);
    await service.execute('key', ship, { process: 'pay' });
    hang.open();
    await stale;
    expect(seen.mock.calls).toEqual([['by the heir']]);
  });

  it('does not get its lease back by running a step', async () => {
    const { service } = await onCall();
    const work = async (attempt) => {
      await lapse(service);
      await attempt.step('poll', () => 1);
      return (await service.inspect('key', PAY))?.state;
    };
    expect(await service.execute('key', work, HUNG)).toBe('abandoned');
  });

  it.each([false, true])(
    'runs a step after its own result (renewals fail: %s)',
    async (isFailing) => {
      const store = new MemoryStore();
      const { service } = await onCall(tampered(store, isFailing ? { renew: down } : {}));
      let kept;
      await service.execute('key', (attempt) => void (kept = attempt), { ...HUNG, lease: 20 });
      await sleep(30);
      expect(await kept.step('payout', () => 'ran')).toBe('ran');
    },
  );
});

it('finishes a forget of many steps that the store cut short', async () => {
  const { service, store } = await onCall();
  let runs = 0;
  const work = async (attempt) => {
    for (let step = 0; step < 20; step++) await attempt.step(`s${step}`, () => ++runs);
  };
  await service.execute('key', work, PAY);
  const remove = store.delete.bind(store);
  const flaky = jest.spyOn(store, 'delete');
  flaky.mockImplementation((key) => (key.endsWith(':s18') ? down() : remove(key)));
  await failureOf(service.forget('key', PAY));
  flaky.mockRestore();
  await service.forget('key', PAY);
  await service.execute('key', work, PAY);
  expect(runs).toBe(40);
});

it('refuses to resolve from a script that lacks the encryption keys', async () => {
  const { service: app, store, abandon } = await onCall(new MemoryStore(), SEALED);
  await abandon('key', halfway);
  await failureOf(
    app.execute('freed', (attempt) => attempt.step('charge', () => 1).then(down), PAY),
  );
  const { service } = await startContext({ module: { store } });
  for (const [key, state] of [
    ['key', 'abandoned'],
    ['freed', undefined],
  ]) {
    expect({
      code: await codeOf(service.resolve(key!, { value: 1 }, PAY)),
      state: (await service.inspect(key!, PAY))?.state,
    }).toEqual({ code: 'IDEMPOTENCY_RECORD_UNREADABLE', state });
  }
});

it.each([
  ['resolve', (service, ref) => service.resolve(ref, { value: 1 }), "Add from: 'ref'"],
  ['deriveKey', (service, ref) => service.deriveKey(ref, 'charge', PAY), "Add from: 'ref'"],
  ['forget', (service, ref) => service.forget(ref, RESUME), "Add from: 'ref'"],
  [
    'a mutation',
    (service) => service.resolve('key', { value: 1 }, { from: 'header', field: 'pay' }),
    'under its process',
  ],
])('refuses a lookup for %s that can address no key', async (_, call, message) => {
  const { service, events } = await onCall();
  await service.execute('key', () => 1, PAY);
  expect((await failureOf(call(service, events[0].ref))).message).toContain(message);
});

it('does not forget an abandoned key while one of its steps is still alive', async () => {
  const store = new MemoryStore();
  const renew = (key, claim) => (key.includes(':step:') ? store.renew(key, claim) : down());
  const { service: hung } = await startContext({ module: { store: tampered(store, { renew }) } });
  const { service } = await startContext({ module: { store } });
  const [charge, lapse, end] = [gate(), gate(), gate()];
  const work = (attempt) => {
    attempt.signal.addEventListener('abort', lapse.pass);
    return attempt.step('charge', charge.pass).then(end.pass);
  };
  hung.execute('key', work, { ...PAY, lease: LEASE }).catch(() => undefined);
  await lapse.reached;
  while ((await service.inspect('key', PAY))?.state !== 'abandoned') {
    await new Promise(setImmediate);
  }

  const get = jest.spyOn(store, 'get');
  const forgetting = service.forget('key', RESUME);
  const looks = () => get.mock.calls.filter(([key]) => key.endsWith(':step:charge')).length;
  while (looks() < 3) await new Promise(setImmediate);
  const meanwhile = (await service.inspect('key', PAY))?.state;
  charge.open();
  expect({ meanwhile, isForgotten: await forgetting, ran: await rerun(service) }).toEqual({
    meanwhile: 'abandoned',
    isForgotten: true,
    ran: ['ship'],
  });
});

it('leaves a key abandoned if the store fails in the middle of resolve', async () => {
  const { service, store, abandon } = await onCall();
  await abandon('key', undefined, { ttl: '1h' });
  jest.spyOn(store, 'complete').mockImplementationOnce(down);
  expect({
    code: await codeOf(service.resolve('key', { value: 1 }, PAY)),
    found: await collect(service.list()).then(([{ state, expiresAt }]) => ({
      state,
      hours: Math.round((+expiresAt - Date.now()) / 3_600_000),
    })),
  }).toEqual({ code: 'IDEMPOTENCY_STORE_UNAVAILABLE', found: { state: 'abandoned', hours: 1 } });
});

it('forgets a running key and its steps on request', async () => {
  const { service } = await onCall();
  const work = gate();
  const hung = (attempt) => attempt.step('charge', () => 1).then(work.pass);
  service.execute('key', hung, PAY).catch(() => undefined);
  await work.reached;
  expect({
    isForgotten: await service.forget('key', { ...PAY, ifState: 'running' }),
    ran: await rerun(service),
  }).toEqual({ isForgotten: true, ran: ['charge', 'ship'] });
});

it('still refuses another request for a key that ran with no fingerprint', async () => {
  const { service } = await onCall();
  await service.execute('key', () => 1, PAY);
  expect(await codeOf(service.execute('key', never, ORDER))).toBe('IDEMPOTENCY_KEY_REUSED');
});

describe('ping', () => {
  it.each([
    ['fails', () => tampered(new MemoryStore(), { claim: down })],
    ['hangs', () => tampered(new MemoryStore(), { claim: () => gate().pass().then(down) })],
    ['is full', () => new MemoryStore({ maxBytes: 1 })],
  ])('rejects if the store %s', async (_, newStore) => {
    const { service, events } = await startContext({
      module: { store: newStore(), storeTimeout: 50 },
    });
    expect({
      code: await codeOf(service.ping()),
      events: events.map(({ type, process, ref }) => ({ type, process, ref })),
    }).toEqual({
      code: 'IDEMPOTENCY_STORE_UNAVAILABLE',
      events: [{ type: 'error', process: 'ping', ref: undefined }],
    });
  });

  it('leaves no key behind', async () => {
    const store = new MemoryStore();
    const { app, service } = await startContext({ module: { store } });
    await Promise.all([service.ping(), service.ping()]);
    await app.close();
    expect((await collect(store.list(''))).flat()).toEqual([]);
  });
});

it('touches no store when the module is disabled', async () => {
  const methods = ['claim', 'complete', 'get', 'delete', 'list'];
  const store = tampered(
    new MemoryStore(),
    Object.fromEntries(methods.map((name) => [name, down])),
  );
  const { service } = await startContext({ module: { store, enabled: false } });
  await service.ping();
  expect({
    listed: await collect(service.list()),
    isResolved: await service.resolve('key', { value: 1 }),
    isForgotten: await service.forget('key', RESUME),
  }).toEqual({ listed: [], isResolved: false, isForgotten: false });
});

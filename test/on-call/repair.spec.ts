import { randomBytes } from 'node:crypto';
import { describe, expect, it, jest } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { eachStore } from '../support/stores.js';
import { down, failureOf, gate, tampered } from '../support/tools.js';
import { AT, codeOf, collect, halfway, never, onCall, PAY, rerun, RESUME } from './support.js';

const ORDER = { ...PAY, fingerprint: { amount: 5 } };
const OTHER_ORDER = { ...PAY, fingerprint: { amount: 6 } };
const SEALED = { encryption: { keys: [randomBytes(32)] } };
const daysLeft = async (service) =>
  Math.round(((await service.inspect('key', PAY)).expiresAt - Date.now()) / 86_400_000);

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

it('takes a key that has the shape of a ref, if its scope is given', async () => {
  const { service } = await onCall();
  const key = 'cus_0123456789ab:pay:42';
  await service.resolve(key, { value: 'imported' }, { ...PAY, scope: false });
  expect(await service.execute(key, never, PAY)).toBe('imported');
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

import { describe, expect, it, jest } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { expectRefusal, startContext, startRoute } from '../support/apps.js';
import { down, failureOf, gate, tampered } from '../support/tools.js';
import {
  AT,
  codeOf,
  collect,
  daysLeft,
  fail,
  halfway,
  never,
  onCall,
  ORDER,
  PAY,
  rerun,
  SEALED,
} from './support.js';

const ANN = { tenant: 'shop', scope: 'ann' };
const IF_FAILED = { ...PAY, ifState: 'failed' } as const;
const statesOf = async (listing) =>
  (await collect<{ key; state }>(listing)).map(({ key, state }) => `${key} ${state}`).sort();

describe('list', () => {
  it('gives a key as failed only if it threw after a step had started, and no retry finished it', async () => {
    const { service, abandon } = await onCall();
    await abandon('dead', halfway);
    await failureOf(service.execute('no-step', down, PAY));
    await failureOf(service.execute('step-threw', (attempt) => attempt.step('charge', down), PAY));
    await Promise.all([fail(service, 'threw'), fail(service, 'retried')]);
    await rerun(service, 'retried');
    expect({
      all: await statesOf(service.list()),
      failed: await statesOf(service.list({ state: 'failed' })),
      completed: await statesOf(service.list({ state: 'completed' })),
      ofAnother: await statesOf(service.list({ state: 'failed', process: 'ship' })),
    }).toEqual({
      all: ['dead abandoned', 'retried completed', 'step-threw failed', 'threw failed'],
      failed: ['step-threw failed', 'threw failed'],
      completed: ['retried completed'],
      ofAnother: [],
    });
  });

  // The owner and the process take 38 characters.
  it.each([50, 190, 193, 194, 200])(
    'gives a store key of %i characters once, under every filter',
    async (length) => {
      const { service } = await onCall(new MemoryStore(), SEALED);
      const [failed, done] = ['f', 'd'].map((letter) => letter.repeat(length - 38));
      const steps = (attempt) =>
        Promise.all([...'abcdefghijkl'].map((name) => attempt.step(name, () => name)));
      await service.execute(done, steps, { ...PAY, ...ANN });
      await failureOf(
        service.execute(failed, (attempt) => steps(attempt).then(down), { ...PAY, ...ANN }),
      );
      for (const filter of [{}, ANN, { tenant: 'shop' }, { scope: 'ann' }, { process: 'pay' }]) {
        expect(await statesOf(service.list(filter))).toEqual([
          `${done} completed`,
          `${failed} failed`,
        ]);
      }
      const [{ ref }] = await collect(service.list({ state: 'failed' }));
      expect({
        length: ref.length,
        completed: await statesOf(service.list({ state: 'completed' })),
        steps: (await service.inspect(ref, AT))?.steps.length,
      }).toEqual({ length, completed: [`${done} completed`], steps: 12 });
    },
  );

  it("gives a mutation's key, an event's and a shortened one, each with its expiry", async () => {
    const store = new MemoryStore();
    const { service } = await onCall(store);
    const refs = [':pay:key:field:order', `:pay:key:for:${'c'.repeat(16)}`, `#${'h'.repeat(43)}`];
    const claim = { token: 't', fingerprint: '', lease: 1, ttl: 60_000, mayTakeOver: false };
    for (const ref of refs) await store.complete(`${ref}:slot:0`, claim, Buffer.of(1, 0));
    const listed = await collect(service.list({ state: 'failed' }));
    expect(
      listed.map(({ ref, field, expiresAt }) => [
        ref,
        field,
        Math.round((+expiresAt - Date.now()) / 60_000),
      ]),
    ).toEqual([
      [refs[0], 'order', 1],
      [refs[1], undefined, 1],
      [refs[2].replace('#', '~'), undefined, 1],
    ]);
  });

  it('reads a key only to learn whether it has failed', async () => {
    const store = new MemoryStore();
    async function* list(prefix) {
      for await (const page of store.list(prefix)) for (const each of page) yield [each];
    }
    const get = jest.fn(store.get.bind(store));
    const { service } = await onCall(tampered(store, { list, get }));
    await Promise.all([fail(service), rerun(service, 'done')]);
    get.mockClear();
    for (const state of ['running', 'abandoned', 'completed'] as const) {
      await collect(service.list({ state }));
    }
    const readsForOthers = get.mock.calls.length;
    expect({ readsForOthers, failed: await statesOf(service.list({ state: 'failed' })) }).toEqual({
      readsForOthers: 0,
      failed: ['key failed'],
    });
  });
});

it("inspect gives each finished step's value, and leaves out one that cannot be decoded", async () => {
  const decode = (bytes) => {
    const value = JSON.parse(String(bytes));
    if (value === 'bad') throw new Error('Unknown.');
    return value;
  };
  const { service: app, store } = await onCall();
  const work = async (attempt) => {
    for (const name of ['good', 'bad']) await attempt.step(name, () => name);
    await down();
  };
  await failureOf(app.execute('key', work, PAY));
  const codec = { encode: (value) => Buffer.from(JSON.stringify(value)), decode };
  const { service } = await startContext({ module: { store, codec } });
  expect(await service.inspect('key', PAY)).toStrictEqual({
    state: 'failed',
    expiresAt: expect.any(Date),
    steps: [
      { name: 'good', state: 'completed', value: 'good' },
      { name: 'bad', state: 'completed' },
    ],
  });
});

describe('resolve', () => {
  it('answers only the request that failed, for as long as its steps are kept', async () => {
    const { service } = await onCall(new MemoryStore(), SEALED);
    await fail(service, 'key', { ...ORDER, ttl: '7d' });
    expect({
      isResolved: await service.resolve('key', { value: 'settled' }, PAY),
      retry: await service.execute('key', never, ORDER),
      other: await codeOf(service.execute('key', never, { ...PAY, fingerprint: 6 })),
      days: await daysLeft(service),
    }).toEqual({ isResolved: true, retry: 'settled', other: 'IDEMPOTENCY_KEY_REUSED', days: 7 });
  });

  it("needs no route for a header's key, and keeps its context", async () => {
    const app = await startRoute('Express', ({ attempt }) =>
      attempt.step('charge', () => 1).then(down),
    );
    const from = (tenant) => ({ headers: { 'x-tenant-id': tenant } });
    await app.send(from('a'));
    const [{ ref }] = await collect(app.service.list({ state: 'failed', from: 'header' }));
    await app.service.resolve(ref, { value: 'settled' }, AT);
    expectRefusal(await app.send(from('b')), 422, 'KEY_REUSED');
    expect({ text: (await app.send(from('a'))).text, runs: app.runs }).toEqual({
      text: 'settled',
      runs: 1,
    });
  });
});

describe("forget with ifState: 'failed'", () => {
  it('removes the steps of a failed key, and of no other', async () => {
    const { service } = await onCall();
    await Promise.all([fail(service), rerun(service, 'done')]);
    expect({
      absent: await service.forget('absent', IF_FAILED),
      done: await service.forget('done', IF_FAILED),
      failed: await service.forget('key', IF_FAILED),
      left: await statesOf(service.list()),
      ran: await rerun(service),
    }).toEqual({
      absent: false,
      done: false,
      failed: true,
      left: ['done completed'],
      ran: ['charge', 'ship'],
    });
  });

  it.each([
    ['claim', { isForgotten: false, retry: ['ship'], steps: 2 }],
    ['delete', { isForgotten: true, retry: 'IDEMPOTENCY_KEY_IN_USE', steps: undefined }],
  ] as const)(
    'and a retry that comes just before its %s do not both act',
    async (method, outcome) => {
      const { service, store } = await onCall();
      await fail(service);
      const pause = gate();
      const delayed = (...args) =>
        pause.pass().then(() => (store[method] as (...args) => unknown)(...args));
      const operator = await startContext({
        module: { store: tampered(store, { [method]: delayed }) },
      });
      const forgetting = operator.service.forget('key', IF_FAILED);
      await pause.reached;
      const retry = await rerun(service).catch(({ code }) => code);
      pause.open();
      expect({
        isForgotten: await forgetting,
        retry,
        steps: (await service.inspect('key', PAY))?.steps.length,
      }).toEqual(outcome);
    },
  );

  it('waits for a step that has outlived its handler', async () => {
    const { service, store } = await onCall();
    const slow = gate();
    const work = (attempt) =>
      Promise.all([attempt.step('charge', slow.pass), slow.reached.then(down)]);
    await failureOf(service.execute('key', work, PAY));
    const get = store.get.bind(store);
    let looks = 0;
    jest.spyOn(store, 'get').mockImplementation((key) => {
      if (key.endsWith(':step:charge') && ++looks === 2) slow.open();
      return get(key);
    });
    expect({
      isForgotten: await service.forget('key', IF_FAILED),
      ran: (slow.open(), await rerun(service)),
    }).toEqual({ isForgotten: true, ran: ['charge', 'ship'] });
  });

  it('leaves the key failed if the store cuts it short', async () => {
    const { service, store } = await onCall();
    const work = async (attempt) => {
      for (const name of ['charge', 'ship']) await attempt.step(name, () => 1);
      await down();
    };
    await failureOf(service.execute('key', work, PAY));
    const remove = store.delete.bind(store);
    const flaky = jest.spyOn(store, 'delete');
    flaky.mockImplementation((key) => (key.endsWith(':ship') ? down() : remove(key)));
    await failureOf(service.forget('key', IF_FAILED));
    await new Promise(setImmediate);
    expect(await statesOf(service.list())).toEqual(['key failed']);
  });
});

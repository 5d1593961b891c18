import { describe, expect, it, jest } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { Idempotent, MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { pass, useFakeClock } from '../support/clock.js';
import { instanceOn } from '../support/instances.js';
import { down, failureOf, gate, tampered } from '../support/tools.js';

useFakeClock();

async function hold(module = {}) {
  const context = await startContext({ module });
  const work = gate();
  let signal!: AbortSignal;
  const result = context.service.execute(
    'key',
    (attempt) => ((signal = attempt.signal), work.pass().then(() => 'first')),
    { process: 'default' },
  );
  await work.reached;
  const state = async () => (await context.service.inspect('key'))?.state;
  const finish = () => (work.open(), result);
  return { ...context, signal, state, finish };
}

describe('a lease', () => {
  it('is renewed until maxRunTime, and then lapses and aborts the signal', async () => {
    const { signal, state, events, finish } = await hold({ lease: '30s', maxRunTime: '10m' });
    await pass(10 * 60_000);
    expect({ state: await state(), aborted: signal.aborted }).toEqual({
      state: 'running',
      aborted: false,
    });
    await pass(30_000);
    expect({ state: await state(), reason: signal.reason.code }).toEqual({
      state: 'abandoned',
      reason: 'IDEMPOTENCY_KEY_IN_USE',
    });
    expect(events.map(({ type }) => type)).toEqual(['miss', 'lease-lost']);
    expect({ result: await finish(), state: await state() }).toEqual({
      result: 'first',
      state: 'completed',
    });
  });

  it('outlives a renewal that fails', async () => {
    const store = new MemoryStore();
    let calls = 0;
    const renew = (key, claim) => (calls++ % 2 === 0 ? down() : store.renew(key, claim));
    const { signal, state, finish } = await hold({ store: tampered(store, { renew }) });
    await pass(300_000);
    expect({ state: await state(), aborted: signal.aborted }).toEqual({
      state: 'running',
      aborted: false,
    });
    await finish();
  });

  it('aborts the signal when a renewal finds the key gone', async () => {
    const { service, signal, finish } = await hold();
    await service.forget('key');
    await pass(10_000);
    expect(signal.aborted).toBe(true);
    await finish();
  });

  it('is renewed until the result is stored', async () => {
    const store = new MemoryStore();
    let isDown = true;
    const complete = (key, claim, record) => (isDown ? down() : store.complete(key, claim, record));
    const { state, finish } = await hold({ store: tampered(store, { complete }) });
    expect(await finish()).toBe('first');
    await pass(120_000);
    expect(await state()).toBe('running');
    isDown = false;
    await pass(1000);
    expect(await state()).toBe('completed');
  });

  it('may be longer than a timer can hold', async () => {
    const renew = jest.fn(down);
    const { finish } = await hold({
      store: tampered(new MemoryStore(), { renew }),
      lease: '100 days',
    });
    await pass(60_000);
    expect(renew).not.toHaveBeenCalled();
    await finish();
  });

  it('does not start work on a claim that was taken over before its answer came', async () => {
    const store = new MemoryStore();
    const answer = gate();
    const claim = (key, given) =>
      store.claim(key, given).then((found) => answer.pass().then(() => found));
    const slow = await startContext({
      module: { store: tampered(store, { claim }), lease: '1s', storeTimeout: '1m' },
    });
    const quick = await startContext({ module: { store } });
    const operation = jest.fn(() => 'done');
    const late = slow.service.run('key', operation, { process: 'default' });
    await answer.reached;
    await pass(1000);
    await quick.service.execute('key', operation, { process: 'default' });
    answer.open();
    expect({ late: await late, runs: operation.mock.calls.length }).toEqual({
      late: { value: 'done', replayed: true },
      runs: 1,
    });
  });
});

describe('a claim whose reply was lost', () => {
  it('is released once the store is back, so that it does not look like a death', async () => {
    const store = new MemoryStore();
    let failures = 3;
    const claim = (key, given) => store.claim(key, given).then(down);
    const release = (key, given) => (failures-- > 0 ? down() : store.release(key, given));
    const { service } = await startContext({
      module: { store: tampered(store, { claim, release }) },
    });
    expect((await failureOf(service.execute('key', () => 1, { process: 'default' }))).code).toBe(
      'IDEMPOTENCY_STORE_UNAVAILABLE',
    );
    await pass(1000);
    expect(await service.inspect('key')).toBeUndefined();
  });
});

describe('a waiter', () => {
  it('backs off as configured, and then gives up', async () => {
    const store = new MemoryStore();
    const times: number[] = [];
    const claim = (key, given) => (times.push(Date.now()), store.claim(key, given));
    const { service, finish } = await hold({ store: tampered(store, { claim }) });
    const waiter = failureOf(service.execute('key', () => 'second', { process: 'default' }));
    await pass(3100);
    expect(await waiter).toMatchObject({
      code: 'IDEMPOTENCY_WAIT_EXHAUSTED',
      retryable: true,
      retryAfter: 1000,
    });
    expect(times.slice(1).map((time) => time - times[0])).toEqual([0, 100, 300, 700, 1500, 3100]);
    await finish();
  });

  it('never proceeds unprotected, since it knows that it is a duplicate', async () => {
    const store = new MemoryStore();
    let claims = 0;
    const claim = (key, given) => (++claims > 2 ? down() : store.claim(key, given));
    const { service, finish } = await hold({
      store: tampered(store, { claim }),
      onStoreError: 'proceed',
    });
    const waiter = failureOf(service.execute('key', () => 'second', { process: 'default' }));
    await pass(100);
    expect((await waiter).code).toBe('IDEMPOTENCY_STORE_UNAVAILABLE');
    await finish();
  });

  it("outlasts a dead worker's claim on a decorated consumer, polling at most 2 s apart", async () => {
    @Injectable()
    class Consumer {
      @Idempotent({ key: (id) => id, process: 'default' })
      async consume(_id) {
        return 'second';
      }
    }
    const store = new MemoryStore();
    const times: number[] = [];
    const claim = (key, given) => (times.push(Date.now()), store.claim(key, given));
    const dead = await hold({ store: tampered(store, { renew: down }) });
    const { app } = await startContext({
      module: { store: tampered(store, { claim }) },
      providers: [Consumer],
    });
    const redelivery = app.get(Consumer).consume('key');
    await pass(32_000);
    expect(await redelivery).toBe('second');
    expect(Math.max(...times.slice(1).map((time, index) => time - times[index]))).toBe(2000);
    await failureOf(dead.finish());
  });
});

describe('shutdown', () => {
  it('lets a running attempt store its result, and leaves no timer', async () => {
    const store = new MemoryStore();
    const { app, service, finish } = await hold({ store });
    let isClosed = false;
    const closing = app.close().then(() => (isClosed = true));
    await pass(5000);
    expect(isClosed).toBe(false);
    await Promise.all([finish(), closing]);
    expect({ timers: jest.getTimerCount(), stored: (await service.inspect('key'))?.value }).toEqual(
      { timers: 0, stored: 'first' },
    );
    expect(
      (await failureOf(service.execute('other', () => 1, { process: 'default' }))).retryable,
    ).toBe(true);
  });

  it('gives up on a hung attempt after ten seconds, and sends its waiters away', async () => {
    const { app, service } = await hold();
    const waiter = failureOf(
      service.execute('key', () => 1, { process: 'default', wait: { interval: '1h' } }),
    );
    const closing = app.close();
    await pass(10_050);
    await closing;
    expect({ retryable: (await waiter).retryable, timers: jest.getTimerCount() }).toEqual({
      retryable: true,
      timers: 0,
    });
  });
});

it('gives up resolving an abandoned key whose step keeps its own lease', async () => {
  const store = new MemoryStore();
  const renew = (key, claim) => (key.includes(':step:') ? store.renew(key, claim) : down());
  const [charge, options] = [gate(), { process: 'pay', lease: 1000 }];
  const hung = instanceOn(tampered(store, { renew }));
  void hung.call('key', (attempt) => attempt.step('charge', charge.pass), options);
  await pass(2000);
  const { service } = instanceOn(store);
  const resolving = service.resolve('key', { value: 'guess' }, options);
  await pass(60_000);
  expect({
    isResolved: await resolving,
    found: await service.inspect('key', options),
  }).toMatchObject({
    isResolved: false,
    found: { state: 'abandoned', steps: [{ name: 'charge', state: 'running' }] },
  });
});

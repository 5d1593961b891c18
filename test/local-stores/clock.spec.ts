import { describe, expect, it, jest } from '@jest/globals';
import { keyValueStore, MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { pass, useFakeClock } from '../support/clock.js';
import { down, failureOf, gate, logged, tampered } from '../support/tools.js';

const HOUR = 3_600_000;
const STEPS = [HOUR, 48 * HOUR, -HOUR];
const claim = { token: 't', fingerprint: '', lease: 1000, ttl: 1000, mayTakeOver: true };

/** Sets the wall clock, as NTP or an operator does. No time passes. */
const stepClock = (milliseconds) => jest.setSystemTime(Date.now() + milliseconds);

useFakeClock();

describe.each(STEPS)('when the wall clock steps by %d ms', (step) => {
  it.each([
    ['MemoryStore', () => new MemoryStore()],
    ['keyValueStore', () => keyValueStore(new Map())],
  ])('%s does not let a retry run beside the first attempt', async (_, newStore) => {
    const { service } = await startContext({ module: { store: newStore(), onConflict: 'reject' } });
    const work = gate();
    let runs = 0;
    const pay = () =>
      service.execute('key', () => (++runs === 1 ? work.pass() : undefined), {
        process: 'default',
      });
    const first = pay();
    await work.reached;

    stepClock(step);
    const code = await pay().catch((error) => error.code);
    expect({ code, runs }).toEqual({ code: 'IDEMPOTENCY_KEY_IN_USE', runs: 1 });
    work.open();
    await first;
    await pay();
    expect({ runs }).toEqual({ runs: 1 });
  });

  it('MemoryStore keeps a result for its ttl, through sweeps, and no longer', async () => {
    const { service } = await startContext({ module: { store: new MemoryStore(), ttl: '10m' } });
    let runs = 0;
    const pay = () => service.execute('key', () => ++runs, { process: 'default' });
    await pay();

    stepClock(step);
    await pass(9 * 60_000);
    const within = await pay();
    await pass(60_000);
    expect({ within, after: await pay() }).toEqual({ within: 1, after: 2 });
  });

  it('MemoryStore ends a lease that is not renewed on time', async () => {
    const store = new MemoryStore();
    await store.claim('key', claim);
    stepClock(step);
    await pass(claim.lease);
    expect(await store.get('key')).toMatchObject({ state: 'abandoned' });
  });

  it('the log reports an outage once in each quiet period', async () => {
    const store = tampered(new MemoryStore(), { claim: down });
    const { service } = await startContext({ module: { store } });
    const linesAfterFailure = async () => {
      await failureOf(service.execute('key', () => 1, { process: 'default' }));
      return logged('error').length;
    };
    await linesAfterFailure();

    stepClock(step);
    const within = await linesAfterFailure();
    await pass(10_000);
    expect({ within, after: await linesAfterFailure() }).toEqual({ within: 1, after: 2 });
  });
});

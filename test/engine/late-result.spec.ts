import { describe, expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { pass, useFakeClock } from '../support/clock.js';
import { down, gate, tampered } from '../support/tools.js';

useFakeClock();

/** An attempt whose lease has lapsed. `broken` names the store methods that fail in its app. */
async function lapsedAttempt() {
  const store = new MemoryStore();
  const broken = new Set<string>();
  const flaky = tampered(store, {
    renew: down,
    claim: (key, claim) => (broken.has('claim') ? down() : store.claim(key, claim)),
    complete: (key, claim, record) =>
      broken.has('complete') ? down() : store.complete(key, claim, record),
  });
  const late = await startContext({ module: { store: flaky, lease: '1s', maxRunTime: '1m' } });
  const other = await startContext({ module: { store } });

  const begin = async ({ service }, operation) => {
    const work = gate();
    const outcome = service
      .execute('key', () => work.pass().then(operation), { process: 'default' })
      .catch((error) => error.code ?? 'failed');
    await work.reached;
    return () => (work.open(), outcome);
  };
  const finish = await begin(late, () => 'first');
  await pass(1000);

  return {
    broken,
    finish,
    takeOver: (operation) => begin(other, operation),
    retry: () => other.service.execute('key', () => 'run again', { process: 'default' }),
    late,
  };
}

describe('a result that comes after its lease', () => {
  it('is stored when a claim that held the key for a moment lets go', async () => {
    const { broken, finish, takeOver, retry } = await lapsedAttempt();
    broken.add('complete');
    expect(await finish()).toBe('IDEMPOTENCY_KEY_IN_USE');
    const letGo = await takeOver(down);
    broken.clear();
    await pass(2000);
    await letGo();
    await pass(1000);
    expect(await retry()).toBe('first');
  });

  it('is stored when the attempt that took over fails later', async () => {
    const { finish, takeOver, retry } = await lapsedAttempt();
    const fail = await takeOver(down);
    expect(await finish()).toBe('IDEMPOTENCY_KEY_IN_USE');
    await pass(5000);
    expect(await fail()).toBe('failed');
    await pass(1000);
    expect(await retry()).toBe('first');
  });

  it('is stored although the store failed while the key was won back', async () => {
    const { broken, finish, takeOver, retry } = await lapsedAttempt();
    const fail = await takeOver(down);
    await fail();
    broken.add('claim');
    expect(await finish()).toBe('IDEMPOTENCY_KEY_IN_USE');
    await pass(2000);
    broken.clear();
    await pass(1000);
    expect(await retry()).toBe('first');
  });

  it('is dropped once the attempt that took over succeeds', async () => {
    const { finish, takeOver, retry, late } = await lapsedAttempt();
    const succeed = await takeOver(() => 'second');
    expect(await finish()).toBe('IDEMPOTENCY_KEY_IN_USE');
    expect(await succeed()).toBe('second');
    await pass(1000);
    expect(await retry()).toBe('second');

    await late.service.forget('key');
    await pass(5000);
    expect(await late.service.inspect('key')).toBeUndefined();
  });

  it('is dropped after waiting for maxRunTime', async () => {
    const { finish, takeOver, retry } = await lapsedAttempt();
    const fail = await takeOver(down);
    await finish();
    await pass(62_000);
    await fail();
    await pass(5000);
    expect(await retry()).toBe('run again');
  });
});

// A key can be abandoned while its attempt is still alive.
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, jest } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { until } from '../support/servers/process.js';
import { down, failureOf, gate, tampered } from '../support/tools.js';
import { codeOf, LEASE, onCall, PAY, rerun, RESUME } from './support.js';

it.each([
  ['resolve', 0, (service) => service.resolve('key', { value: 'by hand' }, PAY)],
  ['nothing', 1, async () => true],
])('after %s, an attempt that only hung runs its next step %d times', async (_, runs, act) => {
  const { service } = await onCall();
  const [hang, payout] = [gate(), jest.fn()];
  const work = (attempt) => hang.pass().then(() => attempt.step('payout', payout));
  const hung = service.execute('key', work, {
    ...PAY,
    lease: LEASE,
    maxRunTime: 1,
  });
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

// An operator and a retry, or two operators, with the store held at the moment that matters.
import { describe, expect, it, jest } from '@jest/globals';
import { gate } from '../support/tools.js';
import { codeOf, halfway, never, onCall, PAY, rerun } from './support.js';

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

  it('does not resolve it once another operator has forgotten it', async () => {
    const { service, store, abandon } = await onCall();
    await abandon('key');
    const pause = pauseAt(store, 'claim');
    const resolving = service.resolve('key', { value: 'guess' }, PAY);
    await pause.reached;
    await service.forget('key', PAY);
    pause.open();
    expect({ isResolved: await resolving, found: await service.inspect('key', PAY) }).toEqual({
      isResolved: false,
      found: undefined,
    });
  });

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

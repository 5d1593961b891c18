import { describe, expect, it, jest } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { down, failureOf, gate, tampered } from '../support/tools.js';
import {
  codeOf,
  collect,
  daysLeft,
  ORDER,
  SEALED,
  halfway,
  never,
  onCall,
  PAY,
  rerun,
  RESUME,
} from './support.js';

it("keeps a resolved result for the lookup's ttl, if the key had less left", async () => {
  const { service, abandon } = await onCall();
  await abandon('key', undefined, { ttl: '1m' });
  await service.resolve('key', { value: 1 }, { ...PAY, ttl: '2d' });
  expect(await daysLeft(service)).toBe(2);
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
    ['freed', 'failed'],
  ]) {
    expect({
      code: await codeOf(service.resolve(key, { value: 1 }, PAY)),
      state: (await service.inspect(key, PAY))?.state,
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

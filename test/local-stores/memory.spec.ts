import { afterEach, expect, it, jest } from '@jest/globals';
import { keyValueStore, MemoryStore } from 'nestjs-idempotency';
import { expectRefusal, expectReplay, startContext, startRoute } from '../support/apps.js';
import { failureOf, logged } from '../support/tools.js';

const claim = { token: 't', fingerprint: '', lease: 1000, ttl: 1000, mayTakeOver: true };

afterEach(() => void jest.useRealTimers());

it('refuses new keys with a 503 when it is full, and evicts no record', async () => {
  const app = await startRoute('Express', () => 'x'.repeat(2000), {
    module: { store: new MemoryStore({ maxBytes: 2000 }) },
  });
  const first = await app.send();
  expectRefusal(await app.send({ key: 'other' }), 503, 'STORE_UNAVAILABLE');
  expectReplay(first, await app.send());
  expect(logged('error')).toEqual([expect.stringContaining('maxBytes is 2000')]);
});

it('has room again as soon as keys have expired', async () => {
  jest.useFakeTimers();
  const store = new MemoryStore({ maxBytes: 400, cleanupInterval: '1h' });
  await store.claim('a', claim);
  await failureOf(store.claim('b', claim));
  jest.advanceTimersByTime(2000);
  expect((await store.claim('b', claim)).state).toBe('acquired');
});

it('sweeps expired keys with one timer, which close() stops', async () => {
  jest.useFakeTimers();
  const [store, start] = [new MemoryStore(), performance.now()];
  for (let key = 0; key < 1000; key++) {
    await store.claim(`${key}`, { ...claim, ttl: key === 0 ? 100_000 : 1000 });
  }
  expect(jest.getTimerCount()).toBe(1);
  jest.advanceTimersByTime(60_000);
  // With the clock put back, only what the sweep left is found.
  jest.spyOn(performance, 'now').mockReturnValue(start);
  expect({
    longLived: (await store.get('0'))?.state,
    firstExpired: await store.get('1'),
    lastExpired: await store.get('999'),
  }).toEqual({ longLived: 'running', firstExpired: undefined, lastExpired: undefined });
  store.close();
  expect(jest.getTimerCount()).toBe(0);
});

it('sweeps its way to expired keys behind many live ones when it is full', async () => {
  jest.useFakeTimers();
  const store = new MemoryStore({ maxBytes: 5000 * 304, cleanupInterval: '1h' });
  for (let key = 1000; key < 6000; key++) {
    await store.claim(`${key}`, { ...claim, ttl: key < 5900 ? 100_000 : 1000 });
  }
  jest.advanceTimersByTime(2000);
  await failureOf(store.claim('new', claim));
  jest.advanceTimersByTime(10);
  expect((await store.claim('new', claim)).state).toBe('acquired');
});

it('ends a listing, with every key that it began with, while new keys outpace it', async () => {
  const store = new MemoryStore();
  let count = 0;
  const add = async (prefix) => {
    for (const end = count + 2500; count < end;) {
      await store.claim(prefix + count++, { ...claim, ttl: 60_000 });
    }
  };
  await add('old');
  const listed = new Set<string>();
  for await (const page of store.list('old')) {
    for (const { key } of page) listed.add(key);
    await add('new');
  }
  store.close();
  expect(listed.size).toBe(2500);
});

it('says in the boot log and the snapshot that a cache with no lock is safe in one process only', async () => {
  const { service } = await startContext({ module: { store: keyValueStore(new Map()) } });
  expect(service.config.store).toEqual({ type: 'keyValueStore', shared: true, atomic: false });
  expect(logged('log')).toContainEqual(expect.stringContaining('safe within one process only'));
});

it("takes a cache's foreign value for an error and its failed write for an outage", async () => {
  const cache = new Map([[':default:foreign', 'not ours']]);
  const { service } = await startContext({
    module: {
      store: keyValueStore({
        get: (key) => cache.get(key),
        set: () => false,
        delete: (key) => cache.delete(key),
      }),
    },
  });
  expect((await failureOf(service.execute('foreign', () => 1, { process: 'default' }))).code).toBe(
    'IDEMPOTENCY_RECORD_UNREADABLE',
  );
  expect({ forgotten: await service.forget('foreign'), cacheSize: cache.size }).toEqual({
    forgotten: true,
    cacheSize: 0,
  });
  expect((await failureOf(service.execute('new', () => 1, { process: 'default' }))).code).toBe(
    'IDEMPOTENCY_STORE_UNAVAILABLE',
  );
});

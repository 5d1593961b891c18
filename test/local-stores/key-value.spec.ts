import { describe, expect, it } from '@jest/globals';
import { keyValueStore } from 'nestjs-idempotency';
import { pass, sleep, useFakeClock } from '../support/clock.js';
import { instanceOn } from '../support/instances.js';

useFakeClock();

/** `stall(name)` holds up the next such call. It can then `land`, with an answer or without. */
function cacheWithStalls() {
  const values = new Map<string, string>();
  const stalls = new Map<string, (act, resolve) => void>();
  const stallable =
    (name, method) =>
    (...args) =>
      new Promise((resolve) => {
        const hold = stalls.get(name);
        stalls.delete(name);
        if (hold) hold(() => method(...args), resolve);
        else resolve(method(...args));
      });
  let mutex: Promise<unknown> = Promise.resolve();
  const cache = {
    get: stallable('get', (key) => values.get(key)),
    set: stallable('set', (key, value) => void values.set(key, value)),
    delete: stallable('delete', (key) => values.delete(key)),
    lock: stallable('lock', (_, action) => (mutex = mutex.then(action, action))),
  };
  const stall = (name) => {
    const call = { land: (_options = { answers: true }): void => undefined };
    stalls.set(name, (act, resolve) => {
      call.land = ({ answers } = { answers: true }) => {
        const result = act();
        if (answers) resolve(result);
      };
    });
    return call;
  };
  const instance = () => instanceOn(keyValueStore(cache as never), { onConflict: 'reject' });
  return { values, stall, instance };
}

const fail = () => Promise.reject(new Error('declined'));

describe('a call to the cache that does not end', () => {
  it.each(['get', 'set', 'delete', 'lock'])('frees its key after 5 seconds: %s', async (name) => {
    const { stall, instance } = cacheWithStalls();
    const app = instance();
    stall(name);
    void app.call('key', fail);
    await pass(5000);
    expect(await app.call('key')).toBe('ran');
    expect(await instance().call('key', () => 'again')).toBe('ran');
  });

  it.each(['get', 'lock'])('writes nothing if its %s ends after all', async (name) => {
    const { values, stall, instance } = cacheWithStalls();
    const app = instance();
    const late = stall(name);
    void app.call('key');
    await pass(5000);
    late.land();
    await pass(1000);
    expect({ runs: app.runs, stored: values.size }).toEqual({ runs: 0, stored: 0 });
  });

  it('does not lose the result that it was writing', async () => {
    const { stall, instance } = cacheWithStalls();
    const end = await instance().begin('key', 'paid');
    const late = stall('set');
    void end();
    await pass(10_000);
    expect(await instance().call('key')).toBe('paid');
    late.land();
    await pass(0);
    expect(await instance().call('key')).toBe('paid');
  });
});

it('keeps its lock for a write that lands within 5 seconds, however slow the read before it', async () => {
  const { stall, instance } = cacheWithStalls();
  const [app, peer] = [instance(), instance()];
  const [read, write] = [stall('get'), stall('set')];
  void app.call('key');
  await pass(4500);
  read.land();
  await pass(1000);
  void peer.call('key');
  await pass(1000);
  write.land();
  await pass(60_000);
  await peer.call('key');
  expect({ runs: app.runs + peer.runs }).toEqual({ runs: 1 });
});

it('lets reads of one key run side by side', async () => {
  const values = new Map();
  const get = (key) => sleep(20).then(() => values.get(key));
  const set = (key, value) => values.set(key, value);
  const { service } = instanceOn(keyValueStore({ get, set, delete: (key) => values.delete(key) }));
  const lookups = Promise.all(Array.from({ length: 200 }, () => service.inspect('key')));
  await pass(2000);
  expect(new Set(await lookups)).toEqual(new Set([undefined]));
});

it('does not take a key for missing if a slow read has met a write that was refused', async () => {
  const values = new Map();
  const delays = [0, 0, 100];
  const get = (key) =>
    sleep(delays.shift() ?? 0)
      .then(() => sleep(1))
      .then(() => values.get(key));
  const set = async (key, value) => {
    if (value.length < 1000) return values.set(key, value);
    // As Memcached does with a value that is too large.
    values.delete(key);
    await sleep(200);
    return false;
  };
  const store = keyValueStore({ get, set, delete: (key) => values.delete(key) });
  const claim = { token: 'token', fingerprint: '', lease: 30_000, ttl: 60_000, mayTakeOver: false };
  void store.claim('key', claim);
  await pass(50);
  const renewal = store.renew('key', claim);
  void store.complete('key', claim, Buffer.alloc(2000)).catch(() => undefined);
  await pass(1000);
  expect(await renewal).toBe(true);
});

it('leaves no backlog on a key whose cache answers nothing for a minute', async () => {
  const values = new Map();
  let isSilent = true;
  const get = (key) => (isSilent ? new Promise(() => undefined) : values.get(key));
  let writes = 0;
  const set = (key, value) => (writes++, values.set(key, value));
  const app = instanceOn(keyValueStore({ get, set, delete: (key) => values.delete(key) }));
  for (let tick = 0; tick < 600; tick++) {
    void app.call('key');
    await pass(100);
  }
  await pass(15_000);
  isSilent = false;
  await pass(10_000);
  expect(await app.call('key')).toBe('ran');
  expect(writes).toBe(2);
});

it('does not bring back what another process has forgotten, after a delete that never answered', async () => {
  const { stall, instance } = cacheWithStalls();
  const [app, peer] = [instance(), instance()];
  const late = stall('delete');
  void app.call('key', fail);
  await pass(0);
  late.land({ answers: false });
  await pass(5000);
  await app.call('key', () => 'old');
  await peer.service.forget('key');
  expect(await app.call('key', () => 'new')).toBe('new');
});

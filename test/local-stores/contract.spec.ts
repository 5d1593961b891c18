import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it } from '@jest/globals';
import { keyValueStore, MemoryStore } from 'nestjs-idempotency';
import { contractFailures, keepsTheContract } from '../support/store-contract.js';
import { tampered } from '../support/tools.js';

const memory = new MemoryStore();
keepsTheContract('MemoryStore', () => memory);

describe('the contract catches', () => {
  const failing = async (connect) =>
    (await contractFailures(connect, 300)).map((text) => text.split(': ')[0]);

  it('a claim or a completion that reads and then writes', async () => {
    const cache = new Map();
    const get = (key) => sleep(1, cache.get(key));
    const unlocked = () =>
      keyValueStore({
        get,
        set: (key, value) => cache.set(key, value),
        delete: (key) => cache.delete(key),
      });
    expect(await failing(unlocked)).toEqual(
      expect.arrayContaining([
        'one of many racing claims acquires an absent key',
        'one of many racing completions writes an absent key, and its record is kept',
      ]),
    );
  });

  it.each(['renew', 'complete', 'release'])('a %s with no token check', async (method) => {
    const store = new MemoryStore();
    const holders = new Map();
    const claim = (key, given) =>
      store
        .claim(key, given)
        .then((found) => (found.state === 'acquired' && holders.set(key, given), found));
    const broken = tampered(store, {
      claim,
      [method]: (key, given, record) => store[method](key, holders.get(key) ?? given, record),
    });
    expect(await failing(() => broken)).toContain('an attempt that was taken over has no say');
  });

  it('a timer that overflows at 30 days', async () => {
    const cache = new Map();
    const set = (key, value, ttl) => {
      cache.set(key, value);
      setTimeout(() => cache.get(key) === value && cache.delete(key), ttl | 0).unref();
    };
    const store = keyValueStore({
      get: (key) => cache.get(key),
      set,
      delete: (key) => cache.delete(key),
    });
    expect(await failing(() => store)).toEqual([
      'a lease or a TTL of over 30 days does not overflow',
    ]);
  });
});

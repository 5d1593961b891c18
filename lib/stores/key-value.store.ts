import { types } from 'node:util';
import { Mutex } from 'async-mutex';
import { IdempotencyConfigError } from '../options/config.error.js';
import type { IdempotencyStore, StoreWarning } from '../engine/store.js';
import { settlesWithin, withTimeout } from '../time.js';
import type { CompareAndSetBackend, VersionedValue } from './compare-and-set.backend.js';
import { bindMethods, CompareAndSetStore } from './compare-and-set.store.js';
import { slotFromText } from './slot.js';

/**
 * A plain cache. If it breaks one of these rules, work can run twice:
 * - A failed call rejects, and does not look like a miss.
 * - A write lands within 5 seconds, or never. The store waits that long for each call.
 * - It neither evicts nor loses values. Start Memcached with `-M`, and turn off its client's retries and
 *   failover.
 *
 * It must take values of 4/3 of `maxResponseSize` plus headers, which is 1.4 MB by default. If it refuses
 * one, retries get a 410.
 */
export interface KeyValueCache {
  /** The text that was set, or its bytes. Null or undefined if there is none. */
  get(key: string): unknown;
  /** `ttl` is in milliseconds. A result of `false` counts as a failure. */
  set(key: string, value: string, ttl: number): unknown;
  delete(key: string): unknown;
  /**
   * Runs `action` while no other process runs one for this key. A lock that expires must last 20 seconds or
   * more, so that it outlasts the four calls that `action` may make.
   */
  lock?<T>(key: string, action: () => Promise<T>): Promise<T>;
}

/** What Keyv has beyond a plain cache. Its `store` is a Map, or an adapter for a server. */
interface KeyvFields {
  throwOnErrors?: unknown;
  store?: { on?(event: 'error', listener: (error: unknown) => void): unknown };
}

/**
 * For each call to the cache, so that one which hangs does not block its key. `KeyValueCache` requires a
 * write to land within this time or never, so no write can land after its lock has been given up.
 */
const CALL_TIMEOUT = 5000;
/** Nobody waits for such a call any more, and sending it would hold up those behind it. */
const QUEUE_TIMEOUT = 2 * CALL_TIMEOUT;

/**
 * Turns a plain cache into a store. With `lock` it is safe across processes, and without it within one. It
 * cannot list keys or join a transaction, and your instances' clocks must agree.
 *
 * Keyv has no lock. Set `throwOnErrors: true` on both Keyv and its adapter, or a failed read can look like a
 * miss. Pass Keyv itself, not a wrapper, so that the store can check that option and hear the adapter's
 * errors.
 *
 * @example
 * IdempotencyModule.forRoot({ store: keyValueStore({ get, set, delete: remove, lock }) });
 */
export function keyValueStore(cache: KeyValueCache): IdempotencyStore {
  checkCache(cache);
  return {
    info: { type: 'keyValueStore', shared: true, atomic: cache.lock !== undefined },
    ...bindMethods(new CompareAndSetStore(new CacheBackend(cache))),
    check: () => Promise.resolve(keyvWarnings(cache)),
  };
}

/** Makes a cache's writes conditional: it locks the key, and compares the value with the one that was read. */
class CacheBackend implements CompareAndSetBackend<string> {
  /** For each key that this process is using. */
  private readonly mutexes = new Map<string, Mutex>();
  private restores = 0;
  private lastErrorEvent?: { cause: unknown };

  constructor(private readonly cache: KeyValueCache) {
    (cache as KeyvFields).store?.on?.('error', (cause) => (this.lastErrorEvent = { cause }));
  }

  async read(key: string): Promise<VersionedValue<string> | undefined> {
    const { restores } = this;
    await this.mutexes.get(key)?.waitForUnlock();
    let value = await this.get(key);
    // A write that was refused meanwhile may have dropped the value, until `restore` puts it back.
    const mayBeDropped = this.mutexes.has(key) || this.restores !== restores;
    if (value === undefined && mayBeDropped) value = await this.enqueue(key, () => this.get(key));
    return value === undefined ? undefined : { value, version: value };
  }

  write(key: string, value: string, old: string | undefined, ttl: number): Promise<boolean> {
    return this.ifUnchanged(key, old, async () => {
      try {
        await this.set(key, value, ttl);
      } catch (error) {
        if (old !== undefined) await this.restore(key, old).catch(() => undefined);
        throw error;
      }
    });
  }

  remove(key: string, old: string): Promise<boolean> {
    return this.ifUnchanged(key, old, () => this.ask(() => this.cache.delete(key)));
  }

  private ifUnchanged(
    key: string,
    old: string | undefined,
    change: () => Promise<unknown>,
  ): Promise<boolean> {
    const compareAndChange = async (): Promise<boolean> => {
      if ((await this.get(key)) !== old) return false;
      await change();
      return true;
    };
    return this.enqueue(key, () => this.withLock(key, compareAndChange));
  }

  /** Memcached drops the old value when it refuses a new one, and a retry would find the key free. */
  private async restore(key: string, old: string): Promise<void> {
    this.restores++;
    if ((await this.get(key)) !== undefined) return;
    await this.set(key, old, Math.max(1, slotFromText(old).expiresAt - Date.now()));
  }

  /** Runs this process's actions on a key one at a time, whether or not the cache has a lock. */
  private async enqueue<T>(key: string, action: () => Promise<T>): Promise<T> {
    const mutex = this.mutexes.get(key) ?? new Mutex();
    this.mutexes.set(key, mutex);
    const queuedAt = performance.now();
    const release = await mutex.acquire();
    try {
      if (performance.now() - queuedAt < QUEUE_TIMEOUT) return await action();
      throw new Error(
        `The call waited ${QUEUE_TIMEOUT} ms behind other calls for its key, and was not sent. ` +
          'Check whether the cache or its lock is slow.',
      );
    } finally {
      release();
      if (!mutex.isLocked()) this.mutexes.delete(key);
    }
  }

  /** Gives up on a lock that does not come in time. An action that has started runs to its end. */
  private async withLock<T>(key: string, action: () => Promise<T>): Promise<T> {
    if (!this.cache.lock) return action();
    let outcome: Promise<T> | undefined;
    const locked = Promise.resolve(this.cache.lock(key, () => (outcome ??= action())));
    if (await settlesWithin(locked, CALL_TIMEOUT)) return locked;
    // If the lock comes after all, it finds this outcome, and the action never starts.
    return (outcome ??= Promise.reject(timedOut()));
  }

  private async get(key: string): Promise<string | undefined> {
    const stored = await this.ask(() => this.cache.get(key));
    return (stored as string | Buffer | null | undefined)?.toString();
  }

  private async set(key: string, value: string, ttl: number): Promise<void> {
    const isSet = await this.ask(() => this.cache.set(key, value, ttl));
    if (isSet === false) {
      throw new Error(
        'The cache did not store the value. Check whether it is down or full, or the value is over its size limit.',
      );
    }
  }

  /**
   * A Keyv adapter may report a failed call only by an `error` event, and resolve as for a miss.
   * The event names no call, so every call that was under way fails.
   */
  private async ask(call: () => unknown): Promise<unknown> {
    const before = this.lastErrorEvent;
    const result = await withTimeout(Promise.resolve(call()), CALL_TIMEOUT, timedOut);
    const event = this.lastErrorEvent;
    if (event === before) return result;
    throw new Error(`The cache reported an error: ${String(event?.cause)}`, event);
  }
}

function timedOut(): Error {
  return new Error(
    `The cache did not answer within ${CALL_TIMEOUT} ms. Check the cache and its lock, and give its client a timeout.`,
  );
}

function keyvWarnings(cache: KeyValueCache): StoreWarning[] {
  const { throwOnErrors, store } = cache as KeyvFields;
  if (throwOnErrors !== false || types.isMap(store)) return [];
  const message =
    'The Keyv given to keyValueStore() can report a failed read as a miss, and finished work ' +
    'would then run again. Create it with throwOnErrors: true.';
  return [{ message, mayRunTwice: true }];
}

function checkCache(cache: unknown): void {
  const { get, set, delete: remove, lock = get } = Object(cache) as Record<string, unknown>;
  if ([get, set, remove, lock].every((method) => typeof method === 'function')) return;
  const fix = 'Write an object with the functions get, set and delete, and optionally lock.';
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'keyValueStore',
    value: cache,
    fix,
  });
}

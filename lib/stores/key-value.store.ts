import { types } from 'node:util';
import { IdempotencyConfigError } from '../core/options/config.error.js';
import { isRefusal, refuse } from '../core/errors.js';
import type { IdempotencyStore } from '../core/engine/store.js';
import { after } from '../core/engine/timers.js';
import {
  claimSlot,
  completeSlot,
  entryOf,
  releaseSlot,
  renewSlot,
  type Change,
  type Slot,
} from './slot.js';

/** A plain cache. A failure must reject: one that looks like a miss would run the work again. */
export interface KeyValueCache {
  /** The text that was set, or its bytes. Null or undefined if there is none. */
  get(key: string): unknown;
  /** `ttl` is in milliseconds. A result of `false` counts as a failure. */
  set(key: string, value: string, ttl: number): unknown;
  delete(key: string): unknown;
  /** Runs `action` while no other process runs one for this key. */
  lock?<T>(key: string, action: () => Promise<T>): Promise<T>;
}

/** What Keyv has beyond a plain cache. Its `store` is a Map, or an adapter for a server. */
interface KeyvFields {
  throwOnErrors?: unknown;
  store?: { on?(event: 'error', listener: (error: unknown) => void): unknown };
}

const VERSION = 1;
const ENCODING = 'base64';

/** Turns a plain cache into a store. With `lock` it is safe across processes, and without it within one. */
export function keyValueStore(cache: KeyValueCache): IdempotencyStore {
  checkCache(cache);
  const queues = new Map<string, Promise<unknown>>();
  const ownLeases = new OwnLeases();
  const ask = rejectingHiddenFailures(cache);

  async function read(key: string): Promise<Slot | undefined> {
    const slot = parse(await ask(() => cache.get(key)));
    return slot && (slot.expiresAt > Date.now() || ownLeases.isLive(key, slot)) ? slot : undefined;
  }

  async function write(key: string, slot: Slot): Promise<void> {
    const ttl = Math.max(1, slot.expiresAt - Date.now());
    const text = JSON.stringify({ version: VERSION, ...slot });
    const isSet = await ask(() => cache.set(key, text, ttl));
    if (isSet === false) throw new Error('The cache did not store the value.');
  }

  /** Memcached drops the old value when it refuses a new one, and a retry would find the key free. */
  async function restore(key: string, slot: Slot | undefined): Promise<void> {
    if (slot && !(await read(key))) await write(key, slot);
  }

  const remove = (key: string): Promise<unknown> => ask(() => cache.delete(key));

  function change<T>(
    key: string,
    decide: (slot: Slot | undefined, now: number) => Change<T>,
  ): Promise<T> {
    const apply = async (): Promise<T> => {
      const slot = await read(key);
      const now = Date.now();
      const { answer, next } = decide(ownLeases.correct(key, slot), now);
      if (next === undefined) return answer;
      try {
        await (next ? write(key, next) : remove(key));
      } catch (error) {
        if (next) await restore(key, slot).catch(() => undefined);
        throw error;
      }
      ownLeases.note(key, next, now);
      return answer;
    };
    const applyLocked = (): Promise<T> => (cache.lock ? cache.lock(key, apply) : apply());

    // This process's own calls take turns, lock or no lock.
    const turn = (queues.get(key) ?? Promise.resolve()).then(applyLocked, applyLocked);
    queues.set(key, turn);
    return turn.finally(() => {
      if (queues.get(key) === turn) queues.delete(key);
    });
  }

  return {
    info: { type: 'keyValueStore', shared: true, atomic: cache.lock !== undefined },
    claim: (key, claim) => change(key, (slot, now) => claimSlot(slot, claim, now, ENCODING)),
    renew: (key, claim) => change(key, (slot, now) => renewSlot(slot, claim, now)),
    complete: (key, claim, record) =>
      change(key, (slot, now) => completeSlot(slot, claim, record.toString(ENCODING), now)),
    release: (key, claim) => change(key, (slot) => releaseSlot(slot, claim)),
    get: async (key) => {
      const slot = ownLeases.correct(key, await read(key));
      return slot && entryOf(slot, Date.now(), ENCODING);
    },
    // It must also remove what cannot be read.
    delete: (key) =>
      change(key, (slot) => ({ answer: slot !== undefined, next: null })).catch(
        async (error: unknown) => {
          if (!isRefusal(error)) throw error;
          await remove(key);
          return true;
        },
      ),
    check: () => Promise.resolve(warningsOf(cache)),
  };
}

/**
 * Stored times are wall-clock times, because other processes read them. This process also times
 * the leases that it wrote, so that a step of its clock does not make it take over its own work.
 */
class OwnLeases {
  private readonly live = new Map<string, { token: string; timer: NodeJS.Timeout }>();

  note(key: string, slot: Slot | null, now: number): void {
    clearTimeout(this.live.get(key)?.timer);
    this.live.delete(key);
    if (!slot || slot.leaseEnd <= now) return;
    const timer = after(slot.leaseEnd - now, () => this.live.delete(key)).unref();
    this.live.set(key, { token: slot.token, timer });
  }

  isLive(key: string, slot: Slot): boolean {
    return this.live.get(key)?.token === slot.token;
  }

  /** The slot to decide by. It is never written. */
  correct(key: string, slot: Slot | undefined): Slot | undefined {
    return slot && this.isLive(key, slot) ? { ...slot, leaseEnd: Infinity } : slot;
  }
}

/**
 * A Keyv adapter may report a failed call only by an `error` event, and resolve as for a miss.
 * The event names no call, so every call that was under way fails.
 */
function rejectingHiddenFailures(cache: KeyValueCache): (call: () => unknown) => Promise<unknown> {
  let latest: { cause: unknown } | undefined;
  (cache as KeyvFields).store?.on?.('error', (cause) => (latest = { cause }));
  return async (call) => {
    const before = latest;
    const result = await call();
    if (latest === before) return result;
    throw new Error(`The cache reported an error: ${String(latest?.cause)}`, latest);
  };
}

function warningsOf(cache: KeyValueCache): string[] {
  const { throwOnErrors, store } = cache as KeyvFields;
  if (throwOnErrors !== false || types.isMap(store)) return [];
  return [
    'The Keyv given to keyValueStore() can report a failed read as a miss, and finished work ' +
      'would then run again. Create it with throwOnErrors: true.',
  ];
}

function parse(stored: unknown): Slot | undefined {
  if (stored === undefined || stored === null) return undefined;
  let slot: (Slot & { version: unknown }) | undefined;
  try {
    slot = JSON.parse((stored as string | Buffer).toString()) as typeof slot;
  } catch {
    // Refused below.
  }
  if (slot?.version !== VERSION) throw refuse.unreadable('the cache holds something else under it');
  return slot;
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

import { IdempotencyConfigError } from '../config/config.error.js';
import { isRefusal, refuse } from '../engine/errors.js';
import type { IdempotencyStore } from '../engine/store.js';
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

const VERSION = 1;
const ENCODING = 'base64';

/** Turns a plain cache into a store. With `lock` it is safe across processes, and without it within one. */
export function keyValueStore(cache: KeyValueCache): IdempotencyStore {
  checkCache(cache);
  const queues = new Map<string, Promise<unknown>>();

  async function read(key: string): Promise<Slot | undefined> {
    const slot = parse(await cache.get(key));
    return slot && slot.expiresAt > Date.now() ? slot : undefined;
  }

  function change<T>(
    key: string,
    decide: (slot: Slot | undefined, now: number) => Change<T>,
  ): Promise<T> {
    const apply = async (): Promise<T> => {
      const { answer, next } = decide(await read(key), Date.now());
      if (next === null) await cache.delete(key);
      if (next) {
        const ttl = Math.max(1, next.expiresAt - Date.now());
        const isSet = await cache.set(key, JSON.stringify({ version: VERSION, ...next }), ttl);
        if (isSet === false) throw new Error('The cache did not store the value.');
      }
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
    get: (key) => read(key).then((slot) => slot && entryOf(slot, Date.now(), ENCODING)),
    // It must also remove what cannot be read.
    delete: (key) =>
      change(key, (slot) => ({ answer: slot !== undefined, next: null })).catch(
        async (error: unknown) => {
          if (!isRefusal(error)) throw error;
          await cache.delete(key);
          return true;
        },
      ),
  };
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

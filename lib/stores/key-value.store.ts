import { types } from 'node:util';
import { IdempotencyConfigError } from '../options/config.error.js';
import { isRefusal } from '../errors.js';
import type { IdempotencyStore, StoreWarning } from '../engine/store.js';
import { KeyTurns, type InTurn } from './key-turns.js';
import { LateWrites } from './late-writes.js';
import { OwnLeases } from './own-leases.js';
import { deleteSlotIf, entryOf, timeLeftOf, type Slot } from './slot.js';
import { changesThrough, ENCODING, slotFromText, slotToText, type Decide } from './slot-text.js';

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

/**
 * Turns a plain cache into a store. With `lock` it is safe across processes, and without it within one.
 * It cannot list keys.
 *
 * @example
 * IdempotencyModule.forRoot({ store: keyValueStore({ get, set, delete: remove, lock }) });
 */
export function keyValueStore(cache: KeyValueCache): IdempotencyStore {
  checkCache(cache);
  const turns = new KeyTurns();
  const lateWrites = new LateWrites();
  const ownLeases = new OwnLeases();
  const ask = rejectingHiddenFailures(cache);

  async function read(key: string): Promise<Slot | undefined> {
    const stored = await ask(() => cache.get(key));
    const slot = stored === undefined || stored === null ? undefined : slotFromText(stored);
    return ownLeases.current(key, slot, Date.now()) && slot;
  }

  /** Without a slot, it removes the key. */
  async function write(key: string, slot: Slot | undefined): Promise<void> {
    if (!slot) return void (await ask(() => cache.delete(key)));
    const ttl = Math.max(1, slot.expiresAt - Date.now());
    const isSet = await ask(() => cache.set(key, slotToText(slot), ttl));
    if (isSet === false) throw new Error('The cache did not store the value.');
  }

  function writeInTurn(key: string, slot: Slot | undefined, inTurn: InTurn): Promise<void> {
    const undoOnceLanded = (answer: Promise<void>): void => {
      const stopWatching = lateWrites.watch(key, slot);
      const repair = (): Promise<void> => change(key, () => ({ answer: undefined }));
      answer.then(repair).then(stopWatching, () => undefined);
    };
    return inTurn(() => write(key, slot), undoOnceLanded);
  }

  /** Memcached drops the old value when it refuses a new one, and a retry would find the key free. */
  async function restore(key: string, slot: Slot | undefined, inTurn: InTurn): Promise<void> {
    if (slot && !(await inTurn(() => read(key)))) await writeInTurn(key, slot, inTurn);
  }

  async function apply<T>(key: string, decide: Decide<T>, inTurn: InTurn): Promise<T> {
    const stored = await inTurn(() => read(key));
    const slot = lateWrites.undo(key, stored);
    const now = Date.now();
    const { answer, next } = decide(ownLeases.current(key, slot, now), now);
    const left = next === undefined ? slot : (next ?? undefined);
    try {
      if (next === null || left !== stored) await writeInTurn(key, left, inTurn);
    } catch (error) {
      if (left) await restore(key, slot, inTurn).catch(() => undefined);
      throw error;
    }
    lateWrites.note(key, stored, left);
    if (next !== undefined) ownLeases.note(key, next, now);
    return answer;
  }

  /** This process's own calls take turns, lock or no lock. */
  function change<T>(key: string, decide: Decide<T>): Promise<T> {
    return turns.take(key, (inTurn) => {
      const action = (): Promise<T> => apply(key, decide, inTurn);
      return cache.lock ? cache.lock(key, action) : action();
    });
  }

  async function look<T>(key: string, see: (slot: Slot, now: number) => T): Promise<T | undefined> {
    const slot = ownLeases.current(key, lateWrites.undo(key, await read(key)), Date.now());
    return slot && see(slot, Date.now());
  }

  return {
    info: { type: 'keyValueStore', shared: true, atomic: cache.lock !== undefined },
    ...changesThrough(change),
    get: (key) => look(key, (slot, now) => entryOf(slot, now, ENCODING)),
    // It must also remove what cannot be read.
    delete: (key) =>
      change(key, (slot) => ({ answer: slot !== undefined, next: null })).catch(
        async (error: unknown) => {
          if (!isRefusal(error)) throw error;
          await write(key, undefined);
          return true;
        },
      ),
    deleteIf: (key, state, token) =>
      change(key, (slot, now) => deleteSlotIf(slot, state, token, now)),
    timeLeft: (key) => look(key, timeLeftOf),
    check: () => Promise.resolve(warningsOf(cache)),
  };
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

function warningsOf(cache: KeyValueCache): StoreWarning[] {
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

import { refuse } from '../errors.js';
import type { IdempotencyStore, KeyState, StoredKey } from '../engine/store.js';
import {
  strictBackend,
  type CompareAndSetBackend,
  type ListedValue,
  type VersionedValue,
} from './compare-and-set.backend.js';
import { warningsOf } from './compare-and-set.check.js';
import { OwnLeases } from './own-leases.js';
import { deleteSlotIf, entryOf, storedKeyOf, timeLeftOf, type Change, type Slot } from './slot.js';
import { changesThrough, ENCODING, slotFromText, slotToText } from './slot-text.js';

const MAX_TRIES = 9;
const RETRY_AFTER = 1000;

/**
 * Turns a database with conditional writes into a store that is safe across processes.
 *
 * @example
 * IdempotencyModule.forRoot({ store: compareAndSetStore({ read, write, remove }) });
 */
export function compareAndSetStore<Version>(
  backend: CompareAndSetBackend<Version>,
): IdempotencyStore {
  const strict = strictBackend(backend);
  const { list, ...methods } = storeOver(strict, () => Date.now());
  return {
    info: { type: 'compareAndSetStore', shared: true, atomic: true },
    ...methods,
    ...(strict.list && { list }),
    check: () => warningsOf(strict),
  };
}

type OnCall = 'deleteIf' | 'timeLeft' | 'list';

export type FullStore = Omit<IdempotencyStore, OnCall> & {
  readonly [Name in OnCall]: NonNullable<IdempotencyStore[Name]>;
};

/** The store's methods. `clock` is asked after each read, so a backend may set it by that reply. */
export function storeOver<Version>(
  backend: CompareAndSetBackend<Version>,
  clock: () => number,
): FullStore {
  type Found = VersionedValue<Version> | undefined | null;
  const ownLeases = new OwnLeases();

  const slotIn = (key: string, found: Found, now: number): Slot | undefined =>
    found ? ownLeases.current(key, slotFromText(found.value), now) : undefined;

  /** Reads, decides, and writes unless the key has changed meanwhile. If it has, decides again. */
  async function change<T>(
    key: string,
    decide: (found: Found, now: number) => Change<T>,
  ): Promise<T> {
    const first = await backend.read(key);
    for (let found = first, tries = 1; ; tries++) {
      const now = clock();
      const { answer, next } = decide(found, now);
      if (next === undefined) return answer;

      const text = next && slotToText(next);
      const hasActed = text
        ? await backend.write(
            key,
            text,
            found?.version,
            Math.max(1, Math.ceil(next.expiresAt - now)),
          )
        : !found || (await backend.remove(key, found.version));
      if (!hasActed) {
        if (tries === MAX_TRIES) throw gaveUp(textIn(found) !== textIn(first));
        found = await backend.read(key);
        // A driver that lost the reply repeats the call, and is then refused by its own success.
        if (textIn(found) !== text) continue;
      }
      ownLeases.note(key, next, now);
      return answer;
    }
  }

  function remove(key: string): Promise<boolean> {
    let target: Slot | undefined;
    return change(key, (found, now) => {
      let slot: Slot | undefined;
      try {
        slot = slotIn(key, found, now);
      } catch {
        // It must also remove what cannot be read.
        return { answer: true, next: null };
      }
      // A new attempt has found the key free, so the removal did act. That attempt must keep its claim.
      if (target && slot?.token !== target.token && !slot?.takeover) return { answer: true };
      target = slot;
      return { answer: slot !== undefined, next: null };
    });
  }

  function deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    let target: Slot | undefined;
    return change(key, (found, now) => {
      const slot = slotIn(key, found, now);
      // A new attempt keeps its key. Unless that may be a takeover which has since completed, it
      // found the key free, so the removal did act.
      if (target && slot && slot.token !== target.token && !slot.takeover) {
        return { answer: slot.record === undefined || state === 'completed' };
      }
      target = slot;
      return deleteSlotIf(slot, state, token, now);
    });
  }

  async function look<T>(key: string, see: (slot: Slot, now: number) => T): Promise<T | undefined> {
    const found = await backend.read(key);
    const now = clock();
    const slot = slotIn(key, found, now);
    return slot && see(slot, now);
  }

  function listed({ key, value }: ListedValue, now: number): StoredKey[] {
    try {
      const slot = ownLeases.current(key, slotFromText(value), now);
      return slot ? [storedKeyOf(key, slot, now)] : [];
    } catch {
      // A foreign value is not one of the store's keys.
      return [];
    }
  }

  return {
    ...changesThrough((key, decide) =>
      change(key, (found, now) => decide(slotIn(key, found, now), now)),
    ),
    get: (key) => look(key, (slot, now) => entryOf(slot, now, ENCODING)),
    delete: remove,
    deleteIf,
    timeLeft: (key) => look(key, timeLeftOf),
    async *list(prefix) {
      for await (const rows of backend.list?.(prefix) ?? []) {
        const now = clock();
        yield rows.filter(({ key }) => key.startsWith(prefix)).flatMap((row) => listed(row, now));
      }
    },
  };
}

function textIn(found: VersionedValue | undefined | null): string | null {
  return found ? String(found.value) : null;
}

/** Contention is not an outage: under `onStoreError: 'proceed'` an outage would run the duplicate. */
function gaveUp(hasChanged: boolean): Error {
  if (hasChanged) return refuse.inUse(RETRY_AFTER);
  return new Error(
    'The store keeps refusing a write to a key that does not change. Either its reads are stale, ' +
      'or its writes do not accept the version that was read.',
  );
}

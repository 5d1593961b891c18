import { refuse } from '../errors.js';
import type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  KeyState,
  RecordChange,
  StoredKey,
  StoreEntry,
} from '../engine/store.js';
import {
  checkConditions,
  strictBackend,
  type CompareAndSetBackend,
  type ListedValue,
} from './compare-and-set.backend.js';
import { startTimer } from '../time.js';
import {
  claimSlot,
  completeSlot,
  deleteSlotIf,
  entryOf,
  releaseSlot,
  renewSlot,
  replaceSlotRecord,
  slotFromText,
  slotToText,
  storedKeyOf,
  timeLeftOf,
  type Change,
  type Slot,
} from './slot.js';

/** Of a slot's `record`. */
const ENCODING = 'base64';
/** There is no pause between them: a write is refused because another has succeeded. */
const MAX_TRIES = 9;
const RETRY_AFTER = 1000;

/**
 * Turns a database with conditional writes into a store that is safe across processes. It cannot join a
 * transaction.
 *
 * - The database must neither evict nor lose values. The store ignores expired ones but does not delete them.
 * - A value can be 4/3 of `maxResponseSize` plus headers, which is 1.4 MB by default. If your database takes
 *   less, use `{ ...compareAndSetStore(backend), maxRecordSize }`. For a larger result, a retry gets a 410.
 * - Your instances' clocks must agree. One that is ahead sees TTLs and other instances' leases end early.
 * - At start-up it tests the backend on a key that starts with `check:`. If a condition is ignored, the boot
 *   stops.
 *
 * @example
 * IdempotencyModule.forRoot({ store: compareAndSetStore({ read, write, remove }) });
 */
export function compareAndSetStore<Version>(
  backend: CompareAndSetBackend<Version>,
): IdempotencyStore {
  const strict = strictBackend(backend);
  const store = new CompareAndSetStore(strict);
  return {
    info: { type: 'compareAndSetStore', shared: true, atomic: true },
    ...bindMethods(store),
    ...(strict.list && { list: store.list.bind(store) }),
    check: () => checkConditions(strict),
  };
}

/** A plain object, since apps add members to such a store by spreading it. It leaves out `list`. */
export function bindMethods(store: CompareAndSetStore): IdempotencyStore {
  return {
    claim: store.claim.bind(store),
    renew: store.renew.bind(store),
    complete: store.complete.bind(store),
    release: store.release.bind(store),
    get: store.get.bind(store),
    delete: store.delete.bind(store),
    deleteIf: store.deleteIf.bind(store),
    replaceRecord: store.replaceRecord.bind(store),
    timeLeft: store.timeLeft.bind(store),
  };
}

/** Keeps each key as one text. To change it, it reads, decides, and writes unless the text has changed meanwhile. */
export class CompareAndSetStore implements IdempotencyStore {
  private readonly ownLeases = new OwnLeases();

  constructor(
    private readonly backend: CompareAndSetBackend,
    /** Asked after each read, so a backend may set it by that reply. */
    private readonly clock: { now(): number } = { now: () => Date.now() },
  ) {}

  claim(key: string, claim: Claim): Promise<ClaimResult> {
    return this.change(key, (slot, now) => claimSlot(slot, claim, now, ENCODING));
  }

  renew(key: string, claim: Claim): Promise<boolean> {
    return this.change(key, (slot, now) => renewSlot(slot, claim, now));
  }

  complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const text = record.toString(ENCODING);
    return this.change(key, (slot, now) => completeSlot(slot, claim, text, now));
  }

  release(key: string, claim: Claim): Promise<void> {
    return this.change(key, (slot) => releaseSlot(slot, claim));
  }

  get(key: string): Promise<StoreEntry | undefined> {
    return this.change(key, (slot, now) => ({ answer: slot && entryOf(slot, now, ENCODING) }));
  }

  delete(key: string): Promise<boolean> {
    let target: Slot | undefined;
    return this.changeText(key, (text, now) => {
      let slot: Slot | undefined;
      try {
        slot = this.liveSlot(key, text, now);
      } catch {
        // It must also remove what cannot be read.
        return { answer: true, next: null };
      }
      // On a retry: a new attempt has found the key free, so the first try did remove it.
      if (target && slot?.token !== target.token && !slot?.takeover) return { answer: true };
      target = slot;
      return { answer: slot !== undefined, next: null };
    });
  }

  deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    let target: Slot | undefined;
    return this.change(key, (slot, now) => {
      // On a retry: a new attempt keeps its key. It found the key free, so the first try did remove
      // it, unless that attempt may be a takeover which has since completed.
      if (target && slot && slot.token !== target.token && !slot.takeover) {
        return { answer: slot.record === undefined || state === 'completed' };
      }
      target = slot;
      return deleteSlotIf(slot, state, token, now);
    });
  }

  replaceRecord(key: string, old: Buffer, change: RecordChange): Promise<boolean> {
    return this.change(key, (slot, now) => replaceSlotRecord(slot, old, change, now, ENCODING));
  }

  timeLeft(key: string): Promise<number | undefined> {
    return this.change(key, (slot, now) => ({ answer: slot && timeLeftOf(slot, now) }));
  }

  async *list(prefix: string): AsyncIterable<readonly StoredKey[]> {
    for await (const rows of this.backend.list?.(prefix) ?? []) {
      yield rows
        .filter(({ key }) => key.startsWith(prefix))
        .flatMap((row) => this.describeRow(row));
    }
  }

  private change<T>(
    key: string,
    decide: (slot: Slot | undefined, now: number) => Change<T>,
  ): Promise<T> {
    return this.changeText(key, (text, now) => decide(this.liveSlot(key, text, now), now));
  }

  private async changeText<T>(
    key: string,
    decide: (text: string | undefined, now: number) => Change<T>,
  ): Promise<T> {
    const first = await this.read(key);
    for (let found = first, tries = 1; ; tries++) {
      const now = this.clock.now();
      const { answer, next } = decide(found.text, now);
      if (next === undefined) return answer;

      if (!(await this.write(key, next, found.version, now))) {
        if (tries === MAX_TRIES) throw tooManyTries(found.text !== first.text);
        found = await this.read(key);
        // A driver that lost the reply repeats the write, and is then refused by its own success.
        if (found.text !== (next ? slotToText(next) : undefined)) continue;
      }
      this.ownLeases.note(key, next, now);
      return answer;
    }
  }

  private async read(key: string): Promise<{ text?: string; version?: unknown }> {
    const found = await this.backend.read(key);
    return found ? { text: String(found.value), version: found.version } : {};
  }

  /** Without a slot, it removes the key. False if the key no longer has that version. */
  private async write(
    key: string,
    slot: Slot | null,
    version: unknown,
    now: number,
  ): Promise<boolean> {
    if (!slot) return version === undefined || this.backend.remove(key, version);
    const ttl = Math.max(1, Math.ceil(slot.expiresAt - now));
    return this.backend.write(key, slotToText(slot), version, ttl);
  }

  /** Undefined if the key is absent or has expired. It throws on a foreign value. */
  private liveSlot(key: string, text: string | undefined, now: number): Slot | undefined {
    return text === undefined ? undefined : this.ownLeases.current(key, slotFromText(text), now);
  }

  private describeRow({ key, value }: ListedValue): StoredKey[] {
    const now = this.clock.now();
    try {
      const slot = this.liveSlot(key, value, now);
      return slot ? [storedKeyOf(key, slot, now)] : [];
    } catch {
      // A foreign value is not one of the store's keys.
      return [];
    }
  }
}

/** Contention is not an outage: under `onStoreError: 'proceed'` an outage would run the duplicate. */
function tooManyTries(hasChanged: boolean): Error {
  if (hasChanged) return refuse.inUse(RETRY_AFTER);
  return new Error(
    'The store keeps refusing a write to a key that does not change. Either its reads are stale, ' +
      'or its writes do not accept the version that was read. Read from the primary, and check the ' +
      "write's condition.",
  );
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
    const timer = startTimer(slot.leaseEnd - now, () => this.live.delete(key)).unref();
    this.live.set(key, { token: slot.token, timer });
  }

  /** The slot to decide by, or undefined if it has expired. It is never written. */
  current(key: string, slot: Slot | undefined, now: number): Slot | undefined {
    if (!slot) return undefined;
    if (this.live.get(key)?.token === slot.token) return { ...slot, leaseEnd: Infinity };
    return slot.expiresAt > now ? slot : undefined;
  }
}

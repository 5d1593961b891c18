import { scheduler } from 'node:timers/promises';
import { checkFields, is, type Rules } from '../options/check.js';
import { toMilliseconds, type Duration } from '../options/duration.js';
import type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  KeyState,
  RecordChange,
  StoredKey,
  StoreEntry,
  StoreInfo,
} from '../engine/store.js';
import { startTimer } from '../time.js';
import {
  claimSlot,
  completeSlot,
  deleteSlotIf,
  entryOf,
  releaseSlot,
  renewSlot,
  replaceSlotRecord,
  storedKeyOf,
  timeLeftOf,
  type Change,
  type Slot,
} from './slot.js';

/** Options of `MemoryStore`. */
export interface MemoryStoreOptions {
  /**
   * How often expired keys are swept out.
   * @default '1m'
   */
  cleanupInterval?: Duration;
  /**
   * When the store is full, new keys get a 503. It never drops a live key to make room. It is also full at
   * 8,000,000 keys.
   * @default 256 * 1024 * 1024
   */
  maxBytes?: number;
}

const RULES: Rules<MemoryStoreOptions> = {
  cleanupInterval: is.duration,
  maxBytes: is.count(1, 'Write a whole number of bytes, such as 256 * 1024 * 1024.'),
};

/** A one-byte string takes less of the heap than a Buffer, and cannot be changed by its reader. */
const ENCODING = 'latin1';
/** What a key costs beyond its text and its record. */
const SLOT_OVERHEAD = 300;
/** A Map has 2^24 entries at most, and up to half of those may be deleted ones. */
const MAX_KEYS = 8_000_000;
/** How many keys a sweep or a listing looks at before it lets the event loop run. */
const SLICE_SIZE = 1000;

/**
 * Keeps keys in this process. It protects one instance, until that restarts. With hundreds of thousands of
 * keys, the event loop now and then pauses for tens of milliseconds or more. Leases and TTLs ignore changes
 * to the system's time, and may not count time in which the machine is suspended.
 *
 * @example
 * IdempotencyModule.forRoot({ store: new MemoryStore({ maxBytes: 64 * 1024 * 1024 }) });
 */
export class MemoryStore implements IdempotencyStore {
  readonly info: StoreInfo = { type: 'MemoryStore', shared: false, atomic: true };
  private readonly slots = new Map<string, Slot>();
  private readonly cleanupInterval: number;
  private readonly maxBytes: number;
  private bytes = 0;
  /** The rest of the sweep that is under way. */
  private unswept?: Iterator<[string, Slot][], undefined>;
  private sweeper?: NodeJS.Timeout;

  constructor(options: MemoryStoreOptions = {}) {
    checkFields(RULES, options, { parent: 'MemoryStore' });
    this.cleanupInterval = toMilliseconds(options.cleanupInterval ?? '1m');
    this.maxBytes = options.maxBytes ?? 256 * 1024 * 1024;
  }

  claim(key: string, claim: Claim): Promise<ClaimResult> {
    this.sweeper ??= startTimer(this.cleanupInterval, () => this.sweepSlice()).unref();
    return this.change(key, (slot, now) => {
      if (!slot) this.requireRoomFor(key);
      return claimSlot(slot, claim, now, ENCODING);
    });
  }

  renew(key: string, claim: Claim): Promise<boolean> {
    return this.change(key, (slot, now) => renewSlot(slot, claim, now));
  }

  /** Even when the store is full: work that has been done must be remembered. */
  complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    return this.change(key, (slot, now) =>
      completeSlot(slot, claim, record.toString(ENCODING), now),
    );
  }

  release(key: string, claim: Claim): Promise<void> {
    return this.change(key, (slot) => releaseSlot(slot, claim));
  }

  get(key: string): Promise<StoreEntry | undefined> {
    return this.change(key, (slot, now) => ({ answer: slot && entryOf(slot, now, ENCODING) }));
  }

  delete(key: string): Promise<boolean> {
    return this.change(key, (slot) => ({ answer: slot !== undefined, next: null }));
  }

  deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    return this.change(key, (slot, now) => deleteSlotIf(slot, state, token, now));
  }

  replaceRecord(key: string, old: Buffer, change: RecordChange): Promise<boolean> {
    return this.change(key, (slot, now) => replaceSlotRecord(slot, old, change, now, ENCODING));
  }

  timeLeft(key: string): Promise<number | undefined> {
    return this.change(key, (slot, now) => ({ answer: slot && timeLeftOf(slot, now) }));
  }

  async *list(prefix: string): AsyncGenerator<StoredKey[]> {
    for (const slice of this.slices()) {
      const now = performance.now();
      yield slice
        .filter(([key, { expiresAt }]) => expiresAt > now && key.startsWith(prefix))
        .map(([key, slot]) => storedKeyOf(key, slot, now));
      // Promises alone would keep every request waiting until the last page.
      await scheduler.yield();
    }
  }

  /** Stops sweeping until the next claim. The keys stay. */
  close(): void {
    clearTimeout(this.sweeper);
    this.sweeper = this.unswept = undefined;
  }

  onShutdown(): void {
    this.close();
  }

  private change<T>(
    key: string,
    decide: (slot: Slot | undefined, now: number) => Change<T>,
  ): Promise<T> {
    return new Promise((resolve) => {
      // Not the wall clock: a step of it would end live leases.
      const now = performance.now();
      const slot = this.slots.get(key);
      const hasExpired = slot !== undefined && slot.expiresAt <= now;
      if (hasExpired) this.replace(key, null);
      const { answer, next } = decide(hasExpired ? undefined : slot, now);
      if (next !== undefined) this.replace(key, next);
      resolve(answer);
    });
  }

  private replace(key: string, next: Slot | null): void {
    const growth = sizeOf(key, next) - sizeOf(key, this.slots.get(key));
    if (next) this.slots.set(key, next);
    else this.slots.delete(key);
    this.bytes += growth;
  }

  /** A full store sweeps at once. A sweep starts with the oldest keys, so its first slice usually makes room. */
  private requireRoomFor(key: string): void {
    const hasRoom = (): boolean =>
      this.slots.size < MAX_KEYS && this.bytes + SLOT_OVERHEAD + key.length <= this.maxBytes;
    if (hasRoom()) return;
    this.sweepSlice();
    if (hasRoom()) return;
    throw new Error(
      this.slots.size < MAX_KEYS
        ? `The MemoryStore is full (maxBytes is ${this.maxBytes}). Raise it, or shorten the ttl.`
        : `The MemoryStore is full (it has ${MAX_KEYS} keys). Shorten the ttl, or use another store.`,
    );
  }

  /** Removes the expired keys of one slice, and sets the timer for the next slice or the next sweep. */
  private sweepSlice(): void {
    const slice = (this.unswept ??= this.slices()).next().value ?? [];
    const now = performance.now();
    for (const [key, { expiresAt }] of slice) if (expiresAt <= now) this.replace(key, null);
    if (slice.length < SLICE_SIZE) this.unswept = undefined;
    clearTimeout(this.sweeper);
    const delay = this.unswept ? 0 : this.cleanupInterval;
    this.sweeper = startTimer(delay, () => this.sweepSlice()).unref();
  }

  /** Every key that is there at the start, oldest first. It ends however fast new keys come. */
  private *slices(): Generator<[string, Slot][], undefined> {
    let left = this.slots.size;
    let slice: [string, Slot][] = [];
    for (const entry of this.slots) {
      if (left-- === 0) break;
      if (slice.push(entry) < SLICE_SIZE) continue;
      yield slice;
      slice = [];
    }
    yield slice;
  }
}

function sizeOf(key: string, slot?: Slot | null): number {
  return slot ? SLOT_OVERHEAD + key.length + (slot.record?.length ?? 0) : 0;
}

import { scheduler } from 'node:timers/promises';
import { check, IsCount, IsDuration } from '../options/check.js';
import { toMilliseconds, type Duration } from '../options/duration.js';
import type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  KeyState,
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
   * When full, the store refuses new keys and evicts none.
   * @default 256 * 1024 * 1024
   */
  maxBytes?: number;
}

class Schema {
  @IsDuration() cleanupInterval: unknown;
  @IsCount(1, 'Write a whole number of bytes, such as 256 * 1024 * 1024.') maxBytes: unknown;
}

/** A one-byte string takes less of the heap than a Buffer, and cannot be changed by its reader. */
const ENCODING = 'latin1';
/** What a key costs beyond its text and its record. */
const SLOT_OVERHEAD = 300;
/** Resizing one Map of a million keys would stall the event loop. */
const SHARDS = 1024;
const SWEEP_SLICE_MS = 1;
const SWEEPS_WHEN_FULL_APART_MS = 100;

/**
 * Keeps keys in this process. It protects one instance, until that restarts.
 *
 * @example
 * IdempotencyModule.forRoot({ store: new MemoryStore({ maxBytes: 64 * 1024 * 1024 }) });
 */
export class MemoryStore implements IdempotencyStore {
  readonly info: StoreInfo = { type: 'MemoryStore', shared: false, atomic: true };
  private readonly shards: Map<string, Slot>[] = [];
  private readonly cleanupInterval: number;
  private readonly maxBytes: number;
  private bytes = 0;
  private nextShard = 0;
  private sweptWhenFullAt = -Infinity;
  private sweeper?: NodeJS.Timeout;

  constructor(options: MemoryStoreOptions = {}) {
    check(Schema, options, { parent: 'MemoryStore' });
    this.cleanupInterval = toMilliseconds(options.cleanupInterval ?? '1m');
    this.maxBytes = options.maxBytes ?? 256 * 1024 * 1024;
  }

  claim(key: string, claim: Claim): Promise<ClaimResult> {
    this.sweeper ??= startTimer(this.cleanupInterval, () => this.sweep()).unref();
    return this.change(key, (slot, now) => {
      if (slot || this.hasRoomFor(key, now)) return claimSlot(slot, claim, now, ENCODING);
      throw new Error(
        `The MemoryStore is full (maxBytes is ${this.maxBytes}). Raise it, or shorten the ttl.`,
      );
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

  timeLeft(key: string): Promise<number | undefined> {
    return this.change(key, (slot, now) => ({ answer: slot && timeLeftOf(slot, now) }));
  }

  /** A shard is a page. */
  async *list(prefix: string): AsyncGenerator<StoredKey[]> {
    for (const shard of this.shards.filter(Boolean)) {
      const now = performance.now();
      yield [...shard]
        .filter(([key, { expiresAt }]) => expiresAt > now && key.startsWith(prefix))
        .map(([key, slot]) => storedKeyOf(key, slot, now));
      // Promises alone would keep every request waiting until the last page.
      await scheduler.yield();
    }
  }

  /** Stops sweeping until the next claim. The keys stay. */
  close(): void {
    clearTimeout(this.sweeper);
    this.sweeper = undefined;
  }

  onShutdown(): void {
    this.close();
  }

  private change<T>(
    key: string,
    decide: (slot: Slot | undefined, now: number) => Change<T>,
  ): Promise<T> {
    return new Promise((resolve) => {
      const shard = (this.shards[shardOf(key)] ??= new Map<string, Slot>());
      // Not the wall clock: a step of it would end live leases.
      const now = performance.now();
      let slot = shard.get(key);
      if (slot && slot.expiresAt <= now) slot = this.replace(shard, key, slot, null);
      const { answer, next } = decide(slot, now);
      if (next !== undefined) this.replace(shard, key, slot, next);
      resolve(answer);
    });
  }

  private replace(
    shard: Map<string, Slot>,
    key: string,
    old: Slot | undefined,
    next: Slot | null,
  ): undefined {
    this.bytes += sizeOf(key, next) - sizeOf(key, old);
    if (next) shard.set(key, next);
    else shard.delete(key);
  }

  private hasRoomFor(key: string, now: number): boolean {
    const fits = (): boolean => this.bytes + SLOT_OVERHEAD + key.length <= this.maxBytes;
    if (!fits() && now - this.sweptWhenFullAt >= SWEEPS_WHEN_FULL_APART_MS) {
      this.sweptWhenFullAt = now;
      this.sweepSlice(SHARDS);
    }
    return fits();
  }

  private sweep(shardsLeft = SHARDS): void {
    const left = this.sweepSlice(shardsLeft);
    if (left > 0) this.sweeper = startTimer(0, () => this.sweep(left)).unref();
    else this.sweeper = startTimer(this.cleanupInterval, () => this.sweep()).unref();
  }

  /** Sweeps shards in turn until its time is up, and returns how many of `count` are left. */
  private sweepSlice(count: number): number {
    const now = performance.now();
    const end = now + SWEEP_SLICE_MS;
    let left = count;
    for (; left > 0 && performance.now() < end; left--) {
      this.shards[this.nextShard]?.forEach((slot, key, shard) => {
        if (slot.expiresAt <= now) this.replace(shard, key, slot, null);
      });
      this.nextShard = (this.nextShard + 1) % SHARDS;
    }
    return left;
  }
}

function sizeOf(key: string, slot?: Slot | null): number {
  return slot ? SLOT_OVERHEAD + key.length + (slot.record?.length ?? 0) : 0;
}

function shardOf(key: string): number {
  let hash = 0;
  for (let index = 0; index < key.length; index++) {
    hash = (Math.imul(hash, 31) + key.charCodeAt(index)) | 0;
  }
  return (hash >>> 0) % SHARDS;
}

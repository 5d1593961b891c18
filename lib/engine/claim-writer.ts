import { codeOf } from '../errors.js';
import type { EventHub } from '../events/event-hub.js';
import { retry, type Sleeper } from '../time.js';
import type { Call } from './call.js';
import { Lease } from './lease.js';
import { DONE, DONE_FOR_NOW, type IdempotencyRecord, type KeptRecord } from './record.js';
import type { OpenClaim, Shutdown } from './shutdown.js';
import { newClaim, type Claim, type ClaimResult } from './store.js';
import type { StoreClient } from './store-client.js';
import { NotSent, StoreTimeout, type Lane } from './store-limiter.js';

/** What the key should hold. Under `'done'` the result has been given up, and any completed record will do. */
type Wanted = IdempotencyRecord | 'done' | 'released' | 'abandoned';

/**
 * How one try has ended. `failed`: the store did not take the write, or did not say so. `contested`: another
 * attempt has the key, and may yet fail. `lost`: the key is another's for good.
 */
type TryResult = 'stored' | 'failed' | 'contested' | 'lost';

/** A write that has timed out. The store may still carry it out, and answer. */
interface LateWrite {
  readonly what: Wanted | 'claim' | 'delete';
  readonly version: number;
  state: 'unanswered' | 'stored' | 'not stored';
}

/** About five seconds. A result that fails this often, while the store takes smaller writes, is not going to fit. */
const MAX_REJECTIONS = 10;
/** Of the results that one instance keeps for another try. */
const MAX_BACKLOG_BYTES = 64 * 1024 * 1024;
/** About what is kept beside the body of a result, so that many small ones count too. */
const OVERHEAD = 1024;
/** Past this many, a claim that only may have reached the store is left to lapse. */
const MAX_DISCARDED = 1000;
/** How long shutdown waits for the answer to a claim that has timed out. */
const LATE_CLAIM_WAIT = 5000;

/** What the writers of one instance share. */
export interface WriterParts {
  readonly store: StoreClient;
  readonly events: EventHub;
  readonly sleeper: Sleeper;
  readonly shutdown: Shutdown;
  /** What waits for the store, so that an outage cannot use up the memory. */
  readonly backlog: { bytes: number; readonly discarded: Set<object> };
}

/**
 * Makes every write of one claim. It is told what the key should hold, and drives the store there:
 *
 * 1. It makes one try at a time, with a backoff, until the write is stored, the key is another's, or `maxRunTime` passes.
 * 2. If a write that had timed out lands after all, and is no longer the wanted one, it sends the wanted one again.
 * 3. If the store takes small writes but not the result, it marks the key as done, so that the work is not run again.
 */
export class ClaimWriter implements OpenClaim {
  /** Set by `startWork`. It is renewed until the key holds what is wanted. */
  lease!: Lease;
  private wanted?: Wanted;
  /** Counts up whenever `wanted` must be sent anew. A write that was sent before then proves nothing. */
  private version = 0;
  private settledVersion = 0;
  private lastTry?: Promise<TryResult>;
  private lateWrite?: LateWrite;
  private isRetrying = false;
  private hasSentRecord = false;
  /** How many "done" marks the store has taken. */
  private marks = 0;
  /** Whether the key is known to hold a result, and not just a mark. */
  private isKept = false;
  private reservedBytes = 0;
  private startedAt = 0;
  private isCompletionReported = false;

  constructor(
    private readonly parts: WriterParts,
    public call: Call,
    readonly claim: Claim = newClaim(call),
  ) {
    parts.shutdown.waitFor(this);
  }

  /** Asks for the key. If it is won, call `startWork` or `discard`, and otherwise `stop`. */
  async acquire(mayTakeOver = false, lane?: Lane): Promise<ClaimResult> {
    try {
      return await this.sendClaim(mayTakeOver, lane);
    } catch (error) {
      const isUnsent = (error as Error).cause instanceof NotSent;
      const mayHaveLanded = codeOf(error) === 'IDEMPOTENCY_STORE_UNAVAILABLE' && !isUnsent;
      // Past the limit, it is released only if a late answer comes.
      this.wanted = 'released';
      this.call = { ...this.call, isQuiet: true };
      if (mayHaveLanded && this.parts.backlog.discarded.size < MAX_DISCARDED) void this.discard();
      throw error;
    }
  }

  /** `since` is when the store was asked for the key. */
  startWork(since: number): void {
    const { store, events, shutdown } = this.parts;
    this.startedAt = since;
    shutdown.add(this, this.call);
    this.lease = new Lease(this.call, events, {
      since,
      renew: () => store.renew(this.call, this.claim),
      onOverdue: () => this.stop(),
    });
  }

  /** Releases a claim whose work nobody is going to run. Left alone, it would look like a dead attempt. */
  async discard(): Promise<void> {
    this.call = { ...this.call, isQuiet: true };
    await this.set('released');
  }

  /**
   * Resolves after the first try, to whether the caller may get this result. A key has one answer, so that
   * is false if another attempt may have the key by now. A write that has failed goes on in the background.
   */
  async complete(record: IdempotencyRecord): Promise<boolean> {
    this.isCompletionReported = false;
    const result = await this.set(this.parts.store.fit(this.call, record));
    if (result !== 'failed') return result === 'stored';
    // While the lease holds, nobody else has the key, and the write has time to land.
    if (this.marks > 0 || this.lease.state === 'held') return true;
    // A retry during the outage would run unprotected, which is worse than an answer that is not recorded.
    return this.lease.state === 'lapsed' && this.call.policy.onStoreError === 'proceed';
  }

  /** A transaction has stored the record. */
  noteCommitted(record: IdempotencyRecord): void {
    this.wanted = record;
    this.isKept = record.kind !== 'done';
    this.reportCompletion(performance.now());
    this.stop();
  }

  /** Writes a better record over the one that the work has ended with. */
  async replace(record: IdempotencyRecord): Promise<void> {
    const fits = this.parts.store.fit(this.call, record) === record;
    if (fits && this.isCompleting) await this.set(record);
  }

  /** Frees the key. `status` is that of a response which is not cacheable. */
  async release(status?: number): Promise<void> {
    const sentAt = performance.now();
    this.lease.stop();
    await this.set('released');
    const detail =
      status === undefined ? { type: 'release' as const } : { type: 'skip' as const, status };
    this.parts.events.emit(this.call, { ...detail, ...this.timing(sentAt) });
  }

  /** Makes the key abandoned, unless it has been marked as done. */
  async abandon(): Promise<void> {
    if (this.isCompleting) return;
    this.lease.stop();
    await this.set('abandoned');
    this.parts.events.emit(this.call, { type: 'lease-lost' });
  }

  /** `resolve` completes a key and records no step, so only this check stops an attempt that wakes up after it. */
  async isCompletedElsewhere(): Promise<boolean> {
    const { store } = this.parts;
    const { state } = this.lease;
    if (state !== 'lost' && (this.wanted ? this.isCompleting : state === 'held')) return false;
    if ((await store.get(this.call, 'running'))?.state !== 'completed') return false;
    // It may be this attempt's own `completeIn`. On a completed key, a renewal only says whose it is.
    return state === 'lost' || !(await store.renew(this.call, this.claim));
  }

  async flush(): Promise<void> {
    if (this.parts.backlog.discarded.has(this)) await this.tryOnce();
  }

  /** Stops renewing, so that an unfinished claim lapses. Shutdown no longer waits for it. */
  stop(): void {
    const { shutdown, backlog } = this.parts;
    (this.lease as Lease | undefined)?.stop();
    shutdown.stopWaitingFor(this);
    if (!backlog.discarded.has(this)) shutdown.remove(this);
  }

  private get isCompleting(): boolean {
    return typeof this.wanted === 'object' || this.wanted === 'done';
  }

  private get lane(): Lane {
    return this.isRetrying || this.call.isQuiet ? 'retry' : 'running';
  }

  private get isSettled(): boolean {
    return this.settledVersion === this.version;
  }

  private async set(wanted: Wanted): Promise<TryResult> {
    const { shutdown, backlog } = this.parts;
    this.wanted = wanted;
    this.version++;
    if (this.call.isQuiet) {
      backlog.discarded.add(this);
      shutdown.add(this);
      shutdown.stopWaitingFor(this);
    } else {
      // Shutdown may have given up on slow work, and must not give up on its result.
      shutdown.waitFor(this);
    }
    const result = await this.tryOnce();
    if (!this.isSettled && !this.isRetrying) void this.keepTrying();
    return result;
  }

  private async keepTrying(): Promise<void> {
    const { maxRunTime, lease } = this.call.policy;
    this.isRetrying = true;
    await retry(this.parts.sleeper, Math.max(maxRunTime, lease), async () => {
      await this.tryOnce();
      return this.isSettled;
    });
    this.isRetrying = false;
    if (!this.isSettled) this.settle();
  }

  /** Waits for the try before it, and never rejects. */
  private tryOnce(): Promise<TryResult> {
    const attempt = async (last?: TryResult): Promise<TryResult> => {
      if (last && this.isSettled) return last;
      const sentAt = performance.now();
      if (isResult(this.wanted) && !this.mayKeep(this.wanted)) this.wanted = 'done';
      if (this.lateWrite?.state === 'unanswered' && !(await this.isStoreAnswering()))
        return 'failed';
      const { version } = this;
      const result = await this.write().catch((): TryResult => 'failed');
      if (result === 'contested' || result === 'lost') this.lease.lose();
      if (version !== this.version) return result;
      if (result === 'stored' && this.isCompleting) this.reportCompletion(sentAt);
      if (result === 'stored' || result === 'lost') this.settle();
      return result;
    };
    return (this.lastTry = this.lastTry?.then(attempt) ?? attempt());
  }

  /** A write that has timed out may still be queued in the driver. A store that answers this has dealt with it, or lost it. */
  private isStoreAnswering(): Promise<boolean> {
    return this.parts.store.renew(this.call, this.claim, this.lane).then(
      () => true,
      () => false,
    );
  }

  private settle(): void {
    const { backlog } = this.parts;
    this.settledVersion = this.version;
    backlog.bytes -= this.reservedBytes;
    this.reservedBytes = 0;
    backlog.discarded.delete(this);
    this.stop();
  }

  private async write(): Promise<TryResult> {
    const { store } = this.parts;
    const wanted = this.wanted as Wanted;
    const late = this.lateWrite?.what === wanted ? this.lateWrite.state : undefined;
    const hasLanded = late === 'stored' && this.lateWrite?.version === this.version;
    if (wanted === 'released') return this.writeRelease(hasLanded);
    if (hasLanded) return 'stored';
    if (wanted === 'abandoned') {
      await this.send(wanted, store.abandon(this.call, this.claim));
      return 'stored';
    }
    if (wanted === 'done' || (isResult(wanted) && late === 'unanswered')) return this.markDone();
    try {
      return await this.writeRecord(wanted);
    } catch (error) {
      if (!isResult(wanted) || this.lateWrite) throw error;
      return this.markDone();
    }
  }

  /** A result always gets its first try, unless the store is down. To be kept for another, it needs room. */
  private mayKeep(result: KeptRecord): boolean {
    const { backlog, store } = this.parts;
    const bytes = result.body.length + OVERHEAD;
    // One result always fits, whatever `maxResponseSize` allows.
    if (
      !this.reservedBytes &&
      (backlog.bytes === 0 || backlog.bytes + bytes <= MAX_BACKLOG_BYTES)
    ) {
      backlog.bytes += this.reservedBytes = bytes;
    }
    return this.reservedBytes > 0 || !(this.isRetrying || store.health.isDown);
  }

  /** Makes sure that the key is completed, so that the work is safe from a rerun whatever becomes of its result. */
  private async markDone(): Promise<TryResult> {
    const { store } = this.parts;
    const { call, claim, version } = this;
    // A write whose answer was lost, or a transaction, may have stored more than the mark would.
    const entry = await store.get(call, this.lane);
    this.isKept = entry?.state === 'completed' && store.decode(call, entry).record.kind !== 'done';
    if (this.marks + 1 >= MAX_REJECTIONS && version === this.version) this.wanted = 'done';
    const isLast = this.wanted === 'done';
    if (this.isKept) {
      if (!(await store.renew(call, claim))) return 'lost';
      this.lateWrite = undefined;
      this.marks++;
    } else {
      const result = await (isLast
        ? this.writeRecord(DONE, 'done')
        : this.writeRecord(DONE_FOR_NOW));
      if (result !== 'stored') return result;
    }
    return isLast ? 'stored' : 'failed';
  }

  private async writeRecord(record: IdempotencyRecord, what: Wanted = record): Promise<TryResult> {
    const complete = (): Promise<boolean> =>
      this.send(what, this.parts.store.complete(this.call, this.claim, record, this.lane));
    this.hasSentRecord = true;
    if (await complete()) return 'stored';

    // Another attempt has taken the key over. It may have failed, or may yet. This work did not, and must not rerun.
    const found = await this.sendClaim(true, this.lane).catch(() => undefined);
    if (!found) return 'contested';
    if (found.state === 'acquired') return (await complete()) ? 'stored' : 'contested';
    const isOpen = found.state === 'running' && found.fingerprint === this.claim.fingerprint;
    return isOpen ? 'contested' : 'lost';
  }

  private async writeRelease(isReleased: boolean): Promise<TryResult> {
    const { store } = this.parts;
    const { call, claim, lateWrite } = this;
    // A delete may check no token. Of two in flight, the later could remove the next attempt's result.
    if (lateWrite?.what === 'delete' && lateWrite.state === 'unanswered') return 'failed';
    if (!isReleased) await this.send('released', store.release(call, claim, this.lane));
    // The key was marked as done, and the work has failed after all. A release leaves a completed key alone.
    if (this.hasSentRecord && (await store.renew(call, claim))) {
      await this.send('delete', store.deleteOwn(call, claim, 'completed'));
    }
    return 'stored';
  }

  private sendClaim(mayTakeOver: boolean, lane?: Lane): Promise<ClaimResult> {
    const claim = mayTakeOver ? { ...this.claim, mayTakeOver } : this.claim;
    return this.send('claim', this.parts.store.claim(this.call, claim, lane));
  }

  /** Every write goes through here, so that one which times out is followed to its end. */
  private async send<T>(what: LateWrite['what'], sending: Promise<T>): Promise<T> {
    const { version } = this;
    this.lateWrite = undefined;
    try {
      const answer = await sending;
      if (answer === true) this.noteStored(what);
      return answer;
    } catch (error) {
      const { cause } = error as Error;
      if (cause instanceof StoreTimeout) void this.follow(what, version, cause.lateAnswer);
      throw error;
    }
  }

  private async follow(
    what: LateWrite['what'],
    version: number,
    late: Promise<unknown>,
  ): Promise<void> {
    const { shutdown, sleeper } = this.parts;
    const write: LateWrite = (this.lateWrite = { what, version, state: 'unanswered' });
    if (what === 'claim') {
      shutdown.waitFor(write);
      const limit = sleeper.sleep(LATE_CLAIM_WAIT, { holdProcess: false });
      void limit.then(() => shutdown.stopWaitingFor(write));
    }
    // After an error, it is not known whether the write was made.
    const isStored = await late.then(tookEffect, () => undefined);
    if (isStored) this.noteStored(what);
    write.state = isStored ? 'stored' : 'not stored';
    if (isStored !== false && what !== this.wanted) void this.set(this.wanted as Wanted);
    shutdown.stopWaitingFor(write);
  }

  private noteStored(what: LateWrite['what']): void {
    if (what !== 'done' && typeof what !== 'object') return;
    this.isKept = isResult(what);
    if (!this.isKept) this.marks++;
  }

  private reportCompletion(sentAt: number): void {
    if (this.isCompletionReported) return;
    this.isCompletionReported = true;
    const detail = { type: 'complete', kept: this.isKept, ...this.timing(sentAt) } as const;
    this.parts.events.emit(this.call, detail);
  }

  private timing(sentAt: number): { duration: number; storeTime: number } {
    return { duration: sentAt - this.startedAt, storeTime: performance.now() - sentAt };
  }
}

function isResult(wanted: Wanted | undefined): wanted is KeptRecord {
  return typeof wanted === 'object' && wanted.kind !== 'done';
}

/** Reads the answer to any write: a boolean, a claim's result, or nothing. */
function tookEffect(answer: unknown): boolean {
  const { state = 'acquired' } = Object(answer) as Partial<ClaimResult>;
  return answer !== false && state === 'acquired';
}

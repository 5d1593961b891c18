import { succeeds } from '../callbacks.js';
import { codeOf } from '../errors.js';
import type { EventHub } from '../events/event-hub.js';
import { retry, type Sleeper } from '../time.js';
import type { Call } from './call.js';
import { DONE, withoutResult, type IdempotencyRecord, type KeptRecord } from './record.js';
import { shuttingDown, type Shutdown } from './shutdown.js';
import { newClaim, type Claim, type ClaimResult } from './store.js';
import type { FirstWrites, StoreClient } from './store-client.js';
import { NotSent, StoreTimeout, type Lane } from './store-limiter.js';

/** What the key should hold. `'completed'` is for a result that has been given up: any record will do, even a "done" mark. */
type Wanted = IdempotencyRecord | 'completed' | 'released' | 'abandoned';

/**
 * How one try has ended. `marked`: the key is safe from a rerun, but the result is still to be written.
 * `failed`: the store did not take the write, or did not say so. `contested`: another attempt has the key,
 * and may yet fail. `lost`: the key is another's for good.
 */
export type TryResult = 'stored' | 'marked' | 'failed' | 'contested' | 'lost';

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
/** Past this many, a claim that only may have reached the store is left to lapse, unless its answer comes. */
const MAX_DISCARDED = 1000;
/** How long shutdown waits for the answer to a claim that has timed out. */
const LATE_CLAIM_WAIT = 5000;

/** What the writers of one instance share. */
export interface WriterParts {
  readonly store: StoreClient;
  readonly events: EventHub;
  readonly sleeper: Sleeper;
  readonly shutdown: Shutdown;
  /** The size of the results that are kept for another try, so that an outage cannot use up the memory. */
  readonly backlog: { bytes: number };
}

/**
 * Makes every write of one claim. It is told what the key should hold, and drives the store there:
 *
 * 1. It makes one try at a time, with a backoff, until the write is stored, the key is another's, or `maxRunTime` passes.
 * 2. If a write that had timed out lands after all, and is no longer the wanted one, it sends the wanted one again.
 * 3. If the store takes small writes but not the result, it marks the key as done, so that the work is not run again.
 */
export class ClaimWriter {
  /** Hears of each try, and is stopped when there will be no more. */
  listener?: { onTry(result: TryResult, sentAt: number): void; stop(): void };
  /** Whether the key is known to hold a result, and not just a "done" mark. */
  hasStoredResult = false;
  /** When the latest claim had its turn. Its lease began no earlier than that. */
  claimedAt = 0;
  private wanted?: Wanted;
  /** Counts up whenever `wanted` must be sent anew. A write that was sent before then proves nothing. */
  private version = 0;
  private isSettled = false;
  private isRetrying = false;
  private lastTry?: Promise<TryResult>;
  private lateWrite?: LateWrite;
  private hasSentRecord = false;
  /** Stands in for the wanted record, even once that has been given up. */
  private mark = DONE;
  /** How often the key was left completed, but without the wanted result. */
  private rejections = 0;
  private reservedBytes = 0;

  constructor(
    private readonly parts: WriterParts,
    public call: Call,
    readonly claim: Claim = newClaim(call),
  ) {}

  get isMarkedDone(): boolean {
    return this.rejections > 0;
  }

  acquire(mayTakeOver = false, lane?: Lane): Promise<ClaimResult> {
    return this.sendClaim(mayTakeOver, lane).catch((error: Error) => this.discardAndThrow(error));
  }

  /** Asks for a step's key, in one commit with its other first writes. Says which of them were made. */
  async startStep(writes: FirstWrites): Promise<Record<'slot' | 'claim' | 'row', boolean>> {
    this.claimedAt = performance.now();
    const sending = this.parts.store.startStep(this.call, this.claim, writes);
    const count = await this.send('claim', sending).catch((error: Error) =>
      this.discardAndThrow(error),
    );
    return { slot: count > 0, claim: count > 1, row: count > 2 };
  }

  /** Releases a claim whose work nobody is going to run. Left alone, it would look like a dead attempt. */
  async discard(): Promise<void> {
    this.call = { ...this.call, isQuiet: true };
    this.parts.shutdown.discarded.add(this);
    await this.drive('released');
  }

  /** Says how the work has ended. Resolves after the first try. Shutdown waits for the rest. */
  set(wanted: Wanted): Promise<TryResult> {
    // Again, since shutdown may have given up on slow work, and must not give up on its result.
    this.parts.shutdown.waitFor(this);
    return this.drive(wanted);
  }

  /** Waits for the try before it, and never rejects. */
  tryOnce(): Promise<TryResult> {
    const attempt = async (last?: TryResult): Promise<TryResult> => {
      if (last && this.isSettled) return last;
      const sentAt = performance.now();
      if (isResult(this.wanted) && !this.reserveRoom(this.wanted)) this.wanted = 'completed';
      const isUnanswered = this.lateWrite?.state === 'unanswered';
      if (isUnanswered && !(await this.isStoreAnswering())) return 'failed';

      const { version } = this;
      const result = await this.write(this.wanted as Wanted).catch((): TryResult => 'failed');
      if (version !== this.version) return result;
      this.listener?.onTry(result, sentAt);
      if (result === 'stored' || result === 'lost') this.settle();
      return result;
    };
    return (this.lastTry = this.lastTry?.then(attempt) ?? attempt());
  }

  /** A store that has taken a mark is answering, so the result need not wait behind writes that are stuck. */
  private get lane(): Lane {
    const isDiscarded = this.listener === undefined;
    return isDiscarded || (this.isRetrying && !this.isMarkedDone) ? 'retry' : 'running';
  }

  /** A claim that fails may still have reached the store. */
  private discardAndThrow(error: Error): never {
    const isUnsent = error.cause instanceof NotSent;
    const mayHaveLanded = codeOf(error) === 'IDEMPOTENCY_STORE_UNAVAILABLE' && !isUnsent;
    if (mayHaveLanded && this.parts.shutdown.discarded.size < MAX_DISCARDED) void this.discard();
    throw error;
  }

  private async drive(wanted: Wanted): Promise<TryResult> {
    this.wanted = wanted;
    if (typeof wanted === 'object') this.mark = withoutResult(wanted);
    this.version++;
    this.isSettled = false;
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

  /** A write that has timed out may still be queued in the driver. A store that answers this has dealt with it, or lost it. */
  private isStoreAnswering(): Promise<boolean> {
    return succeeds(this.parts.store.renew(this.call, this.claim, this.lane));
  }

  private settle(): void {
    const { backlog, shutdown } = this.parts;
    this.isSettled = true;
    backlog.bytes -= this.reservedBytes;
    this.reservedBytes = 0;
    shutdown.discarded.delete(this);
    this.listener?.stop();
  }

  private async write(wanted: Wanted): Promise<TryResult> {
    const { store } = this.parts;
    const late = this.lateWrite?.what === wanted ? this.lateWrite.state : undefined;
    const hasLanded = late === 'stored' && this.lateWrite?.version === this.version;
    if (wanted === 'released') return this.writeRelease(hasLanded);
    if (hasLanded) return 'stored';
    if (wanted === 'abandoned') {
      await this.send(wanted, store.abandon(this.call, this.claim));
      return 'stored';
    }
    if (wanted === 'completed' || (isResult(wanted) && late === 'unanswered')) {
      return this.markDone();
    }
    try {
      return await this.writeRecord(wanted);
    } catch (error) {
      if (!isResult(wanted) || this.lateWrite) throw error;
      return this.markDone();
    }
  }

  /** False if the result must be given up. It needs room to be kept for another try, but not for its first. */
  private reserveRoom(result: KeptRecord): boolean {
    const { backlog, store } = this.parts;
    const bytes = result.body.length + OVERHEAD;
    // One result always fits, whatever `maxResponseSize` allows.
    const hasRoom = backlog.bytes === 0 || backlog.bytes + bytes <= MAX_BACKLOG_BYTES;
    if (hasRoom && this.reservedBytes === 0) {
      this.reservedBytes = bytes;
      backlog.bytes += bytes;
    }
    return this.reservedBytes > 0 || !(this.isRetrying || store.health.isDown);
  }

  /** Makes sure that the key is completed, so that the work is safe from a rerun whatever becomes of its result. */
  private async markDone(): Promise<TryResult> {
    const { store } = this.parts;
    const { call, claim, version } = this;
    // A write whose answer was lost, or a transaction, may have stored more than the mark would.
    const entry = await store.get(call, this.lane);
    this.hasStoredResult =
      entry?.state === 'completed' && store.decode(call, entry).record.kind !== 'done';
    if (this.rejections + 1 >= MAX_REJECTIONS && version === this.version) {
      this.wanted = 'completed';
    }
    const isLast = this.wanted === 'completed';
    if (this.hasStoredResult) {
      if (!(await store.renew(call, claim))) return 'lost';
      this.lateWrite = undefined;
      this.rejections++;
    } else {
      // A provisional mark makes a retry wait a moment for the result.
      const result = await (isLast
        ? this.writeRecord(this.mark, 'completed')
        : this.writeRecord({ ...this.mark, isProvisional: true }));
      if (result !== 'stored') return result;
    }
    return isLast ? 'stored' : 'marked';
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
    const { store, shutdown } = this.parts;
    const { isNested } = shutdown;
    // A long line can outlast a shutdown, which would leave behind the claims that are sent at its end.
    const afterWaiting = (): NotSent | undefined => {
      if (!shutdown.accepts(this.call, isNested)) return shuttingDown();
      shutdown.waitFor(this);
      this.claimedAt = performance.now();
      return undefined;
    };
    this.claimedAt = performance.now();
    return this.send('claim', store.claim(this.call, claim, lane, lane ? undefined : afterWaiting));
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
    if (isStored !== false && what !== this.wanted) {
      void (this.listener ? this.set(this.wanted as Wanted) : this.discard());
    }
    shutdown.stopWaitingFor(write);
  }

  private noteStored(what: LateWrite['what']): void {
    if (what !== 'completed' && typeof what !== 'object') return;
    this.hasStoredResult = isResult(what);
    if (!this.hasStoredResult) this.rejections++;
  }
}

function isResult(wanted: Wanted | undefined): wanted is KeptRecord {
  return typeof wanted === 'object' && wanted.kind !== 'done';
}

/** Reads the answer to any write: a boolean, a claim's result, or nothing. */
function tookEffect(answer: unknown): boolean {
  if (typeof answer === 'object' && answer !== null) {
    return (answer as ClaimResult).state === 'acquired';
  }
  return answer !== false;
}

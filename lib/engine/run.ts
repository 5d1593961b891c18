import { refuse } from '../errors.js';
import { retry } from '../time.js';
import type { Call } from './call.js';
import { Lease } from './lease.js';
import { Marks } from './marks.js';
import { DONE, type IdempotencyRecord } from './record.js';
import { ResultWriter, type Write } from './result-writer.js';
import type { Place, Roster } from './roster.js';
import type { Claim } from './store.js';
import type { StoreGateway } from './store-gateway.js';
import type { Task } from './tasks.js';

/** A won claim. Its holder ends it with `complete` or `release`. */
export class Run {
  readonly kind = 'run';
  private readonly place: Place<Run>;
  private readonly lease: Lease;
  private readonly marks: Marks;
  private markedDone?: Promise<unknown>;
  private writer?: ResultWriter;
  private ending?: 'result' | 'release';
  private isRemovingMark = false;

  constructor(
    private readonly gateway: StoreGateway,
    readonly call: Call,
    readonly claim: Claim,
    readonly takeover: boolean,
    private readonly claimedAt: number,
    private readonly task: Task,
    private readonly runs: Roster<Run>,
  ) {
    this.place = runs.add(this);
    this.lease = new Lease(gateway, call, claim, claimedAt, () => this.end());
    this.marks = new Marks(gateway.pauses, call.policy.maxRunTime);
  }

  get signal(): AbortSignal {
    return this.lease.signal;
  }

  /**
   * running → completed. Resolves to false if the key may now belong to another attempt, in which
   * case the caller must not hear this result: a key has one answer.
   */
  async complete(result: IdempotencyRecord): Promise<boolean> {
    const { gateway, call, claim, marks } = this;
    const record = gateway.fit(call, result);
    this.ending = 'result';
    if (this.markedDone) await this.stopWriting();
    // Again, since shutdown may have given up on the work, and must not give up on its result.
    this.task.open();
    const writer = new ResultWriter(gateway, call, claim, marks, record);
    this.writer = writer;
    const write = await this.write(writer);
    if (isFinal(write)) {
      void writer.close();
      this.end();
    } else void this.keepWriting(writer);
    return write === 'recorded' || (write === 'failed' && this.mayAnswerUnrecorded());
  }

  async markDone(): Promise<void> {
    await (this.markedDone ??= this.complete(DONE));
  }

  /** A transaction has made the move to completed. */
  endCompleted(record: IdempotencyRecord): void {
    this.ending = 'result';
    this.reportComplete(record.kind !== 'done', performance.now());
    this.end();
  }

  /** `resolve` completes a key and records no step, so only this stops an attempt that wakes after it. */
  async refuseIfCompletedElsewhere(): Promise<void> {
    const { gateway, call, claim, ending } = this;
    const { state } = this.lease;
    if (state !== 'taken' && (ending ? ending === 'result' : state === 'held')) return;
    if ((await gateway.get(call, 'running'))?.state !== 'completed') return;
    // It may be this attempt's own `completeIn`. On a completed key, a renewal only says whose it is.
    if (state !== 'taken' && (await gateway.renew(call, claim))) return;
    throw refuse.claimLost(call.policy.retryAfter);
  }

  loseLease(): void {
    this.lease.lose();
  }

  /** running → absent, or abandoned again. `status` is the one that was not cacheable. */
  async release(status?: number): Promise<void> {
    this.ending = 'release';
    this.lease.stop();
    this.task.open();
    const startedAt = performance.now();
    try {
      await this.free();
      this.end();
    } catch {
      const { pauses } = this.gateway;
      void retry(pauses, this.call.policy.maxRunTime, () => this.free()).then(() => this.end());
    }
    this.gateway.reporter.emit?.(
      this.call,
      status === undefined
        ? { type: 'release', ...this.timing(startedAt) }
        : { type: 'skip', status, ...this.timing(startedAt) },
    );
  }

  /** running → abandoned. If the store fails, the key gets there when its lease ends. */
  async abandon(): Promise<void> {
    if (this.markedDone) return this.end();
    this.ending = 'release';
    this.lease.stop();
    await this.gateway.abandon(this.call, this.claim).catch(() => undefined);
    this.gateway.reporter.emit?.(this.call, { type: 'lease-lost' });
    this.end();
  }

  /** Writes a better record over the one that this run has completed its key with. It tries once. */
  async replaceResult(record: IdempotencyRecord): Promise<void> {
    const { gateway, call, claim } = this;
    if (this.ending !== 'result' || gateway.fit(call, record) !== record) return;
    await gateway.complete(call, claim, record).catch(() => undefined);
  }

  /** Stops renewing, so that an unfinished claim lapses. */
  end(): void {
    this.lease.stop();
    this.task.close();
    this.runs.remove(this.place);
  }

  private async write(writer: ResultWriter): Promise<Write> {
    const startedAt = performance.now();
    const write = await writer.write();
    if (write === 'recorded') this.reportComplete(writer.isKept, startedAt);
    else if (write !== 'failed') this.lease.lose();
    return write;
  }

  private async keepWriting(writer: ResultWriter): Promise<void> {
    const isOver = async (): Promise<boolean> =>
      this.writer !== writer || isFinal(await this.write(writer));
    await retry(this.gateway.pauses, this.call.policy.maxRunTime, isOver);
    void writer.close();
    if (this.writer === writer) this.end();
  }

  /** The mark of `markDone` gives way to the work's real end, and must not land after it. */
  private async stopWriting(): Promise<void> {
    await this.markedDone;
    const { writer } = this;
    this.writer = undefined;
    await writer?.close();
  }

  /** While the lease holds, nobody else has the key, and the write has time to land. */
  private mayAnswerUnrecorded(): boolean {
    const { state } = this.lease;
    if (this.marks.isSet || state === 'held') return true;
    // A retry during the outage would run unprotected, which is worse than an unrecorded answer.
    return state === 'lapsed' && this.call.policy.onStoreError === 'proceed';
  }

  private reportComplete(kept: boolean, startedAt: number): void {
    this.gateway.reporter.emit?.(this.call, { type: 'complete', kept, ...this.timing(startedAt) });
  }

  private async free(): Promise<true> {
    const { gateway, call, claim } = this;
    if (this.markedDone) await this.stopWriting();
    await gateway.release(call, claim);
    // The work has failed after all, and a release leaves a completed key alone.
    if (this.markedDone && (await gateway.renew(call, claim))) {
      await this.removeMark();
    }
    this.marks.outrank(() => this.free());
    return true;
  }

  /** A delete checks no token. Of two in flight, the later could remove the next attempt's result. */
  private async removeMark(): Promise<void> {
    if (this.isRemovingMark) throw new Error('The mark is still being removed.');
    await this.gateway.delete(this.call, 'running', (answer) => {
      this.isRemovingMark = true;
      answer.finally(() => (this.isRemovingMark = false)).catch(() => undefined);
    });
  }

  private timing(storeCallAt: number): { duration: number; storeTime: number } {
    return { duration: storeCallAt - this.claimedAt, storeTime: performance.now() - storeCallAt };
  }
}

function isFinal(write: Write): boolean {
  return write === 'recorded' || write === 'refused';
}

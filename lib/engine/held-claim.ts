import type { Call } from './call.js';
import type { ClaimWriter, TryResult, WriterParts } from './claim-writer.js';
import { Lease } from './lease.js';
import type { IdempotencyRecord } from './record.js';
import type { Acquired, Claim } from './store.js';

/** A key that this instance has won. Its lease is renewed until the writer has stored how the work ended, for `maxRunTime` at most. */
export class HeldClaim {
  readonly call: Call;
  readonly claim: Claim;
  readonly lease: Lease;
  /** `crashTest` has made its process die. However the work ends, the key is left abandoned. */
  isDead = false;
  private ending?: 'completed' | 'released';
  private isReported = false;

  /** `since` is when the store was asked for the key. */
  constructor(
    private readonly parts: WriterParts,
    private readonly writer: ClaimWriter,
    readonly acquired: Acquired,
    private readonly since: number,
  ) {
    const { call, claim } = writer;
    this.call = call;
    this.claim = claim;
    this.lease = new Lease(call, parts.events, {
      since,
      renew: () => parts.store.renew(call, claim),
      onOverdue: () => this.stop(),
    });
    writer.listener = this;
    parts.shutdown.addRunning(this);
    parts.shutdown.waitFor(writer);
  }

  /**
   * Resolves after the writer's first try, to whether the caller may get this result. A key has one answer,
   * so that is false if another attempt may have the key by now. A failed write goes on in the background.
   */
  async complete(record: IdempotencyRecord): Promise<boolean> {
    const { writer, lease, call } = this;
    this.ending = 'completed';
    this.isReported = false;
    const result = await writer.set(this.parts.store.fit(call, record));
    if (result !== 'failed') return result === 'stored' || result === 'marked';
    // The write has time to land, since nobody else can take a key that is marked as done, or whose lease holds.
    if (writer.isMarkedDone || lease.state === 'held') return true;
    // A retry during the outage would run unprotected, which is worse than an answer that is not recorded.
    return lease.state === 'lapsed' && call.policy.onStoreError === 'proceed';
  }

  /** A transaction has stored the record. */
  noteCommitted(record: IdempotencyRecord): void {
    this.ending = 'completed';
    this.reportCompletion(record.kind !== 'done', performance.now());
    this.stop();
  }

  /** Writes a better record over the one that the work has ended with. */
  async replace(record: IdempotencyRecord): Promise<void> {
    const fits = this.parts.store.fit(this.call, record) === record;
    if (fits && this.ending === 'completed') await this.writer.set(record);
  }

  /** Frees the key. `status` is that of a response which is not cacheable. */
  async release(status?: number): Promise<void> {
    const sentAt = performance.now();
    await this.giveUp('released');
    const timing = this.timing(sentAt);
    this.parts.events.emit(
      this.call,
      status === undefined ? { type: 'release', ...timing } : { type: 'skip', status, ...timing },
    );
  }

  /** Makes the key abandoned, unless it has been marked as done. */
  async abandon(): Promise<void> {
    if (this.ending === 'completed') return;
    await this.giveUp('abandoned');
    this.parts.events.emit(this.call, { type: 'lease-lost' });
  }

  /** `resolve` completes a key and records no step, so only this check stops an attempt that wakes up after it. */
  async isCompletedElsewhere(): Promise<boolean> {
    const { store } = this.parts;
    const { call, claim, ending } = this;
    const { state } = this.lease;
    if (state !== 'lost' && (ending ? ending === 'completed' : state === 'held')) return false;
    if ((await store.get(call, 'running'))?.state !== 'completed') return false;
    // It may be this attempt's own `completeIn`. On a completed key, a renewal only says whose it is.
    return state === 'lost' || !(await store.renew(call, claim));
  }

  /** Stops renewing, so that an unfinished claim lapses. Shutdown no longer waits for it. */
  stop(): void {
    this.lease.stop();
    this.parts.shutdown.removeRunning(this);
    this.parts.shutdown.stopWaitingFor(this.writer);
  }

  /** For the writer, after each try. */
  onTry(result: TryResult, sentAt: number): void {
    if (result === 'contested' || result === 'lost') this.lease.lose();
    if (result === 'stored' && this.ending === 'completed') {
      this.reportCompletion(this.writer.hasStoredResult, sentAt);
    }
  }

  private async giveUp(wanted: 'released' | 'abandoned'): Promise<void> {
    this.ending = 'released';
    this.lease.stop();
    await this.writer.set(this.isDead ? 'abandoned' : wanted);
  }

  private reportCompletion(kept: boolean, sentAt: number): void {
    if (this.isReported) return;
    this.isReported = true;
    this.parts.events.emit(this.call, { type: 'complete', kept, ...this.timing(sentAt) });
  }

  private timing(sentAt: number): { duration: number; storeTime: number } {
    return { duration: sentAt - this.since, storeTime: performance.now() - sentAt };
  }
}

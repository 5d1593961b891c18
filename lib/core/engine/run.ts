import type { Call } from './call.js';
import { Lease } from './lease.js';
import { DONE, type IdempotencyRecord } from './record.js';
import type { Claim } from './store.js';
import type { StoreGateway } from './store-gateway.js';

/** `contested`: the key is not this attempt's, but it has no answer yet and may come free. */
type Write = 'recorded' | 'contested' | 'refused';

/** A won claim. Its holder ends it with `complete` or `release`. */
export class Run {
  readonly kind = 'run';
  private readonly lease: Lease;
  private markedDone?: Promise<unknown>;

  constructor(
    private readonly gateway: StoreGateway,
    readonly call: Call,
    readonly claim: Claim,
    readonly takeover: boolean,
    private readonly claimedAt: number,
    private readonly onEnd: (run: Run) => void,
  ) {
    this.lease = new Lease(gateway, call, claim, claimedAt, () => this.end());
  }

  get signal(): AbortSignal {
    return this.lease.signal;
  }

  /**
   * running → completed. Resolves to false if the key now belongs to another attempt, in which
   * case the caller must not hear this result: a key has one answer.
   */
  async complete(result: IdempotencyRecord, { mayWriteLate = true } = {}): Promise<boolean> {
    const record = this.gateway.fit(this.call, result);
    if (this.markedDone) await this.markedDone;
    const write = await this.write(record).catch(() => 'failed' as const);
    if (write === 'recorded' || write === 'refused') this.end();
    else if (!mayWriteLate) this.endAfterRetrying(() => this.free());
    else this.endAfterRetrying(async () => (await this.write(record)) !== 'contested');
    return write === 'recorded' || write === 'failed';
  }

  async markDone(): Promise<void> {
    await (this.markedDone = this.complete(DONE));
  }

  /** A transaction has made the move to completed. */
  endCompleted(record: IdempotencyRecord): void {
    this.reportComplete(record, performance.now());
    this.end();
  }

  loseLease(): void {
    this.lease.lose();
  }

  /** running → absent, or abandoned again. `status` is the one that was not cacheable. */
  async release(status?: number): Promise<void> {
    this.lease.stop();
    const startedAt = performance.now();
    try {
      await this.free();
      this.end();
    } catch {
      this.endAfterRetrying(() => this.free());
    }
    this.gateway.reporter.emit?.(
      this.call,
      status === undefined
        ? { type: 'release', ...this.timing(startedAt) }
        : { type: 'skip', status, ...this.timing(startedAt) },
    );
  }

  /** Stops renewing, so that an unfinished claim lapses. */
  end(): void {
    this.lease.stop();
    this.onEnd(this);
  }

  private async write(record: IdempotencyRecord): Promise<Write> {
    const startedAt = performance.now();
    const isHeld = await this.gateway.complete(this.call, this.claim, record);
    const write = isHeld ? 'recorded' : await this.regain(record);
    if (write !== 'recorded') {
      this.lease.lose();
      return write;
    }
    this.reportComplete(record, startedAt);
    return write;
  }

  private reportComplete(record: IdempotencyRecord, startedAt: number): void {
    const kept = record.kind !== 'done';
    this.gateway.reporter.emit?.(this.call, { type: 'complete', kept, ...this.timing(startedAt) });
  }

  /** Whoever took the key over may have failed, or may yet. This work did not, and must not rerun. */
  private async regain(record: IdempotencyRecord): Promise<Write> {
    const claim = { ...this.claim, mayTakeOver: true };
    const found = await this.gateway.claim(this.call, claim).catch(() => undefined);
    if (!found) return 'contested';
    if (found.state === 'acquired') {
      return (await this.gateway.complete(this.call, claim, record)) ? 'recorded' : 'contested';
    }
    const isOpen = found.state === 'running' && found.fingerprint === claim.fingerprint;
    return isOpen ? 'contested' : 'refused';
  }

  private async free(): Promise<true> {
    await this.gateway.release(this.call, this.claim);
    if (this.markedDone) {
      // The work has failed after all, and a release leaves a completed key alone.
      await this.markedDone;
      if (await this.gateway.renew(this.call, this.claim)) await this.gateway.delete(this.call);
    }
    return true;
  }

  private endAfterRetrying(settle: () => Promise<boolean>): void {
    void this.gateway.retry(this.call.policy.maxRunTime, settle).then(() => this.end());
  }

  private timing(storeCallAt: number): { duration: number; storeTime: number } {
    return { duration: storeCallAt - this.claimedAt, storeTime: performance.now() - storeCallAt };
  }
}

import type { Call } from './call.js';
import { refuse } from '../errors.js';
import type { Claim } from './store.js';
import type { StoreGateway } from './store-gateway.js';
import { startTimer } from '../time.js';

/** So that a renewal can fail, and the next still comes in time. */
const RENEWALS_PER_LEASE = 3;
/** After an outage, a lapsed lease must be renewed while other instances still hold back. */
const AFTER_FAILURE = 1000;

/** Keeps a claim alive, and aborts a signal once it can no longer vouch for it. */
export class Lease {
  private renewal?: NodeJS.Timeout;
  private renewalAt = 0;
  private lapse?: NodeJS.Timeout;
  private controller?: AbortController;
  private confirmedAt: number;
  private isOverdue = false;
  private isTaken = false;
  private stopped = false;

  constructor(
    private readonly gateway: StoreGateway,
    private readonly call: Call,
    private readonly claim: Claim,
    private readonly claimedAt: number,
    private readonly onOverdue: () => void,
  ) {
    this.confirmedAt = claimedAt;
    this.scheduleRenewal();
  }

  get signal(): AbortSignal {
    return (this.controller ??= new AbortController()).signal;
  }

  /** `lapsed`: the time has run out unconfirmed. `taken`: the store has said that the key is another's. */
  get state(): 'held' | 'lapsed' | 'taken' {
    if (this.isTaken) return 'taken';
    return performance.now() < this.confirmedAt + this.claim.lease ? 'held' : 'lapsed';
  }

  lose(): void {
    this.isTaken = true;
    this.abort();
  }

  stop(): void {
    this.stopped = true;
    clearTimeout(this.renewal);
    clearTimeout(this.lapse);
  }

  private abort(): void {
    if (this.signal.aborted) return;
    this.gateway.reporter.emit?.(this.call, { type: 'lease-lost' });
    this.controller?.abort(refuse.claimLost(this.call.policy.retryAfter));
  }

  private scheduleRenewal(delay = this.claim.lease / RENEWALS_PER_LEASE): void {
    clearTimeout(this.renewal);
    this.renewalAt = performance.now() + delay;
    this.renewal = startTimer(delay, () => void this.renew()).unref();
  }

  private async renew(): Promise<void> {
    const now = performance.now();
    this.isOverdue = now - this.claimedAt >= this.call.policy.maxRunTime;
    this.scheduleLapse();
    if (this.isOverdue) return;

    // Scheduled first, so that a slow answer does not put off the next renewal.
    this.scheduleRenewal();
    const held = await this.gateway.renew(this.call, this.claim).catch(() => undefined);
    if (this.stopped) return;
    if (held === undefined) {
      if (this.renewalAt - performance.now() > AFTER_FAILURE) this.scheduleRenewal(AFTER_FAILURE);
      return;
    }
    if (!held) return this.lose();
    this.confirmedAt = Math.max(this.confirmedAt, now);
    this.scheduleLapse();
  }

  private scheduleLapse(): void {
    clearTimeout(this.lapse);
    const left = this.confirmedAt + this.claim.lease - performance.now();
    this.lapse = startTimer(Math.max(0, left), () => {
      this.abort();
      if (this.isOverdue) this.onOverdue();
    }).unref();
  }
}

import { refuse } from '../errors.js';
import type { EventHub } from '../events/event-hub.js';
import { startTimer } from '../time.js';
import type { Call } from './call.js';

/** So that a renewal can fail, and the next still comes in time. */
const RENEWALS_PER_LEASE = 3;
/** After an outage, a lapsed lease must be renewed while other instances still delay their takeovers. */
const AFTER_FAILURE = 1000;

export interface LeaseOptions {
  /** When the store was asked for the key. The lease began no earlier than that. */
  readonly since: number;
  /** Resolves to whether the key is still ours. */
  renew(): Promise<boolean>;
  /** The work has outlasted `maxRunTime`, and its last lease has run out. */
  onOverdue(): void;
}

/** Keeps a claim alive, and aborts a signal once the key may belong to another attempt. */
export class Lease {
  /** The refusal to give, once the key may belong to another attempt. */
  loss?: Error;
  private listeners?: Set<(loss: Error) => void>;
  private renewalTimer?: NodeJS.Timeout;
  private renewalAt = 0;
  private lapseTimer?: NodeJS.Timeout;
  private controller?: AbortController;
  private signOfLife?: Promise<unknown>;
  private confirmedAt: number;
  private isOverdue = false;
  private isLost = false;
  private isStopped = false;

  constructor(
    private readonly call: Call,
    private readonly events: EventHub,
    private readonly options: LeaseOptions,
  ) {
    this.confirmedAt = options.since;
    this.scheduleRenewal();
  }

  get process(): string {
    return this.call.origin.process;
  }

  /** A signal is slow to make, so only code that needs one should ask. The library has `onLoss`. */
  get signal(): AbortSignal {
    this.controller ??= new AbortController();
    if (this.loss) this.controller.abort(this.loss);
    return this.controller.signal;
  }

  /** Calls `listener` when `loss` is set. Gives a function that removes it. */
  onLoss(listener: (loss: Error) => void): () => void {
    const listeners = (this.listeners ??= new Set()).add(listener);
    return () => listeners.delete(listener);
  }

  throwIfLost(): void {
    if (this.loss) throw this.loss;
  }

  /** `lapsed`: the time has run out with no renewal confirmed. `lost`: the store has said that the key is another's. */
  get state(): 'held' | 'lapsed' | 'lost' {
    if (this.isLost) return 'lost';
    return performance.now() < this.confirmedAt + this.call.policy.lease ? 'held' : 'lapsed';
  }

  lose(): void {
    this.isLost = true;
    this.abort();
  }

  /** Holds renewals back until `answer` settles. If it never does, the lease runs out. */
  awaitSignOfLife(answer: Promise<unknown>): void {
    this.signOfLife = Promise.allSettled([this.signOfLife, answer]);
  }

  stop(): void {
    this.isStopped = true;
    clearTimeout(this.renewalTimer);
    clearTimeout(this.lapseTimer);
  }

  private abort(): void {
    if (this.loss) return;
    const loss = (this.loss = refuse.claimLost(this.call.policy.retryAfter));
    this.events.emit(this.call, { type: 'lease-lost' });
    this.listeners?.forEach((listener) => listener(loss));
    this.controller?.abort(loss);
  }

  private scheduleRenewal(delay = this.call.policy.lease / RENEWALS_PER_LEASE): void {
    clearTimeout(this.renewalTimer);
    this.renewalAt = performance.now() + delay;
    this.renewalTimer = startTimer(delay, () => void this.renew()).unref();
  }

  private async renew(): Promise<void> {
    const now = performance.now();
    this.isOverdue = now - this.options.since >= this.call.policy.maxRunTime;
    this.scheduleLapse();
    if (this.isOverdue) return;

    // Scheduled first, so that a slow answer does not put off the next renewal.
    this.scheduleRenewal();
    if (this.signOfLife) await this.signOfLife;
    if (this.isStopped) return;
    const isHeld = await this.options.renew().catch(() => undefined);
    if (this.isStopped) return;
    if (isHeld === undefined) {
      if (this.renewalAt - performance.now() > AFTER_FAILURE) this.scheduleRenewal(AFTER_FAILURE);
    } else if (isHeld) {
      this.confirmedAt = Math.max(this.confirmedAt, now);
      this.scheduleLapse();
    } else {
      this.lose();
    }
  }

  private scheduleLapse(): void {
    clearTimeout(this.lapseTimer);
    const left = this.confirmedAt + this.call.policy.lease - performance.now();
    this.lapseTimer = startTimer(Math.max(0, left), () => {
      this.abort();
      if (this.isOverdue) this.options.onOverdue();
    }).unref();
  }
}

import type { Call } from './call.js';
import type { StoreClient } from './store-client.js';
import { Sleeper } from '../time.js';

export interface HoldLimits {
  /** Milliseconds for which one message is held. */
  readonly time: number;
  /** Counts only those that nobody would deliver again. A broker limits its own, and would send them straight back. */
  readonly messages: number;
}

/** The messages that wait in this process for another try. */
export class MessageRetryQueue {
  private pauses = new Sleeper();
  private readonly deliveries = new Set<Promise<unknown>>();
  private lastCopies = 0;
  private storeCheck?: { readonly calls: Call[]; readonly isBack: Promise<boolean> };
  private checks = 0;
  private serverClosing?: Promise<void>;
  private isShutDown = false;

  constructor(
    private readonly store: StoreClient,
    private readonly limits: HoldLimits,
  ) {}

  get isEnded(): boolean {
    return this.pauses.isEnded;
  }

  /** Has shutdown wait for this delivery, which may be between two tries, or run with no claim. */
  track<T>(delivery: Promise<T>): Promise<T> {
    this.deliveries.add(delivery);
    return delivery.finally(() => this.deliveries.delete(delivery));
  }

  /** Repeats `tryAgain` for as long as it resolves to true and the limits allow. */
  async hold(
    isLastCopy: boolean,
    tryAgain: (isOver: () => boolean) => Promise<boolean>,
  ): Promise<void> {
    if (isLastCopy && this.lastCopies >= this.limits.messages) return;
    const end = performance.now() + this.limits.time;
    const isOver = (): boolean => this.isEnded || performance.now() >= end;
    this.lastCopies += Number(isLastCopy);
    while (!isOver() && (await tryAgain(isOver)));
    this.lastCopies -= Number(isLastCopy);
  }

  /** Resolves to false if shutdown has cut it short. */
  pause(milliseconds: number): Promise<boolean> {
    return this.pauses.sleep(milliseconds);
  }

  /** A pause that only the app's shutdown cuts short. It starts again after one server has closed. */
  async delay(...given: Parameters<Sleeper['sleep']>): Promise<boolean> {
    while (!(await this.pauses.sleep(...given))) {
      if (this.isShutDown) return false;
      await this.serverClosing;
    }
    return true;
  }

  /** Sleeper, and says whether a try is worth it. All who wait share one read, so a sick store is not flooded. */
  isStoreBack(call: Call): Promise<boolean> {
    if (!this.storeCheck) {
      const calls: Call[] = [];
      const isBack = this.checkStore(calls, call.policy.retryAfter);
      this.storeCheck = { calls, isBack: isBack.finally(() => (this.storeCheck = undefined)) };
    }
    this.storeCheck.calls.push(call);
    return this.storeCheck.isBack;
  }

  /** Gives each held message a last try, and holds no more. */
  async end(): Promise<void> {
    this.isShutDown = true;
    this.pauses.end();
    const deliveries = [...this.deliveries];
    // Shutdown asks twice, and one that outlasts the first wait is not waited for again.
    this.deliveries.clear();
    await Promise.allSettled(deliveries);
  }

  /** The same while a server waits for its handlers. It may be started again. */
  stopHoldingUntil(closing: Promise<unknown>): Promise<void> {
    this.pauses.end();
    return (this.serverClosing = closing.then(() => {
      if (!this.isShutDown && this.isEnded) this.pauses = new Sleeper();
    }));
  }

  private async checkStore(calls: Call[], pause: number): Promise<boolean> {
    if (!(await this.pauses.sleep(pause))) return false;
    // Each key in turn, since only some shards may be down.
    return this.store.get(calls[this.checks++ % calls.length] as Call).then(
      () => true,
      () => false,
    );
  }
}

import type { Call } from './call.js';
import type { StoreGateway } from './store-gateway.js';
import { Pauses } from './timers.js';

export interface HoldLimits {
  /** Milliseconds for which one message is held. */
  readonly time: number;
  readonly messages: number;
}

/** The messages that wait in this process for another try. */
export class Holds {
  private readonly pauses = new Pauses();
  private readonly held = new Set<Promise<void>>();
  private storeCheck?: { readonly calls: Call[]; readonly isBack: Promise<boolean> };
  private checks = 0;
  private isEnded = false;

  constructor(
    private readonly gateway: StoreGateway,
    private readonly limits: HoldLimits,
  ) {}

  /** Repeats `tryAgain` for as long as it resolves to true and the limits allow. */
  async hold(tryAgain: (isOver: () => boolean) => Promise<boolean>): Promise<void> {
    if (this.held.size >= this.limits.messages) return;
    const end = performance.now() + this.limits.time;
    const isOver = (): boolean => this.isEnded || performance.now() >= end;
    const repeat = async (): Promise<void> => {
      while (!isOver() && (await tryAgain(isOver)));
    };
    const holding = repeat();
    this.held.add(holding);
    await holding.finally(() => this.held.delete(holding));
  }

  async pause(milliseconds: number): Promise<void> {
    await this.pauses.take(milliseconds);
  }

  /** Pauses, and says whether a try is worth it. All who wait share one read, so a sick store is not flooded. */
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
    this.isEnded = true;
    this.pauses.end();
    await Promise.allSettled(this.held);
  }

  private async checkStore(calls: Call[], pause: number): Promise<boolean> {
    if (!(await this.pauses.take(pause))) return false;
    // Each key in turn, since only some shards may be down.
    return this.gateway.get(calls[this.checks++ % calls.length] as Call).then(
      () => true,
      () => false,
    );
  }
}

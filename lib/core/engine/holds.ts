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
  private storeCheck?: Promise<boolean>;
  private isEnded = false;

  constructor(
    private readonly gateway: StoreGateway,
    private readonly limits: HoldLimits,
  ) {}

  /** Repeats `tryAgain` for as long as it resolves to true and the limits allow. */
  async hold(tryAgain: () => Promise<boolean>): Promise<void> {
    if (this.held.size >= this.limits.messages) return;
    const end = performance.now() + this.limits.time;
    const repeat = async (): Promise<void> => {
      while (!this.isEnded && performance.now() < end && (await tryAgain()));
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
    return (this.storeCheck ??= this.checkStore(call).finally(() => (this.storeCheck = undefined)));
  }

  /** Gives each held message a last try, and holds no more. */
  async end(): Promise<void> {
    this.isEnded = true;
    this.pauses.end();
    await Promise.allSettled(this.held);
  }

  private async checkStore(call: Call): Promise<boolean> {
    if (!(await this.pauses.take(call.policy.retryAfter))) return true;
    return this.gateway.get(call).then(
      () => true,
      () => this.isEnded,
    );
  }
}

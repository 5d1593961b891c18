import type { Call } from './call.js';
import type { StoreGateway } from './store-gateway.js';
import { settlesWithin } from './timers.js';

/** How long shutdown waits for an attempt to store its result. */
const SHUTDOWN_GRACE = 10_000;

/** `no requests`: other calls are still taken, since a refused message may never come again. */
type Stage = 'open' | 'no requests' | 'no calls' | 'no runs';

/** Winds the engine down, so that whatever has started is waited for, and no claim is left behind. */
export class Shutdown {
  private stage: Stage = 'open';

  constructor(private readonly gateway: StoreGateway) {}

  /** A step belongs to an attempt that is being waited for. */
  takes({ isStep, origin: { source } }: Call): boolean {
    if (this.stage === 'open' || isStep) return true;
    return this.stage === 'no requests' && source !== 'http' && source !== 'graphql';
  }

  /** Whether a call that was taken, and has now won its key, may run. */
  starts({ isStep }: Call): boolean {
    return this.stage !== 'no runs' || isStep === true;
  }

  /** Waits for what runs now, and then for what has started meanwhile. */
  async drain(alongside: Promise<unknown>): Promise<void> {
    const { tasks } = this.gateway;
    await Promise.all([tasks.wait(SHUTDOWN_GRACE), settlesWithin(alongside, SHUTDOWN_GRACE)]);
    // Under steady traffic there would be no end.
    if (tasks.isBusy && this.stage === 'open') this.stage = 'no requests';
    await this.finish();
  }

  async close(): Promise<void> {
    if (this.stage !== 'no runs') this.stage = 'no calls';
    await this.gateway.tasks.wait(SHUTDOWN_GRACE);
    this.stage = 'no runs';
    await this.finish();
    this.gateway.pauses.end();
  }

  private async finish(): Promise<void> {
    await this.gateway.tasks.wait(SHUTDOWN_GRACE);
    await settlesWithin(this.gateway.strays.sweep(), SHUTDOWN_GRACE);
  }
}

import { AsyncLocalStorage } from 'node:async_hooks';
import type { Call, Origin } from './call.js';
import { Roster } from './roster.js';
import type { Run } from './run.js';
import type { StoreGateway } from './store-gateway.js';
import { settlesWithin } from '../time.js';

/** How long shutdown waits for an attempt to store its result. */
export const SHUTDOWN_GRACE = 10_000;

/** In order. Each stage also refuses what those before it do. */
const STAGE = { open: 0, draining: 1, noMessages: 2, noRequests: 3, noCalls: 4, noRuns: 5 };

/** A request or a message may make calls of its own, so those are taken for longer. */
const REFUSED_FROM: Record<Origin['source'], number> = {
  message: STAGE.noMessages,
  http: STAGE.noRequests,
  graphql: STAGE.noRequests,
  method: STAGE.noCalls,
  service: STAGE.noCalls,
};

/** Winds the engine down, so that whatever has started is waited for, and no claim is left behind. */
export class Shutdown {
  /** Every run that has not ended. */
  readonly runs = new Roster<Run>();
  private stage = STAGE.open;
  /** Tells a running attempt's own calls from new ones. It slows every promise, so it is off until needed. */
  private readonly inside = new AsyncLocalStorage<true>();
  private readonly traced = new WeakSet<Run>();

  constructor(private readonly gateway: StoreGateway) {}

  takes(call: Call): boolean {
    if (this.stage < REFUSED_FROM[call.origin.source]) return true;
    // Refusing these would lose work, or fail work that is half done.
    return (call.isStep || call.isLastCopy || this.mayBeNested(call)) && this.starts(call);
  }

  /** Whether a call that has won its key may run. A step belongs to an attempt that has begun. */
  starts({ isStep }: Call): boolean {
    return this.stage < STAGE.noRuns || isStep === true;
  }

  /** Only a direct call can be traced, since Nest starts a handler in a context of its own. */
  trace<T>(run: Run, work: () => T): T {
    const isWindingDown = this.stage > STAGE.open && this.stage < STAGE.noRuns;
    if (!isWindingDown || !isDirect(run.call)) return work();
    this.traced.add(run);
    return this.inside.run(true, work);
  }

  /** Waits for what runs now, and then for what has started meanwhile. */
  async drain(alongside: Promise<unknown>): Promise<void> {
    await Promise.all([this.waitAt(STAGE.draining), settlesWithin(alongside, SHUTDOWN_GRACE)]);
    this.advanceTo(STAGE.noMessages);
    // Under steady traffic there would be no end.
    if (this.gateway.tasks.isBusy) await this.waitAt(STAGE.noRequests);
    if (this.gateway.tasks.isBusy) await this.waitAt(STAGE.noCalls);
    await this.releaseStrays();
  }

  async close(alongside: Promise<unknown>): Promise<void> {
    await Promise.all([this.waitAt(STAGE.noCalls), settlesWithin(alongside, SHUTDOWN_GRACE)]);
    await this.waitAt(STAGE.noRuns);
    await this.releaseStrays();
    this.gateway.pauses.end();
    this.inside.disable();
    for (const run of this.runs) run.end();
  }

  private mayBeNested(call: Call): boolean {
    if (!isDirect(call)) return false;
    return this.inside.getStore() ?? [...this.runs].some((run) => !this.traced.has(run));
  }

  private advanceTo(stage: number): void {
    this.stage = Math.max(this.stage, stage);
  }

  private waitAt(stage: number): Promise<void> {
    this.advanceTo(stage);
    return this.gateway.tasks.wait(SHUTDOWN_GRACE);
  }

  private async releaseStrays(): Promise<void> {
    await settlesWithin(this.gateway.strays.sweep(), SHUTDOWN_GRACE);
  }
}

function isDirect({ origin }: Call): boolean {
  return REFUSED_FROM[origin.source] === STAGE.noCalls;
}

import { retry, type Sleeper } from '../time.js';
import type { Call } from './call.js';
import { isRefusal } from '../errors.js';
import type { Claim, ClaimResult } from './store.js';
import type { Tasks } from './tasks.js';

/** So few at a time that a store which has just come back still serves new calls. */
const PAGE = 16;
/** Past this many, a claim that only may have landed is left to lapse. */
const MAX_DOUBTFUL = 1000;
/** How long shutdown waits for the answer to a claim that has timed out. */
const LATE_ANSWER = 5000;

interface Stray {
  readonly key: string;
  readonly until: number;
}

/** Releases the claims that nobody is going to run. Left alone, they would look like dead attempts. */
export class Strays {
  private readonly strays = new Map<Claim, Stray>();
  private lastSweep = Promise.resolve(true);
  private isSweeping = false;

  constructor(
    private readonly release: (key: string, claim: Claim) => Promise<void>,
    private readonly pauses: Sleeper,
    private readonly tasks: Tasks,
  ) {}

  add({ storeKey, policy }: Call, claim: Claim): void {
    const until = performance.now() + Math.max(policy.maxRunTime, claim.lease);
    this.strays.set(claim, { key: storeKey, until });
    if (!this.isSweeping) void this.sweepUntilEmpty();
  }

  /** A claim that has failed may have landed, and one that has timed out may yet. */
  follow(call: Call, claim: Claim, answer: Promise<ClaimResult>, hasTimedOut: boolean): void {
    const doubt = (): void => {
      if (this.strays.size < MAX_DOUBTFUL) this.add(call, claim);
    };
    doubt();
    if (!hasTimedOut) return;

    const answered = answer.then(
      ({ state }) => (state === 'acquired' ? this.add(call, claim) : this.strays.delete(claim)),
      (error: unknown) => isRefusal(error) || doubt(),
    );
    const patience = this.pauses.sleep(LATE_ANSWER, { holdProcess: false });
    const task = this.tasks.start();
    void Promise.race([answered, patience]).then(() => task.close());
  }

  /** Resolves to false if the store fails before all are released. */
  sweep(): Promise<boolean> {
    return (this.lastSweep = this.lastSweep.then(() => this.releasePages()));
  }

  private async sweepUntilEmpty(): Promise<void> {
    this.isSweeping = true;
    const sweep = (): Promise<boolean> => this.sweep();
    while (this.strays.size > 0) {
      const isSwept = (await sweep()) || (await retry(this.pauses, Infinity, sweep));
      if (!isSwept) break;
    }
    this.isSweeping = false;
  }

  private async releasePages(): Promise<boolean> {
    while (this.strays.size > 0) {
      const page: [Claim, Stray][] = [];
      for (const entry of this.strays) if (page.push(entry) === PAGE) break;
      const released = await Promise.all(page.map((entry) => this.releaseOne(...entry)));
      if (!released.includes(true)) return false;
    }
    return true;
  }

  private async releaseOne(claim: Claim, stray: Stray): Promise<boolean> {
    this.strays.delete(claim);
    try {
      await this.release(stray.key, claim);
      return true;
    } catch {
      // To the back, so that a shard that is down does not hold up the others.
      if (performance.now() < stray.until) this.strays.set(claim, stray);
      return false;
    }
  }
}

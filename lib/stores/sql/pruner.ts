import { settlesWithin, Sleeper } from '../../time.js';

/** Milliseconds that a shutdown gives the page that is being deleted. */
const STOP_WAIT = 500;

export interface PrunedPage {
  readonly records: number;
  readonly hasMore: boolean;
}

/** Deletes a bounded number of expired rows. Once `signal` aborts it sends nothing, which would reopen the pool. */
type PrunePage = (signal?: AbortSignal) => Promise<PrunedPage>;

/** Deletes expired rows in the background. Between two pages it keeps no process alive. */
export class Pruner {
  private running?: { sleeper: Sleeper; abort: AbortController };
  private page: Promise<PrunedPage | undefined> = Promise.resolve(undefined);

  constructor(
    private readonly interval: number,
    private readonly prunePage: PrunePage,
  ) {}

  /** Begins as soon as the first claim has its answer, since a script may not live for one interval. */
  startAfter(claim: Promise<unknown>): void {
    if (this.running) return;
    const [sleeper, abort] = [new Sleeper(), new AbortController()];
    this.running = { sleeper, abort };
    const start = (): Promise<void> => this.keepPruning(sleeper, abort.signal);
    void claim.then(start, start);
  }

  async stop(): Promise<void> {
    const { running } = this;
    if (!running) return;
    this.running = undefined;
    running.sleeper.end();
    await settlesWithin(this.page, STOP_WAIT);
    running.abort.abort();
  }

  async pruneAll(): Promise<number> {
    const { records, hasMore } = await this.prunePage();
    return hasMore ? records + (await this.pruneAll()) : records;
  }

  private async keepPruning(sleeper: Sleeper, signal: AbortSignal): Promise<void> {
    while (!sleeper.isEnded) {
      // An outage is reported by the claims, and the next round catches up.
      this.page = this.prunePage(signal).catch(() => undefined);
      const pause = (await this.page)?.hasMore ? 0 : this.interval;
      await sleeper.sleep(pause, { holdProcess: false });
    }
  }
}

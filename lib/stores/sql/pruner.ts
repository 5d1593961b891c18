import { startTimer } from '../../time.js';

/** Prunes at an interval, one round at a time, and keeps no process alive. */
export class Pruner {
  private timer?: NodeJS.Timeout;

  constructor(
    private readonly interval: number,
    private readonly prune: () => Promise<unknown>,
  ) {}

  /** Does nothing if it has started. */
  start(): void {
    this.timer ??= this.schedule();
  }

  stop(): void {
    clearTimeout(this.timer);
    this.timer = undefined;
  }

  private schedule(): NodeJS.Timeout {
    const timer = startTimer(this.interval, () => {
      // An outage is reported by the claims, and the next round catches up.
      void this.prune()
        .catch(() => undefined)
        .then(() => this.timer === timer && timer.refresh());
    });
    return timer.unref();
  }
}

import { startTimer } from '../time.js';

/**
 * Says when a response has been unfinished for too long. Its key must then be marked as done, since a
 * claim that is only held lapses at `maxRunTime`, and a retry would run the handler again.
 */
export class ResponseDeadline {
  private latest: number;
  private dueAt = Infinity;
  private timer?: NodeJS.Timeout;

  constructor(
    maxRunTime: number,
    private readonly onDue: () => void,
  ) {
    this.latest = performance.now() + maxRunTime;
  }

  /** Brings the deadline forward for good. It takes effect at the next `restart`. */
  limitTo(milliseconds: number): void {
    this.latest = Math.min(this.latest, performance.now() + milliseconds);
  }

  /** The response has moved on, and may now be silent for this long. */
  restart(silence: number): void {
    const dueAt = Math.min(this.latest, performance.now() + silence);
    // A timer that fires early sets itself again, so a chunk costs no new timer.
    const needsTimer = !this.timer || dueAt < this.dueAt;
    this.dueAt = dueAt;
    if (needsTimer) this.setTimer();
  }

  stop(): void {
    clearTimeout(this.timer);
    this.timer = undefined;
  }

  private setTimer(): void {
    this.stop();
    this.timer = startTimer(Math.max(0, Math.ceil(this.dueAt - performance.now())), () => {
      this.timer = undefined;
      if (performance.now() < this.dueAt) this.setTimer();
      else this.onDue();
    }).unref();
  }
}

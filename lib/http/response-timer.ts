import { startTimer } from '../time.js';

/** Says when a response is late: it has been silent for too long, or is still unfinished at its deadline. */
export class ResponseTimer {
  private deadline: number;
  private silentAt = Infinity;
  private dueAt = Infinity;
  private handle?: NodeJS.Timeout;

  constructor(
    timeToDeadline: number,
    private readonly onLate: (isSilent: boolean) => void,
  ) {
    this.deadline = performance.now() + timeToDeadline;
  }

  /** Brings the deadline forward for good. It takes effect at the next `restart`. */
  limitTo(milliseconds: number): void {
    this.deadline = Math.min(this.deadline, performance.now() + milliseconds);
  }

  /** The response may be silent for this long from now. With `Infinity` and no deadline, the timer stops. */
  restart(silence: number, { hasDeadline }: { hasDeadline: boolean }): void {
    const before = this.dueAt;
    this.silentAt = performance.now() + silence;
    this.dueAt = hasDeadline ? Math.min(this.silentAt, this.deadline) : this.silentAt;
    // A timer that fires too early sets itself again, so a stream's chunks need no new one.
    if (this.dueAt < before || this.dueAt === Infinity) this.schedule();
  }

  private schedule(): void {
    const { dueAt } = this;
    clearTimeout(this.handle);
    if (dueAt === Infinity) return;
    this.handle = startTimer(Math.max(0, Math.ceil(dueAt - performance.now())), () => {
      if (this.dueAt > dueAt) return this.schedule();
      this.dueAt = Infinity;
      this.onLate(this.silentAt <= dueAt);
    }).unref();
  }
}

import { Roster, type Place } from './roster.js';
import { after } from './timers.js';

/** A timer later than this shows that the process stood still, not that the store was slow. */
const STALL = 100;

export class Deadline {
  place!: Place<Deadline>;
  dueAt = 0;
  isExtended = false;

  constructor(readonly expire: () => void) {}
}

/** Deadlines of one length. They fall due in the order that they were set, so one timer serves them all. */
export class Deadlines {
  private readonly pending = new Roster<Deadline>();
  private timer?: NodeJS.Timeout;

  constructor(private readonly timeout: number) {}

  /** `expire` is not called in the caller's AsyncLocalStorage, so it must run none of the app's code. */
  set(expire: () => void): Deadline {
    const deadline = new Deadline(expire);
    this.enqueue(deadline);
    this.timer ??= after(this.timeout, this.expireDue);
    return deadline;
  }

  /** False if it has expired, or been cancelled before. */
  cancel({ place }: Deadline): boolean {
    const wasPending = this.pending.remove(place);
    if (!this.pending.first) this.stopTimer();
    return wasPending;
  }

  private enqueue(deadline: Deadline): void {
    deadline.dueAt = performance.now() + this.timeout;
    deadline.place = this.pending.add(deadline);
  }

  private stopTimer(): void {
    clearTimeout(this.timer);
    this.timer = undefined;
  }

  private readonly expireDue = (): void => {
    const { pending } = this;
    const now = performance.now();
    for (let first; (first = pending.first) && first.dueAt <= now;) {
      pending.remove(first.place);
      // After a stall the answer may be waiting, unread, in the socket.
      if (now - first.dueAt > STALL && !first.isExtended) {
        first.isExtended = true;
        this.enqueue(first);
      } else first.expire();
    }
    this.stopTimer();
    if (pending.first) this.timer = after(Math.ceil(pending.first.dueAt - now), this.expireDue);
  };
}

/** Calls `expire` after `timeout`, unless the function that it returns is called first. */
export function deadline(timeout: number, expire: () => void): () => void {
  const deadlines = new Deadlines(timeout);
  const only = deadlines.set(expire);
  return () => void deadlines.cancel(only);
}

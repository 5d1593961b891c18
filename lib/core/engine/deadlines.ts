import { after } from './timers.js';

/** A timer later than this shows that the process stood still, not that the store was slow. */
const STALL = 100;

interface Waiting {
  readonly due: number;
  /** Gone once the store has answered. */
  reject?: (error: Error) => void;
  next?: Waiting;
}

/** Rejects the store calls that take too long. All have the same timeout, so they queue behind one timer. */
export class Deadlines {
  private first?: Waiting;
  private last?: Waiting;
  private timer?: NodeJS.Timeout;
  private isClosed = false;

  constructor(private readonly timeout: number) {}

  /** The call itself cannot be cancelled. */
  watch<T>(answer: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const waiting = { due: performance.now() + this.timeout, reject, next: undefined };
      answer.then(
        (value) => {
          this.remove(waiting);
          resolve(value);
        },
        (error: Error) => {
          this.remove(waiting);
          reject(error);
        },
      );
      this.add(waiting);
    });
  }

  /** From now on, no timer outlasts its calls. */
  close(): void {
    this.isClosed = true;
    if (!this.first) this.rest();
  }

  private add(waiting: Waiting): void {
    if (this.last) this.last.next = waiting;
    else this.first = waiting;
    this.last = waiting;
    this.timer = this.timer?.ref() ?? this.wakeAt(waiting.due);
  }

  private remove(waiting: Waiting): void {
    waiting.reject = undefined;
    while (this.first && !this.first.reject) {
      const { next } = this.first;
      // A dead link that the collector has promoted would keep all later ones alive.
      this.first.next = undefined;
      this.first = next;
    }
    if (!this.first) this.rest();
  }

  /** The timer is kept for the next call, since setting one costs more than a call to a store in memory. */
  private rest(): void {
    this.last = undefined;
    this.timer?.unref();
    if (!this.isClosed) return;
    clearTimeout(this.timer);
    this.timer = undefined;
  }

  private wakeAt(time: number, { mayExtend = true } = {}): NodeJS.Timeout {
    return after(Math.max(0, time - performance.now()), () => {
      const now = performance.now();
      // After a stall the answers may be waiting, unread, in the socket.
      if (mayExtend && this.first && now - this.first.due > STALL) {
        this.timer = this.wakeAt(now + this.timeout, { mayExtend: false });
        return;
      }
      while (this.first && this.first.due <= now) {
        this.first.reject?.(new Error(`The store did not answer within ${this.timeout} ms.`));
        this.remove(this.first);
      }
      this.timer = this.first && this.wakeAt(this.first.due);
    });
  }
}

import { deadline } from './timers.js';

const WIDEST = 256;
const NARROWEST = 16;
/** The window narrows four times as fast as it widens. */
const WIDENING = 0.25;
const MAX_WAITING = 50_000;

interface Waiter {
  enter(ticket: number): void;
  drop(error: Error): void;
}

/**
 * Limits the calls that queue in the store's driver, where none can be taken back. The rest wait
 * here, and are dropped unsent if their time runs out.
 */
export class CallWindow {
  private readonly waiting: Waiter[] = [];
  private width = WIDEST;
  private issued = 0;
  /** The latest ticket to have left. An earlier call that is still out is stuck, and in nobody's way. */
  private passed = 0;

  constructor(private readonly timeout: number) {}

  /** Gives a ticket, which goes back through `leave`. */
  enter(): number | Promise<number> {
    if (this.waiting.length === 0 && this.hasRoom) return ++this.issued;
    if (this.waiting.length >= MAX_WAITING) {
      throw new Error(`The store is overloaded: ${MAX_WAITING} calls are waiting for it.`);
    }
    return this.wait();
  }

  leave(ticket: number, took: number): void {
    this.passed = Math.max(this.passed, ticket);
    this.width =
      took > this.timeout / 2
        ? Math.max(NARROWEST, this.width - 1)
        : Math.min(WIDEST, this.width + WIDENING);
    while (this.waiting.length > 0 && this.hasRoom) this.waiting.shift()?.enter(++this.issued);
  }

  dropWaiting(error: Error): void {
    for (const waiter of this.waiting.splice(0)) waiter.drop(error);
  }

  private get hasRoom(): boolean {
    return this.issued - this.passed < this.width;
  }

  private wait(): Promise<number> {
    return new Promise((resolve, reject) => {
      const cancel = deadline(this.timeout, () => {
        this.waiting.splice(this.waiting.indexOf(waiter), 1);
        reject(new Error(`The store is overloaded: the call waited ${this.timeout} ms, unsent.`));
      });
      const waiter: Waiter = {
        enter: (ticket) => (cancel(), resolve(ticket)),
        drop: (error) => (cancel(), reject(error)),
      };
      this.waiting.push(waiter);
    });
  }
}

import { WaitingLine } from './waiting-line.js';

const NARROWEST = 16;
const USUAL = 256;
const MAX_WAITING = 100_000;
/** A fast answer lets in this many more calls, so that a burst is through in a few round trips. */
const MAX_WIDENING = 3;

/** A call was dropped to spare a store that works. That is no reason to run it unprotected. */
export class Overloaded extends Error {
  constructor(sign: string) {
    super(`The store is overloaded: ${sign}.`);
  }
}

/**
 * Limits the calls that queue in the store's driver, where none can be taken back, to what the store
 * answers in time. The rest wait here, and are dropped unsent if their time runs out.
 */
export class CallWindow {
  private readonly waiting: WaitingLine;
  private width = USUAL;
  private issued = 0;
  /** The latest ticket to have left. An earlier call that is still out is stuck, and in nobody's way. */
  private passed = 0;

  constructor(private readonly timeout: number) {
    this.waiting = new WaitingLine(timeout);
  }

  /** Gives a ticket, which goes back through `leave`, or nothing if the call must wait. */
  enter(): number | undefined {
    return this.waiting.size === 0 ? this.issue() : undefined;
  }

  /** Gives nothing if the call is dropped. */
  waitToEnter(): Promise<number | undefined> {
    if (this.waiting.size < MAX_WAITING) return this.waiting.join(this.issue);
    throw new Overloaded(`${MAX_WAITING} calls are waiting for it`);
  }

  leave(ticket: number, took: number): void {
    this.passed = Math.max(this.passed, ticket);
    this.width = Math.max(NARROWEST, this.width + this.changeAfter(took));
    this.waiting.advance();
  }

  dropWaiting(): void {
    this.waiting.dismissAll();
  }

  /** Aims at answers that take half of the timeout, and lets them take three quarters. */
  private changeAfter(took: number): number {
    const aim = this.timeout / 2;
    if (took > aim * 1.5) return -1;
    if (took > aim) return 0;
    if (this.waiting.size === 0) return Math.sign(USUAL - this.width);
    return Math.min(aim / took - 1, MAX_WIDENING);
  }

  private readonly issue = (): number | undefined =>
    this.issued - this.passed < this.width ? ++this.issued : undefined;
}

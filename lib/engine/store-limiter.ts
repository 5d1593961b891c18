import { isRefusal } from '../errors.js';
import { deadline } from '../time.js';
import type { StoreHealth } from './store-health.js';

/**
 * Each kind of call waits in a line of its own, so that calls which are stuck in one hold up no other.
 * `new`: work that has not begun, and may be shed. `running`: work that has. Its large results wait apart.
 * `retry`: a write that the store has not answered before. `renewal`: a lease's. That never waits, since a late
 * one could let the work run twice.
 */
export type Lane = 'new' | 'running' | 'retry' | 'renewal';

export interface StoreRequest<T> {
  readonly lane: Lane;
  readonly key: string;
  /** Set for a result, which is sent even to a store that is down: its driver delivers it on reconnecting. */
  readonly resultBytes?: number;
  /** Called when the call has waited and its turn has come, in another call's async context. It may give a reason not to send it. */
  readonly afterWaiting?: () => NotSent | undefined;
  send(): Promise<T>;
}

/** How many small calls may be in flight. */
const NARROWEST = 16;
const USUAL = 256;
/** A fast answer lets in this many more calls, so that a burst is through in a few round trips. */
const MAX_WIDENING = 3;
/**
 * Shares of the timeout. A line widens until its answers take `AIM`, which leaves room for a store that
 * slows down. It returns to the usual width unless they are `SLOW`, and narrows if they are `TOO_SLOW`.
 */
const AIM = 1 / 4;
const SLOW = 1 / 2;
const TOO_SLOW = 3 / 4;
/** A write counts as one more call for each so many bytes, up to a full window at its narrowest. */
const BYTES_PER_CALL = 64 * 1024;
/** A line is stuck if it has had no answer for this share of the timeout, while another has. */
const STUCK_SHARE = 1 / 8;
const PROBE_INTERVAL = 1000;
const MAX_WAITING = 100_000;
/** A line that has grown for this many timeouts in a row is not going to clear. Then a new call waits only one. */
const GROWTHS_OF_OVERLOAD = 2;
/** Otherwise a call waits for up to this many timeouts. */
const MAX_WAIT = 30;

/** A call that was sent and not answered in time. It may still take effect. */
export class StoreTimeout extends Error {
  /** Private, so that logging the error prints no record. */
  readonly #lateAnswer: Promise<unknown>;

  constructor(timeout: number, lateAnswer: Promise<unknown>) {
    super(`The store did not answer within ${timeout} ms.`);
    this.#lateAnswer = lateAnswer;
  }

  get lateAnswer(): Promise<unknown> {
    return this.#lateAnswer;
  }
}

/** A call that never reached the store. By itself that is no outage, and so no reason to run it unprotected. */
export class NotSent extends Error {}

export class StoreDown extends NotSent {
  constructor() {
    super('The store has stopped answering, so the call was not sent.');
  }
}

interface Ticket {
  readonly number: number;
  readonly cost: number;
  /** The cost of the calls in flight, in all lanes, once this one had joined them. */
  readonly load: number;
  /** The line's `answered` when the call was let in. */
  readonly answeredBefore: number;
}

interface Waiter {
  readonly cost: number;
  readonly since: number;
  readonly afterWaiting: StoreRequest<unknown>['afterWaiting'];
  readonly admit: (ticket: Ticket) => void;
  readonly drop: (reason: NotSent) => void;
}

/** The calls of one lane. */
class Line {
  /**
   * The load, of all lanes together, up to which it sends. Only its own answers raise this, since one
   * kind of call can overtake another in a store, and then says nothing of how long the other takes.
   */
  width = USUAL;
  /** The cost of all its calls so far. A ticket's number is this sum at the moment it was let in. */
  issued = 0;
  /** The cost of those that were answered in time. */
  answered = 0;
  /** The latest ticket to have ended. An earlier call that is still out is stuck, and in nobody's way. */
  ended = 0;
  /** When it last had an answer, or got a call after having none. */
  activeAt = 0;
  /** While the store is down, when the next call may go to see whether it is back. */
  nextProbeAt = -Infinity;
  /** When it was last empty. */
  private filledAt = 0;
  /** Those before `head` have left. To shift a long array for each would take seconds. */
  private waiters: Waiter[] = [];
  private head = 0;

  get inFlight(): number {
    return this.issued - this.ended;
  }

  get waiting(): number {
    return this.waiters.length - this.head;
  }

  get first(): Waiter | undefined {
    return this.waiters[this.head];
  }

  /** For how long it has had waiters without a break. */
  get busyFor(): number {
    return this.waiting === 0 ? 0 : performance.now() - this.filledAt;
  }

  add(waiter: Waiter): void {
    if (this.waiting === 0) this.filledAt = waiter.since;
    this.waiters.push(waiter);
  }

  removeFirst(): void {
    if (++this.head < this.waiting) return;
    this.waiters = this.waiters.slice(this.head);
    this.head = 0;
  }

  issue(cost: number, loadBefore: number): Ticket {
    if (this.inFlight === 0 && this.waiting === 0) this.activeAt = performance.now();
    this.issued += cost;
    return { number: this.issued, cost, load: loadBefore + cost, answeredBefore: this.answered };
  }

  /** After a call that was not too slow. `took` is the share of the timeout that it has used. */
  widen({ cost, load, answeredBefore }: Ticket, took: number): void {
    if (this.waiting === 0) {
      if (took <= SLOW) this.width += Math.sign(USUAL - this.width);
      return;
    }
    // The first call of a burst is fast on any store, so an answer counts only for the load that it has met.
    // It may have overtaken that load, so its own line's answers must make up half, as claims do beside results.
    const met = Math.min(load, 2 * (this.answered - answeredBefore));
    const proven = (met / took) * (this.width < USUAL ? SLOW : AIM);
    if (proven > this.width) this.width = Math.min(proven, this.width + MAX_WIDENING * cost);
  }

  narrow({ cost }: Ticket): void {
    this.width = Math.max(NARROWEST, this.width - cost);
  }
}

/**
 * Decides whether and when each call goes to the store, and gives it a deadline. Nobody can cancel a call
 * that a driver has queued. So the driver gets only what the store answers in time, and the rest wait here.
 */
export class StoreLimiter {
  /** In the order in which they get room. */
  private readonly lines = {
    running: new Line(),
    large: new Line(),
    retry: new Line(),
    new: new Line(),
    renewal: new Line(),
  };
  private waiting = 0;
  /** The line of new work as it was last measured, and how many times in a row it had grown. */
  private trend = { at: 0, length: 0, growths: 0 };

  constructor(
    private readonly timeout: number,
    private readonly health: StoreHealth,
  ) {}

  /** Whether results, steps or releases have had a line for over a timeout. */
  get hasBacklog(): boolean {
    return Math.max(this.lines.running.busyFor, this.lines.large.busyFor) > this.timeout;
  }

  /** Rejects with `NotSent`, with `StoreTimeout`, or with the store's own error. */
  async run<T>(request: StoreRequest<T>): Promise<T> {
    const { lane, resultBytes } = request;
    const cost = Math.min(1 + Math.floor((resultBytes ?? 0) / BYTES_PER_CALL), NARROWEST);
    const line = this.lines[lane === 'running' && cost > 1 ? 'large' : lane];
    const { isDown } = this.health;
    const isProbe = isDown && resultBytes === undefined;
    if (isProbe) {
      if (performance.now() < line.nextProbeAt) throw new StoreDown();
      line.nextProbeAt = performance.now() + PROBE_INTERVAL;
    }
    const mayGo = isDown || lane === 'renewal' || (line.waiting === 0 && this.hasRoom(line));
    const ticket = mayGo ? line.issue(cost, this.load) : await this.wait(line, cost, request);

    const sentAt = performance.now();
    const { running } = this.lines;
    const runningBefore = running.issued;
    try {
      const answer = await this.sendInTime(request);
      line.answered += cost;
      line.activeAt = performance.now();
      // The store answers this, and none of the running work before it, as when one shard is silent.
      if (line.activeAt - running.activeAt > this.timeout * STUCK_SHARE) {
        running.ended = Math.max(running.ended, runningBefore);
      }
      return answer;
    } finally {
      if (isProbe) line.nextProbeAt = -Infinity;
      line.ended = Math.max(line.ended, ticket.number);
      const took = (performance.now() - sentAt) / this.timeout;
      if (took > TOO_SLOW) Object.values(this.lines).forEach((each) => each.narrow(ticket));
      else line.widen(ticket, took);
      if (this.waiting > 0) this.advanceAll();
    }
  }

  private sendInTime<T>(request: StoreRequest<T>): Promise<T> {
    const { health, timeout } = this;
    const { answers } = health;
    return new Promise((resolve, reject) => {
      const answer = Promise.resolve(request.send());
      const cancel = deadline(timeout, () => {
        health.noteTimeout(request.key, answers);
        reject(new StoreTimeout(timeout, answer));
      });
      const succeed = (value: T): void => {
        cancel();
        health.noteAnswer();
        resolve(value);
      };
      const fail = (error: Error): void => {
        cancel();
        if (isRefusal(error)) health.noteAnswer();
        // A store that rejects only renewals has kept no result from being written.
        else if (request.lane !== 'renewal') health.noteFailure();
        reject(error);
      };
      answer.then(succeed, fail);
    });
  }

  private get load(): number {
    const { running, large, retry, new: fresh } = this.lines;
    return running.inFlight + large.inFlight + retry.inFlight + fresh.inFlight;
  }

  /** New work gives way to work that has begun. Each line always has a little room, since the others' calls may be stuck. */
  private hasRoom(line: Line): boolean {
    const { running, large, new: fresh } = this.lines;
    const givesWay = line === fresh && running.waiting + large.waiting > 0;
    return line.inFlight < NARROWEST || (!givesWay && this.load < line.width);
  }

  private wait(line: Line, cost: number, { afterWaiting }: StoreRequest<unknown>): Promise<Ticket> {
    if (line === this.lines.new) {
      if (line.waiting >= MAX_WAITING) throw overloaded(`${MAX_WAITING} calls are waiting for it`);
      // Every line begins by growing, so the first measure is only what the next is compared with.
      if (line.waiting === 0) this.trend = { at: performance.now(), length: Infinity, growths: 0 };
    }
    return new Promise((admit, drop) => {
      this.waiting++;
      line.add({ cost, since: performance.now(), afterWaiting, admit, drop });
    });
  }

  /** Runs whenever a call ends, which each does within a timeout. So a waiter needs no timer. */
  private advanceAll(): void {
    // A burst makes a long line that then shrinks, and all of it is served. Overload makes one that keeps growing.
    const { trend } = this;
    const length = this.lines.new.waiting;
    const at = performance.now();
    if (!this.isOverloaded && at - trend.at >= this.timeout) {
      this.trend = { at, length, growths: length > trend.length ? trend.growths + 1 : 0 };
    }
    for (const line of Object.values(this.lines)) this.advance(line);
  }

  /** It stays so until the line has emptied. */
  private get isOverloaded(): boolean {
    return this.trend.growths >= GROWTHS_OF_OVERLOAD;
  }

  private advance(line: Line): void {
    const longest = this.timeout * (line === this.lines.new && this.isOverloaded ? 1 : MAX_WAIT);
    const now = performance.now();
    for (let waiter = line.first; waiter; waiter = line.first) {
      let reason: NotSent | undefined;
      if (this.health.isDown) reason = new StoreDown();
      else if (now - waiter.since > longest) {
        reason = overloaded(`the call waited ${longest} ms, unsent`);
      } else if (this.hasRoom(line)) reason = waiter.afterWaiting?.();
      else break;

      if (reason) waiter.drop(reason);
      else waiter.admit(line.issue(waiter.cost, this.load));
      line.removeFirst();
      this.waiting--;
    }
  }
}

function overloaded(sign: string): NotSent {
  return new NotSent(`The store is overloaded: ${sign}.`);
}

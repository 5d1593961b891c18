import { isRefusal } from '../errors.js';
import { deadline } from '../time.js';
import type { StoreHealth } from './store-health.js';

/**
 * Each kind of call waits in a line of its own, so that calls which are stuck in one hold up no other.
 * `new`: work that has not begun, and may be shed. `step`: the claim of a step, which may not.
 * `running`: work that holds its key. Its large results wait apart. `retry`: a write that the store has not
 * answered before. `renewal`: a lease's. That never waits, since a late one could let the work run twice.
 */
export type Lane = 'new' | 'step' | 'running' | 'retry' | 'renewal';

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
/** Shares of the timeout. A queue in the driver may add `AIM` to a call, which leaves room for a store that slows down. */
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
    super(
      `The store did not answer within ${timeout} ms (storeTimeout). ` +
        'Check the store, the network and the size of its connection pool.',
    );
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
    super(
      'The store has stopped answering, so the call was not sent. Calls resume when it is back.',
    );
  }
}

interface Ticket {
  readonly number: number;
  /** The cost of the calls in flight once this one had joined them: in all lines, and in its own. */
  readonly load: number;
  readonly ownLoad: number;
}

interface Waiter {
  readonly cost: number;
  readonly since: number;
  readonly afterWaiting: StoreRequest<unknown>['afterWaiting'];
  readonly admit: (ticket: Ticket) => void;
  readonly drop: (reason: NotSent) => void;
}

/** How much may be in flight. It follows how long the calls take, as a share of the timeout. */
class Window {
  width = USUAL;
  /** Since calls began to wait. That much is distance, and no queue. */
  private fastest = Infinity;

  /** After a call that has met `load`. `demand` is what is in flight now, if more calls are waiting. */
  adapt(took: number, cost: number, load: number, demand?: number): void {
    this.fastest = demand === undefined || took > TOO_SLOW ? took : Math.min(this.fastest, took);
    if (took > TOO_SLOW) {
      this.width = Math.max(NARROWEST, this.width - cost);
    } else if (demand === undefined) {
      if (took <= SLOW) this.width += Math.sign(USUAL - this.width);
    } else if (demand >= this.width) {
      // The first call of a burst is fast on any store. So an answer counts only for the load that it met.
      const proven = (load / took) * Math.min(this.fastest + AIM, SLOW);
      if (proven > this.width) this.width = Math.min(proven, this.width + MAX_WIDENING * cost);
    }
  }
}

/** The calls of one lane. */
class Line {
  /** One kind of call can overtake another in a store. Its fast answers must not let in more of the slow kind. */
  readonly window = new Window();
  /** The cost of all its calls so far. A ticket's number is this sum at the moment it was let in. */
  issued = 0;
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

  /** The store has answered a later call, and none of these `since`, as when one shard is silent. */
  passIfStuck(upTo: number, since: number): void {
    if (this.activeAt < since) this.ended = Math.max(this.ended, upTo);
  }

  issue(cost: number, loadBefore: number): Ticket {
    if (this.inFlight === 0 && this.waiting === 0) this.activeAt = performance.now();
    this.issued += cost;
    return { number: this.issued, load: loadBefore + cost, ownLoad: this.inFlight };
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
    step: new Line(),
    new: new Line(),
    renewal: new Line(),
  };
  private readonly window = new Window();
  private waiting = 0;
  /** The line of new work as it was last measured, and how many times in a row it had grown. */
  private trend = { at: 0, length: 0, growths: 0 };

  constructor(
    private readonly timeout: number,
    private readonly health: StoreHealth,
  ) {}

  /** Whether results, steps or releases have had a line for over a timeout. */
  get hasBacklog(): boolean {
    const { running, large, step } = this.lines;
    return Math.max(running.busyFor, large.busyFor, step.busyFor) > this.timeout;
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
    const { running, step } = this.lines;
    const [runningBefore, stepBefore] = [running.issued, step.issued];
    try {
      const answer = await this.sendInTime(request);
      line.activeAt = performance.now();
      const longAgo = line.activeAt - this.timeout * STUCK_SHARE;
      running.passIfStuck(runningBefore, longAgo);
      step.passIfStuck(stepBefore, longAgo);
      return answer;
    } finally {
      if (isProbe) line.nextProbeAt = -Infinity;
      const took = (performance.now() - sentAt) / this.timeout;
      this.window.adapt(took, cost, ticket.load, this.waiting > 0 ? this.load : undefined);
      line.window.adapt(took, cost, ticket.ownLoad, line.waiting > 0 ? line.inFlight : undefined);
      line.ended = Math.max(line.ended, ticket.number);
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
    const { running, large, retry, step, new: fresh } = this.lines;
    return running.inFlight + large.inFlight + retry.inFlight + step.inFlight + fresh.inFlight;
  }

  /** A call needs room in the shared window and in its line's. Each line always has a little room, since the others' calls may be stuck. */
  private hasRoom(line: Line): boolean {
    const { running, step, new: fresh } = this.lines;
    const begun = running.first ?? step.first;
    // One call may have many steps, so even a little new work could keep the rest from ever ending.
    if (line === fresh && begun && performance.now() - begun.since > this.timeout) {
      return line.inFlight === 0;
    }
    if (line.inFlight < NARROWEST) return true;
    // Each claim leads to a result, so more of them would only lengthen that line.
    if (running.waiting > 0 && (line === fresh || line === step)) return false;
    return this.load < this.window.width && line.inFlight < line.window.width;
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
        reason = overloaded(`the call waited ${longest} ms and was never sent`);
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
  return new NotSent(
    `The store is overloaded: ${sign}. Give it more capacity or connections, or limit the traffic.`,
  );
}

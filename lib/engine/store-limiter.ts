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
  /** Called if the call had to wait, just before it is sent. It may throw `NotSent`. */
  readonly afterWaiting?: () => void;
  send(): Promise<T>;
}

/** How many small calls may be in flight. */
const NARROWEST = 16;
const USUAL = 256;
/** A fast answer lets in this many more calls, so that a burst is through in a few round trips. */
const MAX_WIDENING = 3;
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
  /** The cost of the calls in flight once this one had joined them. */
  readonly load: number;
}

interface Waiter {
  readonly cost: number;
  readonly since: number;
  readonly admit: (ticket: Ticket) => void;
  readonly drop: (reason: NotSent) => void;
}

/** The calls of one lane. */
class Line {
  readonly waiting: Waiter[] = [];
  /** The cost of all its calls so far. A ticket's number is this sum at the moment it was let in. */
  issued = 0;
  /** The latest ticket to have ended. An earlier call that is still out is stuck, and in nobody's way. */
  ended = 0;
  /** When it last had an answer, or got a call after having none. */
  activeAt = 0;
  /** While the store is down, when the next call may go to see whether it is back. */
  nextProbeAt = -Infinity;

  get inFlight(): number {
    return Math.max(0, this.issued - this.ended);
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
  private width = USUAL;
  /** The line of new work as it was last measured, and how many times in a row it had grown. */
  private trend = { at: 0, length: 0, growths: 0 };

  constructor(
    private readonly timeout: number,
    private readonly health: StoreHealth,
  ) {}

  /** Whether results, steps or releases are waiting their turn. */
  get hasWaitingWork(): boolean {
    return this.lines.running.waiting.length + this.lines.large.waiting.length > 0;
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
    const mayGo = isDown || lane === 'renewal' || (line.waiting.length === 0 && this.hasRoom(line));
    const ticket = mayGo ? this.issue(line, cost) : await this.wait(line, cost);

    try {
      if (!mayGo) request.afterWaiting?.();
    } catch (error) {
      // It gives its ticket back, and says nothing of the store.
      line.issued -= cost;
      this.advanceAll();
      throw error;
    }

    const sentAt = performance.now();
    const { running } = this.lines;
    const runningBefore = running.issued;
    try {
      const answer = await this.sendInTime(request);
      line.activeAt = performance.now();
      // The store answers this, and none of the running work before it, as when one shard is silent.
      if (line.activeAt - running.activeAt > this.timeout * STUCK_SHARE) {
        running.ended = Math.max(running.ended, runningBefore);
      }
      return answer;
    } finally {
      if (isProbe) line.nextProbeAt = -Infinity;
      line.ended = Math.min(Math.max(line.ended, ticket.number), line.issued);
      this.adaptWidth(performance.now() - sentAt, cost, ticket.load);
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

  /** The lanes share the width. Each always has a little room, since the others' calls may be stuck. */
  private hasRoom(line: Line): boolean {
    return line.inFlight < NARROWEST || this.load < this.width;
  }

  private issue(line: Line, cost: number): Ticket {
    if (line.inFlight === 0 && line.waiting.length === 0) line.activeAt = performance.now();
    line.issued += cost;
    return { number: line.issued, load: this.load };
  }

  /** Aims at answers that take half of the timeout, and lets them take three quarters. */
  private adaptWidth(took: number, cost: number, load: number): void {
    const aim = this.timeout / 2;
    if (took > aim * 1.5) {
      this.width = Math.max(NARROWEST, this.width - cost);
    } else if (this.waiting > 0) {
      // The first call of a burst is fast on any store. So an answer counts only for the load that it met.
      const proven = (load * aim) / took;
      if (proven > this.width) this.width = Math.min(proven, this.width + MAX_WIDENING * cost);
    } else if (took <= aim) {
      this.width += Math.sign(USUAL - this.width);
    }
  }

  private wait(line: Line, cost: number): Promise<Ticket> {
    const { length } = line.waiting;
    if (line === this.lines.new) {
      if (length >= MAX_WAITING) throw overloaded(`${MAX_WAITING} calls are waiting for it`);
      if (length === 0) this.trend = { at: performance.now(), length, growths: 0 };
    }
    return new Promise((admit, drop) => {
      this.waiting++;
      line.waiting.push({ cost, since: performance.now(), admit, drop });
    });
  }

  /** Runs whenever a call ends, which each does within a timeout. So a waiter needs no timer. */
  private advanceAll(): void {
    // A burst makes a long line that then shrinks, and all of it is served. Overload makes one that keeps growing.
    const { trend } = this;
    const { length } = this.lines.new.waiting;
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
    let count = 0;
    for (const { cost, since, admit, drop } of line.waiting) {
      if (this.health.isDown) drop(new StoreDown());
      else if (now - since > longest) drop(overloaded(`the call waited ${longest} ms, unsent`));
      else if (this.hasRoom(line)) admit(this.issue(line, cost));
      else break;
      count++;
    }
    line.waiting.splice(0, count);
    this.waiting -= count;
  }
}

function overloaded(sign: string): NotSent {
  return new NotSent(`The store is overloaded: ${sign}.`);
}

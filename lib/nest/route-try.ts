import type { ExecutionContext } from '@nestjs/common';
import type { Observer, Subscriber } from 'rxjs';
import type { Attempt } from '../engine/attempt.js';
import type { Call, Origin } from '../engine/call.js';
import type { Execution } from '../engine/execution.js';
import type { MaybeAsync } from '../maybe-async.js';
import type { RequestDriver } from '../http/serve-request.js';
import { isTimeoutStatus } from '../http/outcome.js';
import type { ProtectedRequest } from '../http/protected-request.js';
import { isGone } from '../http/response/connection.js';
import { isFailing } from '../http/response/detach.js';
import type { HttpReplay } from '../http/response/replay.js';
import type { ResponseAdapter } from '../http/response/response-adapter.js';
import { isIntercepted } from './app-interceptors.js';
import type { StartHandler } from './handler-entry.js';
import { endingOf } from './http-exception.js';

/** What the tries of one request share. */
export interface Tries {
  readonly context: ExecutionContext;
  readonly origin: Origin;
  readonly response: ResponseAdapter;
  attempt?: Attempt;
  holder?: ProtectedRequest;
  hasHandlerStarted: boolean;
  wasAnsweredEarly: boolean;
  beginTry(): MaybeAsync<Call | undefined>;
  relayTo(outside: Subscriber<unknown>): Observer<unknown>;
  replay(replay: HttpReplay, chain: Subscriber<unknown>): void;
  fail(error: unknown, chain: Subscriber<unknown>): void;
  toException(error: unknown): unknown;
}

/** One try at the handler. Once it holds the key, it stays subscribed when the interceptors above unsubscribe. */
export class RouteTry implements RequestDriver, Observer<unknown> {
  private attempt?: Attempt;
  private holder!: ProtectedRequest;
  private last: unknown;
  private earlierStatus = 0;

  constructor(
    private readonly driver: Tries,
    private readonly start: StartHandler,
    private readonly chain: Subscriber<unknown>,
  ) {}

  get context(): ExecutionContext {
    return this.driver.context;
  }

  origin(): Origin {
    return this.driver.origin;
  }

  call(): MaybeAsync<Call | undefined> {
    const call = this.driver.beginTry();
    this.earlierStatus = this.driver.response.raw.statusCode;
    return call;
  }

  isWaiting(): boolean {
    const {
      response: { raw },
      holder,
    } = this.driver;
    // While an earlier try is about, a new status is its handler's.
    return !this.chain.closed && !isFailing(raw, holder ? raw.statusCode : this.earlierStatus);
  }

  /** The interceptors above must still end, since one may hold a transaction. */
  giveUp(): void {
    if (this.chain.closed) return;
    this.driver.wasAnsweredEarly = true;
    this.chain.error(new Error('The request was answered early, so its handler has not run.'));
  }

  runHandler(execution: Execution, holder?: ProtectedRequest): void {
    const { driver, chain } = this;
    driver.attempt = this.attempt = execution.attempt;
    if (!holder) return chain.add(this.start(execution).subscribe(driver.relayTo(chain)));
    driver.holder = this.holder = holder;
    driver.hasHandlerStarted = false;
    chain.add(() => holder.callerStoppedWaiting());
    this.start(execution).subscribe(this);
  }

  replay(replay: HttpReplay): void {
    this.driver.replay(replay, this.chain);
  }

  fail(error: unknown): void {
    // Another try may hold the key by now.
    if (!this.chain.closed) this.driver.fail(error, this.chain);
  }

  onFinished(): void {
    const { driver } = this;
    // An interceptor may have tried again since.
    if (driver.attempt === this.attempt) driver.holder = driver.attempt = undefined;
  }

  hasOpenInterceptors(): boolean {
    return isIntercepted(this.context);
  }

  hasHandlerStarted(): boolean {
    return this.driver.hasHandlerStarted;
  }

  mayBeTimeout(status: number): boolean {
    return isTimeoutStatus(status);
  }

  // What the handler gives.

  next(value: unknown): void {
    this.last = value;
  }

  error(error: unknown): void {
    const { driver } = this;
    const hungUp = isGone(driver.response.raw);
    this.holder.handlerThrew(
      error,
      driver.hasHandlerStarted ? endingOf(error, hungUp) : { kind: 'notCounted' },
    );
    this.chain.error(driver.toException(error));
  }

  complete(): void {
    const { last, driver } = this;
    // `return res.status(500).send()` returns no value of the handler's own.
    const pending = this.holder.handlerReturned(driver.response.wraps(last) ? undefined : last);
    if (pending) void pending.then(() => this.emit());
    else this.emit();
  }

  private emit(): void {
    this.chain.next(this.last);
    this.chain.complete();
  }
}

import type { OutgoingHttpHeaders } from 'node:http';
import { HttpException, type CallHandler, type ExecutionContext } from '@nestjs/common';
import { Observable, type Observer, type Subscriber } from 'rxjs';
import type { Attempt } from '../engine/attempt.js';
import type { Call, Origin } from '../engine/call.js';
import type { ResponseRecord } from '../engine/record.js';
import { isRefusal } from '../errors.js';
import type { MaybeAsync } from '../maybe-async.js';
import type { ProtectedRequest } from '../http/protected-request.js';
import { serveRequest } from '../http/serve-request.js';
import {
  getRequestState,
  setRequestState,
  type RequestState,
} from '../http/request/request-state.js';
import type { HttpRequest } from '../http/request/request.js';
import { discardUploads } from '../http/request/uploads.js';
import { removeRefusalHeaders } from '../http/response/problem.js';
import type { HttpReplay } from '../http/response/replay.js';
import type { ResponseAdapter } from '../http/response/response-adapter.js';
import type { Route } from '../http/route.js';
import { awaitPromises, failureOf, whileIntercepted } from './app-interceptors.js';
import type { Handler } from './discovery/handler.js';
import { starterOf } from './handler-entry.js';
import { IdempotencyHttpException, toHttpException } from './http-exception.js';
import { HandleLater } from './internals/handle-later.js';
import { refusals } from './refusals.js';
import { replayResponse } from './replay-response.js';
import { RouteTry, type Tries } from './route-try.js';

/** An interceptor may try again after each, without end. */
const MAX_REPLAY_ERRORS = 20;

type ReplayPast = (record: ResponseRecord, inner: Subscriber<unknown>) => void;

/**
 * Drives a request's lifecycle from Nest's interceptors. The key is claimed inside all the others,
 * where uploads are parsed and no timeout hides the handler's end. A recorded response is replayed
 * from the global interceptor, so that those between the two see no result.
 */
export class RouteDriver implements RequestState, Tries {
  attempt?: Attempt;
  isReplay = false;
  /** The try that holds the key. */
  holder?: ProtectedRequest;
  /** Set by the method's wrapper, once the pipes have passed. */
  hasHandlerStarted = false;
  /** By timeout middleware, before the handler could start. */
  wasAnsweredEarly = false;
  /** The client has the recorded bytes, so nothing may write to the response again. */
  hasSentReplay = false;
  private readonly request: HttpRequest;
  private readonly earlierHeaders: OutgoingHttpHeaders;
  private readonly routeStatus: number;
  private readonly startedAt = Date.now();
  /** Kept for an interceptor's retry, since the handler may have changed the request by then. */
  private call?: MaybeAsync<Call | undefined>;
  private isWatched = false;
  /** Set if there are interceptors between the global one and the innermost. */
  private replayPast?: ReplayPast;
  private hasRefusalHead = false;
  private replayErrors = 0;

  constructor(
    readonly context: ExecutionContext,
    private readonly handler: Pick<Handler, 'member' | 'origin' | 'usesTransactions'>,
    readonly route: Route,
    readonly response: ResponseAdapter,
    private readonly makeCall: () => MaybeAsync<Call | undefined>,
  ) {
    this.request = context.getArgByIndex(0);
    this.earlierHeaders = response.headers();
    this.routeStatus = response.raw.statusCode;
    setRequestState(this.request, this);
  }

  get origin(): Origin {
    return this.handler.origin;
  }

  static of(request: object): RouteDriver | undefined {
    const protection = getRequestState(request);
    return protection instanceof RouteDriver ? protection : undefined;
  }

  /** For the global interceptor. `isWatched` says whether interceptors outside it will read the result. */
  outside(
    next: CallHandler,
    { isInnermost, isWatched }: Record<'isInnermost' | 'isWatched', boolean>,
  ): Observable<unknown> {
    this.isWatched = isWatched;
    this.hasSentReplay = false;
    if (isInnermost) return this.claim(next);
    const later = new HandleLater(next);
    return new Observable((outside) => {
      const replayPast: ReplayPast = (record, inner) => {
        this.hasSentReplay = true;
        replayResponse(this.response, record, outside, isWatched);
        // Not while Fastify's hooks hold the head, which the interceptors in between could still change.
        const end = (): unknown =>
          this.response.raw.headersSent || outside.closed
            ? this.endReplayed(inner)
            : setTimeout(end, 1);
        end();
      };
      this.replayPast = replayPast;
      const results = whileIntercepted(this.context, later.handle().pipe(awaitPromises()));
      const subscription = results.subscribe(this.relayTo(outside));
      return () => void (this.hasSentReplay || subscription.unsubscribe());
    });
  }

  /** For the innermost interceptor. Another route that the request reaches by `next()` runs under this claim. */
  inside(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    if (!this.replayPast || context !== this.context) return next.handle();
    return this.claim(next);
  }

  /** Each subscription is one try. */
  private claim(next: CallHandler): Observable<unknown> {
    const start = starterOf(this.handler, next);
    return new Observable((chain) => {
      // An interceptor in between has tried again after the error that ended it.
      if (this.hasSentReplay) return this.endReplayed(chain);
      if (this.wasAnsweredEarly) return chain.complete();
      const { route, response, earlierHeaders } = this;
      serveRequest(route, response, earlierHeaders, new RouteTry(this, start, chain));
    });
  }

  /** An interceptor that has opened a transaction closes it only on a result or an error, and it gets no result. */
  private endReplayed(chain: Subscriber<unknown>): void {
    if (++this.replayErrors > MAX_REPLAY_ERRORS) return chain.complete();
    chain.error(new Error('The request was answered from its record, so its handler has not run.'));
  }

  beginTry(): MaybeAsync<Call | undefined> {
    refusals.delete(this.context);
    if (this.hasRefusalHead && !this.response.raw.headersSent) {
      this.hasRefusalHead = false;
      this.response.raw.statusCode = this.routeStatus;
      removeRefusalHeaders(this.response, this.earlierHeaders);
    }
    return this.holder?.beforeRetry().then(() => this.call) ?? (this.call = this.nextCall());
  }

  /** A selector that has thrown is asked again. A refusal stands, since the body may be gone by now. */
  private nextCall(): MaybeAsync<Call | undefined> {
    if (!this.call) return this.makeCall();
    return Promise.resolve(this.call).catch((error: unknown) => {
      if (isRefusal(error)) throw error;
      return this.makeCall();
    });
  }

  relayTo(outside: Subscriber<unknown>): Observer<unknown> {
    const unlessRefused = (succeed: () => void): void => {
      if (this.hasSentReplay) return;
      const refusal = refusals.get(this.context);
      if (refusal) outside.error(refusal);
      else succeed();
    };
    return {
      next: (value) => {
        this.holder?.callerStoppedWaiting();
        unlessRefused(() => outside.next(value));
      },
      error: (error: unknown) => {
        if (this.hasSentReplay) return;
        this.holder?.callerStoppedWaiting(failureOf(error));
        outside.error(this.toException(error));
      },
      complete: () => unlessRefused(() => outside.complete()),
    };
  }

  replay(replay: HttpReplay, chain: Subscriber<unknown>): void {
    this.isReplay = true;
    discardUploads(this.request, this.startedAt);
    if (replay.kind === 'response') {
      if (this.replayPast) return this.replayPast(replay, chain);
      this.hasSentReplay = true;
      return replayResponse(this.response, replay, chain, this.isWatched);
    }
    if (replay.kind === 'error') {
      return chain.error(new HttpException(replay.value as string, this.response.raw.statusCode));
    }
    // Nest sends nothing for a @Res() handler.
    const ownsResponse = this.route.style === 'manualResponse';
    if (ownsResponse) this.response.sendValue(replay.value);
    chain.next(ownsResponse ? undefined : replay.value);
    chain.complete();
  }

  fail(error: unknown, chain: Subscriber<unknown>): void {
    discardUploads(this.request, this.startedAt);
    // What a filter writes next is no answer of an earlier try's handler.
    this.holder?.callerStoppedWaiting('error');
    chain.error(this.toException(error, { isShared: this.holder !== undefined }));
  }

  toException(error: unknown, { isShared = false } = {}): unknown {
    const { response, route } = this;
    const exception = toHttpException(error, response, route.documentationUrl, { isShared });
    if (exception !== error && exception instanceof IdempotencyHttpException) {
      refusals.set(this.context, exception);
      this.hasRefusalHead ||= !isShared;
    }
    return exception;
  }
}

import type { OutgoingHttpHeaders } from 'node:http';
import { HttpException, type CallHandler, type ExecutionContext } from '@nestjs/common';
import type { ApplicationConfig } from '@nestjs/core';
import { Observable, type Observer, type Subscriber } from 'rxjs';
import type { Attempt } from '../engine/attempt.js';
import type { Call } from '../engine/call.js';
import type { ResponseRecord } from '../engine/record.js';
import { isRefusal } from '../errors.js';
import { isTimeoutStatus } from '../http/outcome.js';
import type { ProtectedRequest } from '../http/protected-request.js';
import type { HttpRequest } from '../http/request/request.js';
import {
  buildRequestCall,
  type RequestCallOptions,
  type Routing,
} from '../http/request/request-call.js';
import {
  getRequestState,
  setRequestState,
  type RequestState,
} from '../http/request/request-state.js';
import { discardUploads } from '../http/request/uploads.js';
import { isGone, onceClosed } from '../http/response/connection.js';
import { isFailing } from '../http/response/detach.js';
import { removeRefusal } from '../http/response/problem.js';
import type { HttpReplay } from '../http/response/replay.js';
import type { ResponseAdapter } from '../http/response/response-adapter.js';
import type { Route } from '../http/route.js';
import { serveRequest, type RequestDriver } from '../http/serve-request.js';
import { startTimer } from '../time.js';
import { awaitPromises } from './app-interceptors.js';
import type { Handler } from './discovery/handler.js';
import {
  classifyFailure,
  classifyHandlerError,
  IdempotencyHttpException,
  toHttpException,
} from './exceptions.js';
import { versionOf } from './internals/container.js';
import { captureAsyncContext } from './internals/execution-context.js';
import type { Invocation } from './invocation.js';
import { deferHandler, endKeyless, type StartHandler } from './method-entry.js';

/** An interceptor that retries gets this many errors after a replay. Only a try with no error ends an endless retry. */
const MAX_REPLAY_ERRORS = 20;
/** How long an answer that has only set its status gets to be sent. */
const EARLY_ANSWER_WAIT = 5000;

/**
 * Connects one request's interceptors to its lifecycle. The key is claimed inside all the app's interceptors,
 * and a recorded response is replayed from the global one, so that those between the two see no result.
 *
 * One of them may retry. Each try has its own `chain`, which takes its result to the interceptors above.
 */
export class RouteDriver implements RequestState {
  attempt?: Attempt;
  isReplay = false;
  /** The latest try that has won the key. */
  holder?: ProtectedRequest;
  /** The client has the recorded bytes, so nothing may write to the response again. */
  hasSentReplay = false;
  private readonly request: HttpRequest;
  private readonly earlierHeaders: OutgoingHttpHeaders;
  private readonly routeStatus: number;
  private readonly startedAt = Date.now();
  /** Kept for a retry, since the handler may have changed the request by then. */
  private call?: Promise<Call | undefined>;
  /** Takes the global interceptor's result. Set only if there are interceptors between that one and the claim. */
  private outside?: Subscriber<unknown>;
  /** Interceptors outside the global one will read the result of a replay. */
  private hasOuterInterceptors = false;
  /** The holder's pipes have passed. */
  private hasHandlerStarted = false;
  /** By timeout middleware, before the handler could start. */
  private wasAnsweredEarly = false;
  private hasRefusalHead = false;
  private replayErrors = 0;

  constructor(
    readonly context: ExecutionContext,
    private readonly invocation: Invocation,
    readonly route: Route,
    private readonly response: ResponseAdapter,
    private readonly buildCall: () => Promise<Call | undefined>,
  ) {
    this.request = context.getArgByIndex(0);
    this.earlierHeaders = response.headers();
    this.routeStatus = response.raw.statusCode;
    setRequestState(this.request, this);
  }

  static find(request: object): RouteDriver | undefined {
    const state = getRequestState(request);
    return state instanceof RouteDriver ? state : undefined;
  }

  /** For the global interceptor. It is told where the route has other interceptors. */
  intercept(next: CallHandler, others: { outer: boolean; inner: boolean }): Observable<unknown> {
    this.hasOuterInterceptors = others.outer;
    this.hasSentReplay = false;
    if (!others.inner) return this.claim(next);
    const inThisContext = captureAsyncContext();
    return new Observable((outside) => {
      this.outside = outside;
      const subscription = this.invocation
        .trackInterceptors(() => awaitPromises(inThisContext(() => next.handle())))
        .subscribe(this.relayTo(outside));
      return () => {
        // After a replay, the interceptors in between have yet to be ended.
        if (!this.hasSentReplay) subscription.unsubscribe();
      };
    });
  }

  /** Whether the global interceptor of this very route has left the claim to the innermost one. */
  claimsInside(context: ExecutionContext): boolean {
    return context === this.context && this.outside !== undefined;
  }

  /** Each subscription is one try. */
  claim(next: CallHandler): Observable<unknown> {
    const start = deferHandler(this.invocation.handler, next);
    return new Observable((chain) => {
      // In these two cases an interceptor has tried again after the error that was to end it.
      if (this.hasSentReplay) return this.endAfterReplay(chain);
      if (this.wasAnsweredEarly) return chain.complete();
      serveRequest(this.route, this.response, this.earlierHeaders, this.createTry(start, chain));
    });
  }

  /** For the method's wrapper. */
  noteHandlerStarted(): void {
    this.hasHandlerStarted = true;
  }

  private createTry(start: StartHandler, chain: Subscriber<unknown>): RequestDriver {
    const { raw } = this.response;
    let attempt: Attempt | undefined;
    let statusAtStart = 0;
    return {
      context: this.context,
      origin: () => this.invocation.handler.origin,
      call: () => {
        const call = this.beginTry();
        statusAtStart = raw.statusCode;
        return call;
      },
      // While an earlier try holds the key, a new status is its handler's, and not a timeout's.
      isWaiting: () =>
        !chain.closed && !isFailing(raw, this.holder ? raw.statusCode : statusAtStart),
      giveUp: () => this.giveUp(chain),
      runHandler: (execution, holder) => {
        this.attempt = attempt = execution.attempt;
        if (!holder) {
          const isManual = this.route.style === 'manualResponse';
          const results = isManual ? start(execution) : endKeyless(execution, start(execution));
          return chain.add(results.subscribe(this.relayTo(chain)));
        }
        this.holder = holder;
        this.hasHandlerStarted = false;
        // The handler's end must be seen even if the interceptors above unsubscribe.
        chain.add(() => holder.callerStoppedWaiting());
        start(execution).subscribe(this.reportTo(holder, chain));
      },
      replay: (replay) => this.replay(replay, chain),
      fail: (error) => this.fail(error, chain),
      onFinished: () => {
        // An interceptor may have tried again since.
        if (this.attempt === attempt) this.holder = this.attempt = undefined;
        this.letGoOfCall();
      },
      hasOpenInterceptors: () => this.invocation.hasOpenInterceptors,
      hasHandlerStarted: () => this.hasHandlerStarted,
      mayBeTimeout: isTimeoutStatus,
    };
  }

  /** Clears what an earlier try has left, and gives the call. On a first try the selectors run at once. */
  private beginTry(): Promise<Call | undefined> {
    this.invocation.beginTry();
    if (this.hasRefusalHead) {
      this.hasRefusalHead = false;
      removeRefusal(this.response, this.routeStatus, this.earlierHeaders);
    }
    if (this.holder) return this.holder.beforeRetry().then(() => this.call);
    if (!this.call) return (this.call = this.buildCall());
    // A selector that has thrown is asked again. A refusal stands, since the body may be gone by now.
    return (this.call = this.call.catch((error: unknown) => {
      if (isRefusal(error)) throw error;
      return this.buildCall();
    }));
  }

  /**
   * For a request that is answered, and that no interceptor can try again. Node's request lives until a full garbage
   * collection, and with it this driver and all that its call holds.
   */
  private letGoOfCall(): void {
    if (!this.holder && !this.hasOuterInterceptors && !this.outside) this.call = undefined;
  }

  /** Tells the lifecycle how the handler has ended, and then the interceptors. */
  private reportTo(holder: ProtectedRequest, chain: Subscriber<unknown>): Observer<unknown> {
    let result: unknown;
    const emit = (): void => {
      chain.next(result);
      chain.complete();
    };
    return {
      next: (value) => (result = value),
      error: (error: unknown) => {
        // A pipe's error says nothing of the work.
        const ending = this.hasHandlerStarted
          ? classifyHandlerError(error, isGone(this.response.raw))
          : ({ kind: 'notCounted' } as const);
        holder.handlerThrew(error, ending);
        chain.error(this.toException(error));
      },
      complete: () => {
        // `return res.status(500).send()` returns no value of the handler's own.
        const pending = holder.handlerReturned(this.response.wraps(result) ? undefined : result);
        if (pending) void pending.then(emit);
        else emit();
      },
    };
  }

  /** Passes on what the app's interceptors give, or a handler with no key. A refusal that they swallow stands. */
  private relayTo(subscriber: Subscriber<unknown>): Observer<unknown> {
    const unlessRefused = (succeed: () => void): void => {
      if (this.hasSentReplay) return;
      if (this.invocation.refusal) subscriber.error(this.invocation.refusal);
      else succeed();
    };
    return {
      next: (value) => {
        this.holder?.callerStoppedWaiting();
        unlessRefused(() => subscriber.next(value));
      },
      error: (error: unknown) => {
        if (this.hasSentReplay) return;
        this.holder?.callerStoppedWaiting(classifyFailure(error));
        subscriber.error(this.toException(error));
      },
      complete: () => unlessRefused(() => subscriber.complete()),
    };
  }

  private replay(replay: HttpReplay, chain: Subscriber<unknown>): void {
    this.isReplay = true;
    this.letGoOfCall();
    discardUploads(this.request, this.startedAt);
    if (replay.kind === 'response') {
      this.sendRecord(replay, this.outside ?? chain);
      if (this.outside) this.endOnceHeadIsSent(chain, this.outside);
    } else if (replay.kind === 'error') {
      chain.error(new HttpException(replay.value as string, this.response.raw.statusCode));
    } else {
      // Nest sends nothing for a @Res() handler.
      const isManual = this.route.style === 'manualResponse';
      if (isManual) this.response.sendValue(replay.value);
      chain.next(isManual ? undefined : replay.value);
      chain.complete();
    }
  }

  /** Sends the recorded bytes. Nest still expects a result, so it gets one once the response can be muted. */
  private sendRecord(record: ResponseRecord, outside: Subscriber<unknown>): void {
    const { response, hasOuterInterceptors } = this;
    const finish = (): void => {
      if (outside.closed) return;
      response.mute();
      const body = hasOuterInterceptors ? parseBody(record) : undefined;
      if (hasOuterInterceptors && record.threw) {
        return outside.error(new HttpException(body as string, record.head.status));
      }
      outside.next(body);
      outside.complete();
    };
    this.hasSentReplay = true;
    response.send(record);
    // Compression and Fastify's hooks may still be at work, and an interceptor could disturb them.
    const { raw } = response;
    if (isGone(raw) || (raw.writableEnded && !hasOuterInterceptors)) finish();
    else onceClosed(raw.on('finish', finish), finish);
  }

  /** While Fastify's hooks hold the head, the interceptors in between could still change it. */
  private endOnceHeadIsSent(chain: Subscriber<unknown>, outside: Subscriber<unknown>): void {
    if (this.response.raw.headersSent || outside.closed) this.endAfterReplay(chain);
    else setTimeout(() => this.endOnceHeadIsSent(chain, outside), 1);
  }

  /** An interceptor that has opened a transaction closes it only on a result or an error, and it gets no result. */
  private endAfterReplay(chain: Subscriber<unknown>): void {
    if (++this.replayErrors > MAX_REPLAY_ERRORS) return chain.complete();
    chain.error(
      new Error(
        'The request was answered with a replay, so its handler has not run. This error only ends the interceptors, ' +
          'and the client does not see it. An interceptor can recognise it with isReplay(context).',
      ),
    );
  }

  /** The interceptors above must still end, since one may hold a transaction. */
  private giveUp(chain: Subscriber<unknown>): void {
    if (chain.closed) return;
    this.wasAnsweredEarly = true;
    const { raw } = this.response;
    const end = (): void => {
      clearTimeout(limit);
      if (raw.writableFinished) this.response.mute();
      chain.error(
        new Error(
          'The request was answered early, as by timeout middleware, so its handler has not run.',
        ),
      );
    };
    // Not before that answer has gone out, or the exception filter would send another in its place.
    const limit = startTimer(EARLY_ANSWER_WAIT, end).unref();
    if (raw.writableFinished || isGone(raw)) end();
    else onceClosed(raw.on('finish', end), end);
  }

  private fail(error: unknown, chain: Subscriber<unknown>): void {
    // This try was given up, and another may hold the key by now.
    if (chain.closed) return;
    discardUploads(this.request, this.startedAt);
    // What a filter writes next is no answer of an earlier try's handler.
    this.holder?.callerStoppedWaiting('error');
    chain.error(this.toException(error, { isShared: this.holder !== undefined }));
  }

  private toException(error: unknown, { isShared = false } = {}): unknown {
    const { response, route } = this;
    const exception = toHttpException(error, response, route.documentationUrl, { isShared });
    if (exception !== error && exception instanceof IdempotencyHttpException) {
      this.invocation.noteRefusal(exception);
      this.hasRefusalHead ||= !isShared;
    }
    return exception;
  }
}

/** Reduces a request to a call, with what Nest's router knows of it. */
export function buildRouteCall(
  handler: Handler,
  context: ExecutionContext,
  application: ApplicationConfig,
  { headerKey, pause }: Omit<RequestCallOptions, 'routing'>,
): Promise<Call | undefined> {
  const request = context.getArgByIndex<HttpRequest & { hostname: string }>(0);
  const routing = (): Routing => ({
    host: handler.isHostBound ? request.hostname : undefined,
    version: versionOf(application, request),
  });
  return buildRequestCall(handler, [request, context], { headerKey, routing, pause });
}

function parseBody({ head, body }: ResponseRecord): unknown {
  if (body.length === 0) return undefined;
  const type = String(head.headers['content-type']);
  if (!type.includes('json')) return type.startsWith('text/') ? body.toString() : body;
  try {
    return JSON.parse(body.toString());
  } catch {
    return body;
  }
}

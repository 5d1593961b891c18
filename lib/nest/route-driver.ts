import type { OutgoingHttpHeaders } from 'node:http';
import { HttpException, type CallHandler, type ExecutionContext } from '@nestjs/common';
import { Observable, type Observer, type Subscriber } from 'rxjs';
import type { Attempt } from '../core/engine/attempt.js';
import type { Call } from '../core/engine/call.js';
import type { ResponseRecord } from '../core/engine/record.js';
import { ProtectedRequest } from '../http/protected-request.js';
import { protectionOf, setProtection, type Protection } from '../http/request/protection.js';
import type { HttpRequest } from '../http/request/request.js';
import { discardUploads } from '../http/request/uploads.js';
import { isGone } from '../http/response/detach.js';
import { withdrawRefusal } from '../http/response/problem.js';
import type { Replay } from '../http/response/replay.js';
import type { ResponseAdapter } from '../http/response/response-adapter.js';
import type { Route } from '../http/route.js';
import type { Handler } from './discovery/handler.js';
import { starterOf } from './handler-entry.js';
import { endingOf, IdempotencyHttpException, toHttpException } from './http-exception.js';
import { handleLater } from './internals/handle-later.js';
import { refusals } from './refusals.js';
import { replayResponse } from './replay-response.js';

/** What timeout middleware answers. */
const TIMEOUT_STATUSES = new Set([408, 503, 504]);

/**
 * Drives a request's lifecycle from Nest's interceptors. The key is claimed inside all the others,
 * where uploads are parsed and no timeout hides the handler's end. A recorded response is replayed
 * from the global interceptor, so that those between the two see no result.
 */
export class RouteDriver implements Protection {
  attempt?: Attempt;
  isReplay = false;
  private readonly request: HttpRequest;
  private readonly earlierHeaders: OutgoingHttpHeaders;
  private readonly routeStatus: number;
  private readonly startedAt = Date.now();
  /** Kept for an interceptor's retry, since the handler may have changed the request by then. */
  private call?: Call | Promise<Call>;
  /** The try that holds the key. */
  private holder?: ProtectedRequest;
  private awaitsInner = false;
  private hasHandlerStarted = false;
  private replayResponse?: (record: ResponseRecord, inner: Subscriber<unknown>) => void;
  private hasSentReplay = false;
  private isInsideTransaction = false;

  constructor(
    readonly context: ExecutionContext,
    private readonly handler: Pick<Handler, 'member' | 'usesTransactions'>,
    private readonly route: Route,
    private readonly response: ResponseAdapter,
    private readonly makeCall: () => Call | Promise<Call> | undefined,
  ) {
    this.request = context.getArgByIndex(0);
    this.earlierHeaders = response.headers();
    this.routeStatus = response.raw.statusCode;
    setProtection(this.request, this);
  }

  static of(request: object): RouteDriver | undefined {
    const protection = protectionOf(request);
    return protection instanceof RouteDriver ? protection : undefined;
  }

  /** For the global interceptor. `isWatched` says whether interceptors outside it will read the result. */
  outside(
    next: CallHandler,
    { isInnermost, isWatched }: Record<'isInnermost' | 'isWatched', boolean>,
  ): Observable<unknown> {
    this.awaitsInner = !isInnermost;
    this.hasSentReplay = false;
    const chain = isInnermost ? this.claim(next) : handleLater()(() => next.handle());
    return new Observable((outside) => {
      const subscription = chain.subscribe(this.relayTo(outside));
      this.replayResponse = (record, inner): void => {
        this.hasSentReplay = true;
        replayResponse(this.response, record, outside, isWatched);
        // The interceptors in between get no result, but must still end. One that has opened a
        // transaction rolls it back on an error only, and one that awaits a promise needs an end.
        if (this.isInsideTransaction) return inner.error(replayedError());
        subscription.unsubscribe();
        inner.complete();
      };
      return () => void (this.hasSentReplay || subscription.unsubscribe());
    });
  }

  /** For the innermost interceptor. Another route that the request reaches by `next()` runs under this claim. */
  inside(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    return this.awaitsInner && context === this.context ? this.claim(next) : next.handle();
  }

  /** Each subscription is one try. */
  private claim(next: CallHandler): Observable<unknown> {
    const start = starterOf(this.handler, next);
    this.isInsideTransaction =
      this.awaitsInner &&
      this.handler.usesTransactions &&
      this.route.executor.isInTransaction(this.context);
    return new Observable((chain) => {
      // An interceptor in between has tried again after the error that ended it.
      if (this.hasSentReplay) return chain.complete();
      new ProtectedRequest(this.route, this.response, this.earlierHeaders, {
        context: this.context,
        call: () => this.beginTry(),
        isWaiting: () => !chain.closed,
        runHandler: (attempt, holder) => {
          this.attempt = attempt;
          if (holder) start(attempt).subscribe(this.follow(holder, chain));
          else chain.add(start(attempt).subscribe(this.relayTo(chain)));
        },
        replay: (replay) => this.replay(replay, chain),
        fail: (error) => {
          discardUploads(this.request, this.startedAt);
          chain.error(this.toException(error));
        },
        hasHandlerStarted: () => this.hasHandlerStarted,
        mayBeTimeout: (status) => TIMEOUT_STATUSES.has(status),
      });
    });
  }

  /** For the method's wrapper, once the pipes have passed. */
  handlerStarted(): void {
    this.hasHandlerStarted = true;
  }

  private beginTry(): Call | undefined | Promise<Call | undefined> {
    if (refusals.delete(this.context) && !this.response.raw.headersSent) {
      this.response.raw.statusCode = this.routeStatus;
      withdrawRefusal(this.response, this.earlierHeaders);
    }
    return this.holder?.beforeRetry().then(() => this.call) ?? (this.call ??= this.makeCall());
  }

  /** Stays subscribed to the handler when the interceptors above unsubscribe. */
  private follow(holder: ProtectedRequest, chain: Subscriber<unknown>): Observer<unknown> {
    this.holder = holder;
    this.hasHandlerStarted = false;
    chain.add(() => holder.callerStoppedWaiting());
    let last: unknown;
    return {
      next: (value) => (last = value),
      error: (error: unknown) => {
        const hungUp = isGone(this.response.raw);
        holder.handlerThrew(
          this.hasHandlerStarted ? endingOf(error, hungUp) : { kind: 'withdrawn' },
        );
        chain.error(this.toException(error));
      },
      complete: () => {
        // `return res.status(500).send()` returns no value of the handler's own.
        const pending = holder.handlerReturned(this.response.wraps(last) ? undefined : last);
        const emit = (): void => {
          chain.next(last);
          chain.complete();
        };
        if (pending) void pending.then(emit);
        else emit();
      },
    };
  }

  private relayTo(outside: Subscriber<unknown>): Observer<unknown> {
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
        this.holder?.callerStoppedWaiting({ failed: true });
        outside.error(this.toException(error));
      },
      complete: () => unlessRefused(() => outside.complete()),
    };
  }

  private replay(replay: Replay, chain: Subscriber<unknown>): void {
    this.isReplay = true;
    discardUploads(this.request, this.startedAt);
    if (replay.kind === 'response') return this.replayResponse?.(replay, chain);
    if (replay.kind === 'error') {
      return chain.error(new HttpException(replay.value as string, this.response.raw.statusCode));
    }
    // Nest sends nothing for a @Res() handler.
    const ownsResponse = this.route.style === 'owns';
    if (ownsResponse) this.response.sendValue(replay.value);
    chain.next(ownsResponse ? undefined : replay.value);
    chain.complete();
  }

  private toException(error: unknown): unknown {
    const exception = toHttpException(error, this.response, this.route.documentationUrl);
    if (exception !== error && exception instanceof IdempotencyHttpException) {
      refusals.set(this.context, exception);
    }
    return exception;
  }
}

function replayedError(): Error {
  return new Error('The request was answered from its record, so its handler has not run.');
}

import type { OutgoingHttpHeaders } from 'node:http';
import {
  HttpException,
  type CallHandler,
  type ExecutionContext,
  type VersioningOptions,
} from '@nestjs/common';
import { Observable, type Observer, type Subscriber } from 'rxjs';
import { findInstance } from '../core/codecs/instances.js';
import { CallAttempt, type Attempt } from '../core/engine/attempt.js';
import type { Call } from '../core/engine/call.js';
import { refuse } from '../core/errors.js';
import type { KeptRecord, ResponseRecord } from '../core/engine/record.js';
import type { Run } from '../core/engine/run.js';
import type { Handler } from '../core/identity/selectors.js';
import { handleLater } from './internals/handle-later.js';
import { forHttp, replayResponse } from './http-exception.js';
import { applyHead, type ResponseAdapter } from '../http/response/response-adapter.js';
import { IdempotencyHttpException } from '../http/response/problem.js';
import type { HttpRequest } from '../http/request/request.js';
import { callOfRequest } from '../http/request/request-call.js';
import { RouteRun } from '../http/protected-request.js';
import { discardUploads } from '../http/request/uploads.js';

const EXCHANGE = Symbol('idempotency exchange');
type Carrier = { [EXCHANGE]?: Exchange } | undefined;

/**
 * One request to a protected route. It is claimed inside all other interceptors, where uploads
 * are parsed and no timeout hides the handler's end. A recorded response is replayed from the
 * global interceptor, so those between the two see no result.
 */
export class Exchange {
  attempt?: Attempt;
  routeRun?: RouteRun;
  isReplay = false;
  private readonly earlierHeaders: OutgoingHttpHeaders;
  private readonly request: HttpRequest;
  private readonly startedAt = Date.now();
  private isDirect = false;
  private call?: Call;
  private refusal?: { exception: IdempotencyHttpException; routeStatus: number };
  private replay?: (record: ResponseRecord) => void;

  constructor(
    private readonly handler: Handler,
    private readonly context: ExecutionContext,
    private readonly outlet: ResponseAdapter,
    private readonly headerKey: string | undefined,
    private readonly versioning: VersioningOptions | undefined,
  ) {
    this.earlierHeaders = outlet.headers();
    this.request = context.getArgByIndex(0);
    (this.request as NonNullable<Carrier>)[EXCHANGE] = this;
  }

  static of(request: unknown): Exchange | undefined {
    return (request as Carrier)?.[EXCHANGE];
  }

  /** For an interceptor further out that tries again. Another route, reached by `next()`, gets nothing. */
  reopen(context: ExecutionContext): Exchange | undefined {
    if (context !== this.context) return undefined;
    return this;
  }

  /** For the global interceptor. It is `direct` if no other lies between it and the handler. */
  intercept(next: CallHandler, isOutermost: boolean, isDirect: boolean): Observable<unknown> {
    this.isDirect = isDirect;
    // An outer interceptor's AsyncLocalStorage must reach the handler.
    const chain = isDirect && isOutermost ? undefined : handleLater(next);

    return new Observable((outside) => {
      if (isDirect) {
        this.replay = (record): void => replayResponse(this.outlet, record, outside, !isOutermost);
        return this.claim(chain ? { handle: () => chain } : next, outside);
      }
      const subscription = chain?.subscribe(this.relayTo(outside));
      this.replay = (record): void => {
        subscription?.unsubscribe();
        replayResponse(this.outlet, record, outside, !isOutermost);
      };
      return subscription;
    });
  }

  /** For the innermost interceptor. A route that this one reaches by `next()` runs under the same claim. */
  claimInside(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    if (this.isDirect || context !== this.context) return next.handle();
    const result = handleLater(next);
    return new Observable((chain) => this.claim({ handle: () => result }, chain));
  }

  private relayTo(outside: Subscriber<unknown>): Observer<unknown> {
    return {
      next: (value) => {
        if (this.refusal) return outside.error(this.refusal.exception);
        this.routeRun?.letGo();
        outside.next(value);
      },
      error: (error: unknown) => {
        this.routeRun?.chainFailed();
        outside.error(this.forHttp(error));
      },
      complete: () => (this.refusal ? outside.error(this.refusal.exception) : outside.complete()),
    };
  }

  private claim(next: CallHandler, chain: Subscriber<unknown>): void {
    this.withdrawRefusal();
    this.admit(next, chain).catch((error: unknown) => {
      discardUploads(this.request, this.startedAt);
      chain.error(this.forHttp(error));
    });
  }

  private async admit(next: CallHandler, chain: Subscriber<unknown>): Promise<void> {
    if (this.routeRun) await this.routeRun.yieldToRetry();
    const pending =
      this.call ?? callOfRequest(this.handler, this.context, this.headerKey, this.versioning);
    const call = (this.call = pending instanceof Promise ? await pending : pending);
    const admission = call && (await this.handler.runtime.executor.engine.admit(call));

    if (chain.closed) {
      if (admission?.kind === 'run') await admission.release();
    } else if (!call || !admission) {
      this.attempt = new CallAttempt(call);
      chain.add(next.handle().subscribe(this.relayTo(chain)));
    } else if (admission.kind === 'run') {
      next.handle().subscribe(this.follow(admission, chain));
    } else {
      this.answerFrom(call, admission, chain);
    }
  }

  /** Stays subscribed to the handler when the chain above lets go. */
  private follow(run: Run, chain: Subscriber<unknown>): Observer<unknown> {
    const routeRun = (this.routeRun = new RouteRun(
      this.handler,
      run,
      this.outlet,
      this.earlierHeaders,
    ));
    this.attempt = this.handler.runtime.executor.attemptFor(run, (value) =>
      routeRun.valueRecord(value),
    );
    chain.add(() => routeRun.letGo());
    let last: unknown;
    return {
      next: (value) => (last = value),
      error: (error: unknown) => {
        routeRun.threw(error);
        chain.error(this.forHttp(error));
      },
      complete: () => {
        routeRun.returned(last);
        chain.next(last);
        chain.complete();
      },
    };
  }

  private answerFrom(call: Call, record: KeptRecord, chain: Subscriber<unknown>): void {
    const { runtime, settings, response } = this.handler;
    const ownsResponse = response === 'owns';
    if (record.kind === 'response') {
      this.markReplay();
      return this.replay?.(record);
    }

    const value = runtime.executor.values.decode(
      call,
      record,
      record.threw ? undefined : settings.type,
    );
    // On a @Res() route no serializer stands between a value and the client.
    if (ownsResponse && findInstance(value, () => true)) throw refuse.resultUnavailable();
    if (record.head) applyHead(this.outlet, record.head);
    this.markReplay();
    if (record.threw) {
      return chain.error(new HttpException(value as string, this.outlet.raw.statusCode));
    }
    if (ownsResponse) this.outlet.sendValue(value);
    chain.next(ownsResponse ? undefined : value);
    chain.complete();
  }

  private forHttp(error: unknown): unknown {
    const routeStatus = this.outlet.raw.statusCode;
    const exception = forHttp(this.handler.runtime, this.outlet, error);
    if (exception !== error && exception instanceof IdempotencyHttpException) {
      this.refusal = { exception, routeStatus };
    }
    return exception;
  }

  /** An interceptor tries again after a refusal. */
  private withdrawRefusal(): void {
    if (this.refusal && !this.outlet.raw.headersSent) {
      this.outlet.raw.statusCode = this.refusal.routeStatus;
      for (const name of ['Retry-After', 'Link']) {
        const earlier = this.earlierHeaders[name.toLowerCase()];
        if (earlier === undefined) this.outlet.removeHeader(name);
        else this.outlet.setHeader(name, earlier);
      }
    }
    this.refusal = undefined;
  }

  private markReplay(): void {
    this.isReplay = true;
    this.outlet.setHeader(this.handler.runtime.configuration.replayHeader, 'true');
    discardUploads(this.request, this.startedAt);
  }
}

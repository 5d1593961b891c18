import type { OutgoingHttpHeaders } from 'node:http';
import { HttpException, type CallHandler, type ExecutionContext } from '@nestjs/common';
import { Observable, type Observer, type Subscriber, type Subscription } from 'rxjs';
import { findInstance } from '../codecs/instances.js';
import { CallAttempt, type Attempt } from '../engine/attempt.js';
import type { Call } from '../engine/call.js';
import { refuse } from '../engine/errors.js';
import type { KeptRecord, ResponseRecord } from '../engine/record.js';
import type { Run } from '../engine/run.js';
import type { Handler } from '../handlers/handler.js';
import { forHttp, replayResponse } from './answers.js';
import { applyHead, type Outlet } from './outlet.js';
import type { HttpRequest } from './request.js';
import { callOfRequest } from './route-call.js';
import { RouteRun } from './route-run.js';
import { discardUploads } from './uploads.js';

const EXCHANGE = Symbol('idempotency exchange');
type Carrier = { [EXCHANGE]?: Exchange } | undefined;

/**
 * One request to a protected route. The global interceptor calls `surround`, and the innermost
 * one `claim`: there uploads are parsed, and no timeout hides the handler's end. A recorded
 * response is replayed from the outer of the two, so the interceptors between see no result.
 */
export class Exchange {
  attempt?: Attempt;
  routeRun?: RouteRun;
  isReplay = false;
  private readonly earlierHeaders: OutgoingHttpHeaders;
  private readonly request: HttpRequest;
  private readonly startedAt = Date.now();
  private call?: Call;
  private replay?: (record: ResponseRecord) => void;

  constructor(
    private readonly handler: Handler,
    private readonly context: ExecutionContext,
    private readonly outlet: Outlet,
    private readonly headerKey: string | undefined,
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
    if (!this.outlet.raw.headersSent) this.outlet.removeHeader('Retry-After');
    return this;
  }

  surround(chain: Observable<unknown>, hasOuterInterceptors: boolean): Observable<unknown> {
    return new Observable((outside) => {
      const subscription: Subscription = chain.subscribe({
        next: (value) => {
          this.routeRun?.letGo();
          outside.next(value);
        },
        error: (error: unknown) => {
          this.routeRun?.chainFailed();
          outside.error(forHttp(this.outlet, error));
        },
        complete: () => outside.complete(),
      });
      this.replay = (record): void => {
        subscription.unsubscribe();
        replayResponse(this.outlet, record, outside, hasOuterInterceptors);
      };
      return subscription;
    });
  }

  claim(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    // Called now, so that the handler keeps the app's AsyncLocalStorage.
    const result = next.handle();
    // A route that this one passed the request on to, with `next()`, runs under the same claim.
    if (context !== this.context) return result;
    return new Observable((chain) => {
      this.admit(result, chain).catch((error: unknown) => {
        discardUploads(this.request, this.startedAt);
        chain.error(forHttp(this.outlet, error));
      });
    });
  }

  private async admit(result: Observable<unknown>, chain: Subscriber<unknown>): Promise<void> {
    if (this.routeRun) await this.routeRun.yieldToRetry();
    const pending = this.call ?? callOfRequest(this.handler, this.context, this.headerKey);
    const call = (this.call = pending instanceof Promise ? await pending : pending);
    const admission = call && (await this.handler.runtime.executor.engine.admit(call));

    if (!call || !admission) {
      this.attempt = new CallAttempt(call);
      if (!chain.closed) result.subscribe(chain);
    } else if (admission.kind !== 'run') {
      if (!chain.closed) this.answerFrom(call, admission, chain);
    } else if (chain.closed) {
      await admission.release();
    } else {
      result.subscribe(this.follow(admission, chain));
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
        chain.error(forHttp(this.outlet, error));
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
    if (record.threw)
      return chain.error(new HttpException(value as string, this.outlet.raw.statusCode));
    if (ownsResponse) this.outlet.sendValue(value);
    chain.next(ownsResponse ? undefined : value);
    chain.complete();
  }

  private markReplay(): void {
    this.isReplay = true;
    this.outlet.setHeader(this.handler.runtime.configuration.replayHeader, 'true');
    discardUploads(this.request, this.startedAt);
  }
}

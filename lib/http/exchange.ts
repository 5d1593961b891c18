import type { OutgoingHttpHeaders } from 'node:http';
import { HttpException, type CallHandler, type ExecutionContext } from '@nestjs/common';
import { Observable, type Observer, type Subscriber, type Subscription } from 'rxjs';
import { findInstance } from '../codecs/instances.js';
import { isCacheableByDefault } from '../config/settings.js';
import { CallAttempt, type Attempt } from '../engine/attempt.js';
import type { Call } from '../engine/call.js';
import { isRefusal, refuse } from '../engine/errors.js';
import type { KeptRecord, ResponseRecord } from '../engine/record.js';
import type { Run } from '../engine/run.js';
import type { Handler } from '../handlers/handler.js';
import { prepareRefusal, replaceWithRefusal, replayResponse } from './answers.js';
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
  readonly earlierHeaders: OutgoingHttpHeaders;
  attempt?: Attempt;
  routeRun?: RouteRun;
  isReplay = false;
  private readonly request: HttpRequest;
  private call?: Call;
  private replay?: (record: ResponseRecord) => void;

  constructor(
    readonly handler: Handler,
    private readonly context: ExecutionContext,
    readonly outlet: Outlet,
    private readonly headerKey: string | undefined,
  ) {
    this.earlierHeaders = outlet.headers();
    this.request = context.getArgByIndex(0);
    (this.request as NonNullable<Carrier>)[EXCHANGE] = this;
  }

  static of(request: unknown): Exchange | undefined {
    return (request as Carrier)?.[EXCHANGE];
  }

  surround(chain: Observable<unknown>, hasOuterInterceptors: boolean): Observable<unknown> {
    return new Observable((outside) => {
      const subscription: Subscription = chain.subscribe({
        next: (value) => outside.next(value),
        error: (error: unknown) =>
          outside.error(isRefusal(error) ? prepareRefusal(this.outlet, error) : error),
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
        discardUploads(this.request);
        chain.error(error);
      });
    });
  }

  isCacheable(status: number): boolean {
    const { settings, runtime, name } = this.handler;
    try {
      return settings.cacheable(status);
    } catch (error) {
      runtime.log.error(
        'cacheable',
        `cacheable threw on ${name}, so the default decided: ${String(error)}`,
      );
      return isCacheableByDefault(status);
    }
  }

  answerClaimLost(): void {
    replaceWithRefusal(
      this.outlet,
      refuse.claimLost(this.handler.settings.retryAfter),
      this.earlierHeaders,
    );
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
    const routeRun = (this.routeRun = new RouteRun(this, run));
    this.attempt = this.handler.runtime.executor.attemptFor(run, (value) =>
      routeRun.valueRecord(value),
    );
    chain.add(() => routeRun.letGo());
    let last: unknown;
    return {
      next: (value) => (last = value),
      error: (error: unknown) => {
        routeRun.threw(error);
        chain.error(error);
      },
      complete: () => {
        routeRun.returned(last);
        chain.next(last);
        chain.complete();
      },
    };
  }

  private answerFrom(call: Call, record: KeptRecord, chain: Subscriber<unknown>): void {
    const { runtime, settings, ownsResponse } = this.handler;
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
    discardUploads(this.request);
  }
}

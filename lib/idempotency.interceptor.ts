import {
  Inject,
  Injectable,
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
} from '@nestjs/common';
import { ApplicationConfig } from '@nestjs/core';
import { catchError, type Observable } from 'rxjs';
import { isRefusal } from './errors.js';
import { afterArrivals } from './http/arrivals.js';
import { createAdapter } from './http/platforms/index.js';
import { findOptionConflict, getRequestState } from './http/request/request-state.js';
import type { HttpRequest } from './http/request/request.js';
import { readHeaderKey, needsProtection } from './http/request/request-key.js';
import { readRefusal } from './messaging/transports/transport.js';
import { aroundInterceptors } from './nest/app-interceptors.js';
import type { Handler } from './nest/discovery/handler.js';
import { HandlerRegistry } from './nest/discovery/registry.js';
import { toHttpException } from './nest/http-exception.js';
import { isFirstGlobal } from './nest/internals/container.js';
import { keepPromise, promisedReplay } from './nest/promised-replays.js';
import { refusals, throwRefusal } from './nest/refusals.js';
import { buildRouteCall } from './nest/route-call.js';
import { RouteDriver } from './nest/route-driver.js';

/**
 * The global interceptor, which the module registers. Nobody binds it by hand. A test can turn
 * HTTP protection off by replacing it with `overrideProvider`.
 *
 * @example
 * ```ts
 * Test.createTestingModule({ imports: [AppModule] })
 *   .overrideProvider(IdempotencyInterceptor)
 *   .useValue({ intercept: (_context: unknown, next: CallHandler) => next.handle() });
 * ```
 */
@Injectable()
export class IdempotencyInterceptor implements NestInterceptor {
  /** @internal */
  constructor(
    @Inject(HandlerRegistry) private readonly registry: HandlerRegistry,
    @Inject(ApplicationConfig) private readonly application: ApplicationConfig,
  ) {
    registry.globalInterceptor = this;
  }

  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const isHttp = context.getType() === 'http';
    const handler = this.registry.find(context);
    const driver = isHttp && handler && this.driverFor(handler, context);
    if (driver) {
      return driver.outside(next, {
        isInnermost: this.registry.claimedGlobally.has(handler),
        isWatched: !isFirstGlobal(this.application, this),
      });
    }
    const { runtime } = this.registry;
    const isCall = !isHttp && handler && handler.origin.source !== 'method';
    // Any handler may call the service or another app, and be refused.
    return (isCall ? aroundInterceptors(handler, context, next) : next.handle()).pipe(
      catchError((error: unknown) => {
        // A message handler that passed on another app's refusal might be run again at once, and without end.
        const hasClient = ['http', 'graphql'].includes(context.getType());
        const refusal = hasClient || isRefusal(error) ? readRefusal(error) : undefined;
        if (!refusal) throw error;
        return throwRefusal(refusal, context, runtime.configuration.snapshot.documentationUrl);
      }),
    );
  }

  private driverFor(handler: Handler, context: ExecutionContext): RouteDriver | undefined {
    const [request, reply] = context.getArgs<[HttpRequest, object]>();
    const mayHaveKey = needsProtection(handler, request);
    const isPromised = promisedReplay(context, handler) !== undefined;
    // A request with no key still gets its transaction.
    if (!handler.route || !(mayHaveKey || isPromised || handler.usesTransactions)) return undefined;
    const earlier = getRequestState(request);
    // An interceptor further out tries again.
    if (earlier instanceof RouteDriver && earlier.context === context) return earlier;
    if (earlier && !isPromised) {
      // Middleware has claimed it, or another route has passed it on by `next()`.
      const conflict = findOptionConflict(earlier, handler);
      if (conflict) throw conflict;
      return undefined;
    }

    const response = createAdapter(reply);
    try {
      // Checked now, so that no upload is parsed for a request that will be refused.
      const headerKey = mayHaveKey ? readHeaderKey(handler, request) : undefined;
      const spec = { headerKey, pause: afterArrivals };
      return new RouteDriver(context, handler, handler.route, response, () =>
        keepPromise(
          context,
          handler,
          mayHaveKey ? buildRouteCall(handler, context, this.application, spec) : undefined,
        ),
      );
    } catch (error) {
      handler.route.hub.refused(error, handler.origin);
      const exception = toHttpException(error, response, handler.route.documentationUrl);
      refusals.set(context, exception as Error);
      throw exception;
    }
  }
}

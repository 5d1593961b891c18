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
import type { HttpRequest } from './http/request/request.js';
import { needsProtection, readHeaderKey } from './http/request/request-key.js';
import { findOptionConflict, getRequestState } from './http/request/request-state.js';
import { removeRefusal } from './http/response/problem.js';
import type { Route } from './http/route.js';
import { readRefusal } from './messaging/transports/transport.js';
import { aroundInterceptors } from './nest/app-interceptors.js';
import type { Handler } from './nest/discovery/handler.js';
import { HandlerRegistry } from './nest/discovery/registry.js';
import { throwRefusal, toHttpException } from './nest/exceptions.js';
import { FrontInterceptor } from './nest/interceptors.js';
import { firstGlobal } from './nest/internals/container.js';
import { Invocation } from './nest/invocation.js';
import { buildRouteCall, RouteDriver } from './nest/route-driver.js';

/**
 * The global interceptor, which the module registers. Nobody binds it by hand. A test can turn
 * HTTP protection off by replacing it with `overrideProvider`.
 *
 * It stores a route's response before the client gets the last byte. In the unusual cases:
 *
 * - A result that never became a response, as after a timeout, is stored as a value, and a replay sends
 *   it through Nest's pipeline. An error after a timeout frees the key, unless it is an `HttpException`
 *   with a `cacheable` status.
 * - A response that outgrows `maxResponseSize`, is silent for a `lease` after its handler has returned,
 *   or is unfinished at `maxRunTime` is not cut off. Its key counts as done, and retries get a 410,
 *   unless the response is finished and kept after all.
 * - What a `@Res()` handler writes after its client has hung up is recorded too. If it stops streaming
 *   there, retries get a 410.
 * - If a `@Res()` handler returns and then answers from a callback, a 408, 503 or 504 is taken for
 *   timeout middleware's, even if the callback sent it. The key then waits one `lease` for another
 *   answer, and becomes abandoned if none comes.
 * - If the handler does not run, the files that Multer wrote under random names are deleted. Those that
 *   your storage engine named stay.
 *
 * To turn off only the routes in a test, replace it with `overrideProvider`, since `overrideInterceptor` does not
 * reach a global interceptor. They then get no transactions either.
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
  /** Takes a refusal off a response, for when an interceptor further out tries again. */
  private readonly resets = new WeakMap<ExecutionContext, () => void>();

  /** @internal */
  constructor(
    @Inject(HandlerRegistry) private readonly registry: HandlerRegistry,
    @Inject(ApplicationConfig) private readonly application: ApplicationConfig,
  ) {
    registry.noteGlobalInterceptor(this);
  }

  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const handler = this.registry.find(context);
    const driver = handler?.route && this.findOrCreateDriver(handler, handler.route, context);
    if (driver) {
      return driver.intercept(next, {
        outer: firstGlobal(this.application) !== this,
        inner: this.registry.hasInnerInterceptors(handler),
      });
    }
    this.resets.get(context)?.();
    const isMessageOrMutation = handler && !handler.route && handler.origin.source !== 'method';
    const results = isMessageOrMutation
      ? aroundInterceptors(Invocation.findOrCreate(context, handler), context, next)
      : next.handle();
    return results.pipe(catchError((error: unknown) => this.rethrow(error, context)));
  }

  /** Gives nothing if this route has no work to do for the request. */
  private findOrCreateDriver(
    handler: Handler,
    route: Route,
    context: ExecutionContext,
  ): RouteDriver | undefined {
    const [request, reply] = context.getArgs<[HttpRequest, object]>();
    const mayHaveKey = needsProtection(handler, request);
    const invocation = Invocation.ofRoute(context, handler);
    const mustReplay = invocation.replayFoundByGuard !== undefined;
    // A request with no key still gets its transaction.
    if (!mayHaveKey && !mustReplay && !handler.usesTransactions) return undefined;
    const earlier = getRequestState(request);
    // An interceptor further out tries again.
    if (earlier instanceof RouteDriver && earlier.context === context) return earlier;
    if (earlier && !mustReplay) {
      // Middleware has claimed it, or another route has passed it on by `next()`.
      const conflict = findOptionConflict(earlier, handler);
      if (conflict) throw conflict;
      return undefined;
    }

    const response = createAdapter(reply);
    try {
      // Checked now, so that no upload is parsed for a request that will be refused.
      const headerKey = mayHaveKey ? readHeaderKey(handler, request) : undefined;
      const options = { headerKey, pause: afterArrivals };
      return new RouteDriver(context, invocation, route, response, async () =>
        invocation.applyReplayCheck(
          mayHaveKey
            ? await buildRouteCall(handler, context, this.application, options)
            : undefined,
        ),
      );
    } catch (error) {
      handler.runtime.hub.refused(error, handler.origin);
      const exception = toHttpException(error, response, route.documentationUrl);
      invocation.noteRefusal(exception as Error);
      throw exception;
    }
  }

  /** Any handler may call the service or another app, and be refused. Its caller gets that as a refusal too. */
  private rethrow(error: unknown, context: ExecutionContext): Promise<never> {
    // A message handler that passed on another app's refusal might be run again at once, and without end.
    const hasClient = ['http', 'graphql'].includes(context.getType());
    const refusal = hasClient || isRefusal(error) ? readRefusal(error) : undefined;
    if (!refusal) throw error;
    if (context.getType() !== 'http') return throwRefusal(refusal, context);
    const response = createAdapter(context.getArgByIndex(1));
    const [status, headers] = [response.raw.statusCode, response.headers()];
    const { documentationUrl } = this.registry.runtime.configuration.snapshot;
    const exception = toHttpException(refusal, response, documentationUrl);
    const first = firstGlobal(this.application);
    const held = first instanceof FrontInterceptor ? first.heldStatuses : undefined;
    // An interceptor further out may answer with a fallback, but not where that would be stored as the result.
    if (held && !getRequestState(context.getArgByIndex(0))) {
      held.set(context, response.raw.statusCode);
      response.raw.statusCode = status;
    }
    this.resets.set(context, () => {
      held?.delete(context);
      removeRefusal(response, status, headers);
    });
    throw exception;
  }
}

import {
  Inject,
  Injectable,
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
} from '@nestjs/common';
import { ApplicationConfig } from '@nestjs/core';
import { catchError, type Observable } from 'rxjs';
import { upholdRefusal } from './nest/internals/call-state.js';
import { toGraphqlError } from './nest/graphql-refusal.js';
import { toRpcException } from './messaging/delivery.js';
import { isRefusal } from './core/errors.js';
import { keyText } from './core/identity/keys.js';
import type { Handler } from './core/identity/selectors.js';
import { HandlerRegistry } from './nest/discovery/registry.js';
import { forHttp, outletOf } from './nest/http-exception.js';
import { Exchange } from './nest/route-driver.js';
import { parseHeaderKey } from './http/request/header-key.js';
import type { HttpRequest } from './http/request/request.js';
import type { Runtime } from './core/runtime.js';

/**
 * The global interceptor, which the module registers. Nobody binds it by hand. A test can turn
 * HTTP protection off by replacing it with `overrideProvider`.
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
    const handler = context.getType() === 'http' ? this.registry.find(context) : undefined;
    const exchange = handler && this.open(handler, context);
    if (exchange) {
      const isOutermost = this.application.getGlobalInterceptors()[0] === this;
      return exchange.intercept(next, isOutermost, this.registry.directRoutes.has(handler));
    }
    // Any handler may call the service, and be refused by it.
    return next.handle().pipe(
      upholdRefusal(context),
      catchError((error: unknown) => translate(this.registry.runtime, error, context)),
    );
  }

  private open(handler: Handler, context: ExecutionContext): Exchange | undefined {
    const { settings, header } = handler;
    const [request, response] = context.getArgs<[HttpRequest, object]>();
    if (!settings.methods.includes(request.method)) return undefined;
    const earlier = Exchange.of(request);
    if (earlier) return earlier.reopen(context);
    try {
      const sent = header && parseHeaderKey(request.headers[header]);
      if (sent === undefined && settings.key === undefined && !settings.required) return undefined;
      return new Exchange(
        handler,
        context,
        outletOf(response),
        sent === undefined ? sent : keyText(sent, settings, handler.doubts),
        this.application.getVersioning(),
      );
    } catch (error) {
      throw forHttp(handler.runtime, outletOf(response), error);
    }
  }
}

async function translate(
  runtime: Runtime,
  error: unknown,
  context: ExecutionContext,
): Promise<never> {
  if (!isRefusal(error)) throw error;
  switch (context.getType<string>()) {
    case 'http':
      throw forHttp(runtime, outletOf(context.getArgByIndex(1)), error);
    case 'graphql':
      throw toGraphqlError(error);
    case 'rpc':
      throw await toRpcException(error);
    default:
      throw error;
  }
}

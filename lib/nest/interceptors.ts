// A protected handler's interceptors, from the outside in:
//
//   FrontInterceptor         only if the app has global interceptors before ours
//   IdempotencyInterceptor   global; replays a route's response
//   CallInterceptor          only on a message handler or a mutation
//   claimInterceptor         claims the key, once uploads are parsed and where no timeout hides the handler's end
//
// The app's own interceptors lie between these. If none lies inside the global one, a route has no
// `claimInterceptor`, and the global one calls `RouteDriver.claim` itself.
import {
  Inject,
  Injectable,
  Optional,
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
} from '@nestjs/common';
import { catchError, type Observable } from 'rxjs';
import { misuse } from '../errors.js';
import { createAdapter } from '../http/platforms/index.js';
import { aroundInterceptors, insideInterceptors, keepRefusal } from './app-interceptors.js';
import { HandlerRegistry, isMock } from './discovery/registry.js';
import { classifyFailure } from './exceptions.js';
import { handleMutation } from './graphql/mutation.js';
import { Invocation } from './invocation.js';
import { handleMessage } from './message.js';
import { handleDelivery } from './method-entry.js';
import { RouteDriver } from './route-driver.js';

/** Sees what the app's global interceptors do, if any come before ours. */
export class FrontInterceptor implements NestInterceptor {
  /** Of refusals on unprotected routes. Each is set only if an error comes out, and not an interceptor's fallback. */
  readonly heldStatuses = new WeakMap<ExecutionContext, number>();

  constructor(private readonly registry: HandlerRegistry) {}

  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const handler = this.registry.find(context);
    if (!handler || handler.origin.source === 'method') {
      return next.handle().pipe(catchError((error: unknown) => this.passOn(error, context)));
    }
    const invocation = Invocation.findOrCreate(context, handler);
    if (!handler.route) return aroundInterceptors(invocation, context, next);
    return invocation
      .trackInterceptors(() => keepRefusal(invocation, next.handle()))
      .pipe(
        catchError((error: unknown) => {
          const driver = RouteDriver.find(context.getArgByIndex(0));
          // The client has its answer, and a filter would write a second.
          if (driver?.hasSentReplay) return [undefined];
          driver?.holder?.callerStoppedWaiting(classifyFailure(error));
          return this.passOn(error, context);
        }),
      );
  }

  /** A filter may count on a refusal's status being set. */
  private passOn(error: unknown, context: ExecutionContext): never {
    const status = this.heldStatuses.get(context);
    if (status !== undefined) {
      const { raw } = createAdapter(context.getArgByIndex(1));
      if (!raw.headersSent && raw.statusCode < 400) raw.statusCode = status;
    }
    throw error;
  }
}

/**
 * For messages and mutations, what the global interceptor is for routes: it finds the handler's app.
 * The decorator binds it, because a hybrid app's microservice does not run the global interceptors.
 */
@Injectable()
export class CallInterceptor implements NestInterceptor {
  private readonly registry: HandlerRegistry;

  constructor(@Optional() @Inject(HandlerRegistry) registry?: HandlerRegistry) {
    if (!registry) {
      throw misuse(
        '@Idempotent() needs IdempotencyModule.forRoot() in the imports of the root module, or of your testing module.',
      );
    }
    if (isMock(registry)) {
      // A testing module's logger drops warnings.
      console.warn(
        '@Idempotent() does nothing in this testing module. To test it, import IdempotencyModule.forRoot().',
      );
    }
    this.registry = registry;
  }

  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    if (context.getType() === 'http' || isMock(this.registry)) return next.handle();
    const handler = this.registry.find(context);
    if (!handler) return next.handle();
    // A provider's method is claimed by its wrapper.
    if (handler.origin.source === 'method') {
      return handler.consumer ? handleDelivery(handler, context, next) : next.handle();
    }
    return aroundInterceptors(Invocation.findOrCreate(context, handler), context, next);
  }
}

/** It holds no state, since apps in one process share their classes, and so this object. */
export const claimInterceptor: NestInterceptor = {
  intercept(context, next): Observable<unknown> {
    if (context.getType() === 'http') {
      const driver = RouteDriver.find(context.getArgByIndex(0));
      // Another route that the request reaches by `next()` runs under the first one's claim.
      return driver?.claimsInside(context) ? driver.claim(next) : next.handle();
    }
    const invocation = Invocation.find(context);
    if (!invocation) return next.handle();
    const handle = invocation.handler.origin.source === 'graphql' ? handleMutation : handleMessage;
    return insideInterceptors(invocation, context, next, handle);
  },
};

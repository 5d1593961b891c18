import {
  Inject,
  Injectable,
  Optional,
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
} from '@nestjs/common';
import { defer, mergeAll, type Observable } from 'rxjs';
import { misuse } from '../core/errors.js';
import { HandlerRegistry, isMock } from './discovery/registry.js';
import { passDelivered } from './delivered.js';
import { starterOf } from './handler-entry.js';
import { handleMessage } from './message.js';
import { handleMutation } from './mutation.js';
import { refusals, upholdRefusal } from './refusals.js';
import { RouteDriver } from './route-driver.js';

/** How each message or mutation that is under way will be claimed. */
const claims = new WeakMap<ExecutionContext, (next: CallHandler) => Observable<unknown>>();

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
        '@Idempotent() needs IdempotencyModule.forRoot() in the imports of the root module.',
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
    if (handler.consumer) return passDelivered(handler, context, next);
    const { runtime } = this.registry;
    claims.set(context, (rest) => {
      const start = starterOf(handler, rest);
      return handler.origin.source === 'graphql'
        ? defer(() => handleMutation(runtime, handler, context, start)).pipe(mergeAll())
        : handleMessage(runtime, handler, context, start);
    });
    return upholdRefusal(context, next.handle());
  }
}

/** The last interceptor of a protected handler. It holds no state, since apps in one process share classes. */
export const claimInterceptor: NestInterceptor = {
  intercept(context, next): Observable<unknown> {
    if (context.getType() === 'http') {
      return RouteDriver.of(context.getArgByIndex(0))?.inside(context, next) ?? next.handle();
    }
    refusals.delete(context);
    return claims.get(context)?.(next) ?? next.handle();
  },
};

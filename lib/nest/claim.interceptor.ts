import {
  Inject,
  Injectable,
  Optional,
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
} from '@nestjs/common';
import { from, mergeAll, type Observable } from 'rxjs';
import { misuse } from '../errors.js';
import { aroundInterceptors, insideInterceptors } from './app-interceptors.js';
import { HandlerRegistry, isMock } from './discovery/registry.js';
import { passDelivered } from './delivered.js';
import { starterOf, type StartHandler } from './handler-entry.js';
import { handleMessage } from './message.js';
import { handleMutation } from './mutation.js';
import { refusals } from './refusals.js';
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
    const claim = (start: StartHandler): Observable<unknown> =>
      handler.origin.source === 'graphql'
        ? from(handleMutation(runtime, handler, context, start)).pipe(mergeAll())
        : handleMessage(runtime, handler, context, start);
    claims.set(context, (rest) => insideInterceptors(context, starterOf(handler, rest), claim));
    return aroundInterceptors(handler, context, next);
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

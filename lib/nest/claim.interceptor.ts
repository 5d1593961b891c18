import {
  Inject,
  Injectable,
  Optional,
  type CallHandler,
  type ExecutionContext,
  type NestInterceptor,
} from '@nestjs/common';
import { defer, mergeAll, type Observable } from 'rxjs';
import { refusals, upholdRefusal } from './internals/call-state.js';
import { handleMessage } from '../messaging/delivery.js';
import { handleMutation } from './mutation.js';
import { misuse } from '../core/errors.js';
import { methodOf } from './discovery/declarations.js';
import { handleLater } from './internals/handle-later.js';
import type { Handler } from '../core/identity/selectors.js';
import { interceptorsOf, NEST } from './internals/metadata.js';
import { HandlerRegistry } from './discovery/registry.js';
import { Exchange } from './route-driver.js';

const located = new WeakMap<ExecutionContext, Handler>();

/**
 * Tells `claimInterceptor` which app a message or a mutation is in. The decorator binds it,
 * because a hybrid app's microservice does not run the global interceptors.
 */
@Injectable()
export class LocateInterceptor implements NestInterceptor {
  private readonly registry: HandlerRegistry;

  constructor(@Optional() @Inject(HandlerRegistry) registry?: HandlerRegistry) {
    if (!registry) {
      throw misuse(
        '@Idempotent() needs IdempotencyModule.forRoot() in the imports of the root module.',
      );
    }
    this.registry = registry;
  }

  intercept(context: ExecutionContext, next: CallHandler): Observable<unknown> {
    const handler = context.getType() === 'http' ? undefined : this.registry.find(context);
    if (!handler) return next.handle();
    located.set(context, handler);
    return next.handle().pipe(upholdRefusal(context));
  }
}

/** The last interceptor of every protected handler. It holds no state, since apps share classes. */
export const claimInterceptor: NestInterceptor = {
  intercept(context, next): Observable<unknown> {
    if (context.getType() === 'http') {
      return Exchange.of(context.getArgByIndex(0))?.claimInside(context, next) ?? next.handle();
    }
    const handler = located.get(context);
    if (!handler) return next.handle();
    refusals.delete(context);
    const result = handleLater(next);
    const handle = handler.origin.source === 'graphql' ? handleMutation : handleMessage;
    return defer(() => handle(handler, context, result)).pipe(mergeAll());
  },
};

/** Last in the list, in whatever order the decorators were written. */
export function bindClaimInterceptor({ member }: Handler): void {
  const method = methodOf(member);
  const others = interceptorsOf(method).filter((interceptor) => interceptor !== claimInterceptor);
  Reflect.defineMetadata(NEST.interceptors, [...others, claimInterceptor], method);
}

/** First in the list, so that it sees what the app's own interceptors make of a refusal. */
export function bindLocateInterceptor({ member }: Handler): void {
  for (const target of [member.host, methodOf(member)]) {
    const others = interceptorsOf(target).filter((each) => each !== LocateInterceptor);
    if (others.every((each) => each === claimInterceptor)) continue;
    Reflect.defineMetadata(NEST.interceptors, [LocateInterceptor, ...others], target);
  }
}

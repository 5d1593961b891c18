import type { NestInterceptor } from '@nestjs/common';
import { catchError, Observable } from 'rxjs';
import { aroundInterceptors, failureOf, resultsOf, whileIntercepted } from './app-interceptors.js';
import { HandlerRegistry } from './discovery/registry.js';
import { RouteDriver } from './route-driver.js';

/** Sees what the app's global interceptors do, if any come before ours. It is registered only then. */
export function frontInterceptor(registry: HandlerRegistry): NestInterceptor {
  return {
    intercept(context, next): Observable<unknown> {
      const handler = registry.find(context);
      if (!handler || handler.origin.source === 'method') return next.handle();
      if (!handler.route) return aroundInterceptors(handler, context, next);
      return whileIntercepted(context, resultsOf(context, next.handle())).pipe(
        catchError((error: unknown) => {
          const driver = RouteDriver.of(context.getArgByIndex(0));
          // The client has its answer, and a filter would write a second.
          if (driver?.hasSentReplay) return [undefined];
          driver?.holder?.callerStoppedWaiting(failureOf(error));
          throw error;
        }),
      );
    },
  };
}

import type { NestInterceptor } from '@nestjs/common';
import { tap, type Observable } from 'rxjs';
import { upholdRefusal } from './refusals.js';
import { RouteDriver } from './route-driver.js';

/** Sees what the app's global interceptors do, if any come before ours. It is registered only then. */
export const frontInterceptor: NestInterceptor = {
  intercept(context, next): Observable<unknown> {
    // What a filter writes next is no answer of a handler that still works in a callback.
    const noteFailure = (): void => {
      if (context.getType() !== 'http') return;
      RouteDriver.of(context.getArgByIndex(0))?.holder?.callerStoppedWaiting({ failed: true });
    };
    return upholdRefusal(context, next.handle()).pipe(tap({ error: noteFailure }));
  },
};

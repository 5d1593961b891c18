// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
import { AsyncResource } from 'node:async_hooks';
import { defer, type Observable } from 'rxjs';

/**
 * Gives a function that calls `handle` on subscription, but in the AsyncLocalStorage of this moment.
 * Before Nest 10.0.4, a call of `next.handle()` starts the handler, so it must wait for the claim.
 */
export function handleLater(): (handle: () => Observable<unknown>) => Observable<unknown> {
  const scope = new AsyncResource('idempotency');
  return (handle) => defer(() => scope.runInAsyncScope(handle));
}

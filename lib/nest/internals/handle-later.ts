// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
import { AsyncResource } from 'node:async_hooks';
import type { CallHandler } from '@nestjs/common';
import { defer, type Observable } from 'rxjs';

/**
 * The rest of the chain, started on subscription but in the AsyncLocalStorage of this moment.
 * Before Nest 10.0.4, a call of `handle()` starts the handler, so it must wait for the claim.
 */
export function handleLater(next: CallHandler): Observable<unknown> {
  const scope = new AsyncResource('idempotency');
  return defer(() => scope.runInAsyncScope(() => next.handle()));
}

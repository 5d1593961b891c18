// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
import { AsyncResource } from 'node:async_hooks';
import type { CallHandler } from '@nestjs/common';
import type { Observable } from 'rxjs';

/**
 * Calls `next.handle()` later, but in the AsyncLocalStorage of this moment. Before Nest 10.0.4 that
 * call starts the handler, so it must wait for the claim.
 */
export class HandleLater extends AsyncResource {
  constructor(private readonly next: CallHandler) {
    super('idempotency');
  }

  /** `around` is given the call, to make inside a context of its own. */
  handle(around?: (handle: () => Observable<unknown>) => Observable<unknown>): Observable<unknown> {
    const handle = (): Observable<unknown> => this.next.handle();
    return around ? this.runInAsyncScope(around, null, handle) : this.runInAsyncScope(handle);
  }
}

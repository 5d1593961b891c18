// Parameter decorators hide from a method's wrapper what its queue library has delivered. An extra parameter
// would go through the app's pipes, so an AsyncLocalStorage takes it there, for such methods alone.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { CallHandler, ExecutionContext } from '@nestjs/common';
import type { Observable } from 'rxjs';
import type { Handler } from './discovery/handler.js';
import { declaredParameterCount } from './internals/entry-parameter.js';

const deliveries = new AsyncLocalStorage<{ handler: Handler; args: unknown[] } | undefined>();

export function passDelivered(
  handler: Handler,
  context: ExecutionContext,
  next: CallHandler,
): Observable<unknown> {
  const { host, name } = handler.member;
  if (declaredParameterCount(host, name) === 0) return next.handle();
  return deliveries.run({ handler, args: context.getArgs() }, () => next.handle());
}

/** Gives `call` what was delivered. A call that the method then makes of itself is no delivery. */
export function withDelivered<T>(handler: Handler, call: (delivered?: unknown[]) => T): T {
  const delivery = deliveries.getStore();
  return delivery?.handler === handler ? deliveries.run(undefined, call, delivery.args) : call();
}

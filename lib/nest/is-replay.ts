import type { ExecutionContext } from '@nestjs/common';
import { getRequestState } from '../http/request/request-state.js';
import { stateOf } from './internals/call-state.js';

/**
 * Whether the result came from the store. Ask once there is a result, with an interceptor's
 * context, a filter's host or an HTTP request.
 *
 * @example
 * ```ts
 * intercept(context: ExecutionContext, next: CallHandler) {
 *   return next.handle().pipe(tap(() => isReplay(context) || this.audit(context)));
 * }
 * ```
 */
export function isReplay(contextOrRequest: object): boolean {
  if (!('switchToHttp' in contextOrRequest)) {
    return getRequestState(contextOrRequest)?.isReplay ?? false;
  }
  const context = contextOrRequest as ExecutionContext;
  if (context.getType() === 'http') return isReplay(context.getArgByIndex<object>(0));
  // A filter's host names no handler.
  return Boolean(context.getHandler()) && (stateOf(context)?.isReplay ?? false);
}

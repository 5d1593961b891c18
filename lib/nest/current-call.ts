// What the app's own code may ask about the call that it is handling.
import { createParamDecorator, type ExecutionContext } from '@nestjs/common';
import { CallAttempt, type Attempt } from '../engine/attempt.js';
import { misuse } from '../errors.js';
import { getRequestState } from '../http/request/request-state.js';
import { declareAttemptIndex } from './discovery/declarations.js';
import { parameterKey } from './internals/execution-context.js';
import { Invocation } from './invocation.js';

const AttemptParameter = createParamDecorator(
  (_data: unknown, context: ExecutionContext): Attempt => findAttempt(context) ?? new CallAttempt(),
);

/**
 * Passes the `Attempt` to a parameter of a protected handler or method, also when the call has no key.
 *
 * @example
 * ```ts
 * @Post('payments')
 * @Idempotent()
 * pay(@Body() order: Order, @CurrentAttempt() attempt: Attempt) {
 *   return attempt.step('charge', () => this.provider.charge(order, attempt.deriveKey('charge')));
 * }
 * ```
 */
export function CurrentAttempt(): ParameterDecorator {
  return (target, name, index): void => {
    declareAttemptIndex(target, String(name), index);
    AttemptParameter()(target, name, index);
  };
}

/**
 * Whether the result came from the store. Ask once there is a result, with an interceptor's
 * context, an HTTP request, or on a route a filter's host.
 *
 * When a route's response is replayed, no exception filter runs, and your interceptors get an error
 * that the client does not see. **One that undoes work on an error must ask this first.** A global
 * interceptor that was registered before the library's gets the parsed body instead, and cannot
 * change the response.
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
  return Boolean(context.getHandler()) && (Invocation.find(context)?.isReplay ?? false);
}

function findAttempt(context: ExecutionContext): Attempt | undefined {
  if (context.getType() === 'http') return getRequestState(context.getArgByIndex(0))?.attempt;
  if (parameterKey(context)) return Invocation.findAttempt(context);
  throw misuse(
    '@CurrentAttempt() needs a message whose payload or context is an object. Send an object as the payload.',
  );
}

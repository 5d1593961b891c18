import { createParamDecorator, type ExecutionContext } from '@nestjs/common';
import { stateOf, type CallState } from './internals/call-state.js';
import { CallAttempt, type Attempt } from '../engine/attempt.js';
import { misuse } from '../errors.js';
import { declareAttemptIndex } from './discovery/declarations.js';
import { getRequestState } from '../http/request/request-state.js';

const AttemptParameter = createParamDecorator(
  (_data: unknown, context: ExecutionContext): Attempt => {
    const state: CallState | undefined =
      context.getType() === 'http'
        ? (getRequestState(context.getArgByIndex(0)) ?? {})
        : stateOf(context);
    if (!state) {
      throw misuse(
        '@CurrentAttempt() needs a message whose payload or context is an object. Send an object as the payload.',
      );
    }
    return state.attempt ?? new CallAttempt();
  },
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

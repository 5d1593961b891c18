// After `willReplay` has said true, a guard may have let the call pass unchecked. So the record that it read
// stays with the call, and the call gets that record or a refusal. It never reaches the store or the handler.
import type { ExecutionContext } from '@nestjs/common';
import type { Call } from '../engine/call.js';
import { refuse } from '../errors.js';
import type { HandlerRules } from '../identity/selectors.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import { invocationOf } from './internals/invocation.js';

/** What `willReplay` took the call to be. It has `found` if the answer was true. */
const forecasts = new WeakMap<object, { readonly handler: HandlerRules; readonly call?: Call }>();

export function noteForecast(context: ExecutionContext, handler: HandlerRules, call?: Call): void {
  if (!promisedReplay(context, handler)) forecasts.set(invocationOf(context), { handler, call });
}

export function promisedReplay(context: ExecutionContext, handler: HandlerRules): Call | undefined {
  const forecast = forecasts.get(invocationOf(context));
  return forecast?.handler === handler && forecast.call?.found ? forecast.call : undefined;
}

export function isSameCall(one: Call, other: Call | undefined): boolean {
  const identity = (call?: Call): string =>
    String([call?.storeKey, call?.fingerprint, call?.context?.digests]);
  return identity(one) === identity(other);
}

/** The call to perform, given what it has turned out to be once all the guards have run. */
export function keepPromise(
  context: ExecutionContext,
  handler: HandlerRules,
  pending: MaybeAsync<Call | undefined>,
): MaybeAsync<Call | undefined> {
  const forecast = forecasts.get(invocationOf(context));
  if (forecast?.handler !== handler) return pending;
  return andThen(pending, (call) => {
    const promised = promisedReplay(context, handler);
    if (promised && isSameCall(promised, call)) return promised;
    if (promised ?? forecast.call?.storeKey !== call?.storeKey) {
      handler.log.warnOnce(
        `A call of ${handler.name} changed after a guard had asked willReplay(), so its retries are not let through. ` +
          'Put that guard after those that set the user and the tenant.',
      );
    } else if (call && !call.hasScope) {
      handler.log.warnOnce(
        `willReplay() is false on ${handler.name}, because its caller has no scope. ` +
          'For its retries to pass that guard, set scope to what identifies the caller.',
      );
    }
    if (promised) throw refuse.reused();
    return call;
  });
}

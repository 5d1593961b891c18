import type { Attempt } from '../core/engine/attempt.js';
import type { Call } from '../core/engine/call.js';
import type { Executor } from '../core/engine/executor.js';
import { consumerCall } from '../core/identity/consumer-call.js';
import { acceptKey, select } from '../core/identity/selectors.js';
import { andThen, isPromise, type MaybeAsync } from '../core/maybe-async.js';
import { attemptIndexOf } from './discovery/declarations.js';
import type { Handler } from './discovery/handler.js';

/** Calls a provider's method once per key. */
export async function callMethod(
  executor: Executor,
  handler: Handler,
  method: (...args: unknown[]) => unknown,
  args: unknown[],
): Promise<unknown> {
  const { settings, member } = handler;
  const attemptIndex = attemptIndexOf(member);
  const operation = (attempt: Attempt): unknown =>
    method(
      ...(attemptIndex === undefined
        ? args
        : Object.assign([...args], { [attemptIndex]: attempt })),
    );

  const whole = args.filter((_, index) => index !== attemptIndex);
  const pending = settings.enabled ? callOfMethod(handler, args, whole) : undefined;
  const call = isPromise(pending) ? await pending : pending;
  return (await executor.execute(call, operation, settings, handler.name)).value;
}

function callOfMethod(
  handler: Handler,
  inputs: unknown[],
  whole: unknown[],
): MaybeAsync<Call | undefined> {
  return andThen(select(handler, 'key', inputs), (given) => {
    const key = acceptKey(handler, given);
    return key === undefined ? undefined : consumerCall(handler, key, { inputs, whole });
  });
}

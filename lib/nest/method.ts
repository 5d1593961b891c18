import type { Attempt } from '../core/engine/attempt.js';
import type { Executor } from '../core/engine/executor.js';
import { consumerCall } from '../core/identity/consumer-call.js';
import { acceptKey, select } from '../core/identity/selectors.js';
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

  const key = settings.enabled
    ? acceptKey(handler, settings.key && select(settings.key, args))
    : undefined;
  const compared = args.filter((_, index) => index !== attemptIndex);
  const call = key === undefined ? undefined : consumerCall(handler, key, args, compared);
  return (await executor.execute(call, operation, settings)).value;
}

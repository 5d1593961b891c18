import type { Attempt } from '../core/engine/attempt.js';
import type { Call } from '../core/engine/call.js';
import { refuseObservable, type RunningAttempt } from '../core/engine/work.js';
import { isPromise } from '../core/maybe-async.js';
import { deliver } from '../messaging/delivery.js';
import { callOfMessage } from '../messaging/message-key.js';
import type { Ending } from '../messaging/try.js';
import { attemptIndexOf } from './discovery/declarations.js';
import type { Handler } from './discovery/handler.js';
import type { HandlerRegistry } from './discovery/registry.js';

/** Calls a provider's method once per key. If a queue library has called it, the answer settles the message. */
export async function callMethod(
  { runtime, providers }: HandlerRegistry,
  handler: Handler,
  method: (...args: unknown[]) => unknown,
  args: unknown[],
  delivered = args,
): Promise<unknown> {
  const { name, settings, member, consumer } = handler;
  const attemptIndex = attemptIndexOf(member);
  const operation = (attempt: Attempt): unknown =>
    method(
      ...(attemptIndex === undefined
        ? args
        : Object.assign([...args], { [attemptIndex]: attempt })),
    );
  const whole = args.filter((_, index) => index !== attemptIndex);

  const warn = (advice: string): void => handler.warnOnce(`${name} ${advice}`);
  const message = consumer?.describe(delivered, { providers, warn });
  if (!consumer || !message) {
    let call: Call | undefined;
    try {
      const pending = callOfMessage(handler, { payload: args[0] }, { inputs: args, whole });
      call = isPromise(pending) ? await pending : pending;
      return (await runtime.executor.execute(call, operation, settings, name)).value;
    } catch (error) {
      runtime.hub.refused(error, handler.origin, call);
      throw error;
    }
  }

  const emit = async (attempt: Attempt): Promise<unknown[]> => {
    const value = await operation(attempt);
    refuseObservable(name, value);
    return [value];
  };
  const handle = (attempt: RunningAttempt): Promise<unknown[]> =>
    attempt.needsTransaction() ? attempt.transact(() => emit(attempt)) : emit(attempt);
  // Parameter decorators have already picked what matters.
  const compared = delivered === args ? (message.content ?? whole) : whole;
  const ending = await deliver(runtime, handler, message, {
    isEvent: consumer.isEvent,
    call: () => callOfMessage(handler, message, { inputs: args, whole: compared }),
    handle,
  });
  const answer = (given: Ending): unknown =>
    message.answer(given, () => runtime.pauses.take(settings.retryAfter));
  if (!('attempt' in ending)) return answer(ending);
  try {
    return await operation(ending.attempt);
  } catch (error) {
    return answer({ outcome: 'failed', error });
  }
}

import type { Call } from '../engine/call.js';
import type { Enclosure } from '../engine/enclosure.js';
import type { Execution } from '../engine/execution.js';
import { runFunction, singleValue } from '../engine/operation.js';
import type { ConsumerInput } from '../messaging/message-call.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import { readJob } from '../messaging/consumers/bullmq.js';
import { deliver } from '../messaging/delivery.js';
import { buildMessageCall, type KeySource } from '../messaging/message-key.js';
import type { DeliveryResult } from '../messaging/try.js';
import { enterDecorated } from './app-decorators.js';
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
  const enclose = enterDecorated(handler, args);
  let enclosure: Enclosure | undefined;
  const callOf = (source: KeySource, consumed: ConsumerInput): MaybeAsync<Call | undefined> =>
    andThen(buildMessageCall(handler, source, { ...consumed, ...readJob(args) }), (call) =>
      call && enclose
        ? enclose(call).then((given) => ({ ...call, enclosure: (enclosure = given) }))
        : call,
    );
  const operation = async (execution: Execution): Promise<unknown> => {
    const value: unknown = await method(
      ...(attemptIndex === undefined
        ? args
        : Object.assign([...args], { [attemptIndex]: execution.attempt })),
    );
    // Only now, since a decorator that has timed out has not undone the work.
    if (enclosure) execution.encloseIn(enclosure);
    return value;
  };
  const run = (execution: Execution): Promise<unknown[]> =>
    runFunction(name, execution, () => operation(execution));
  const whole = args.filter((_, index) => index !== attemptIndex);

  const warn = (advice: string): void => handler.log.warnOnce(`${name} ${advice}`);
  const message = consumer?.describe(delivered, { providers, warn });
  if (!consumer || !message) {
    let call: Call | undefined;
    try {
      call = await callOf({ payload: args[0] }, { kind: 'direct', inputs: args, whole });
      return singleValue((await runtime.engine.runOnce(call, { name, settings, run })).value);
    } catch (error) {
      runtime.hub.refused(error, handler.origin, call);
      throw error;
    }
  }

  // Parameter decorators have already picked what matters.
  const compared = delivered === args ? (message.content ?? whole) : whole;
  const ending = await deliver(runtime, handler, message, {
    isEvent: consumer.isEvent,
    call: () =>
      callOf(message, {
        kind: consumer.isRequest ? 'request' : 'event',
        inputs: args,
        pathStart: message.pathStart,
        whole: compared,
        former: message.former,
        payloads: message.payloads ?? [message.payload],
        pattern: message.pattern,
      }),
    handle: run,
  });
  const answer = (given: DeliveryResult): unknown =>
    message.answer(given, () => runtime.sleeper.sleep(settings.retryAfter));
  if (!('execution' in ending)) return answer(ending);
  try {
    return await operation(ending.execution);
  } catch (error) {
    return answer({ outcome: 'failed', error });
  }
}

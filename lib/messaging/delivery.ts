import type { Attempt } from '../core/engine/attempt.js';
import type { Executor } from '../core/engine/executor.js';
import type { Pauses } from '../core/engine/timers.js';
import { emissionsWork, type RunResult } from '../core/engine/work.js';
import { isRefusal } from '../core/errors.js';
import { consumerCall } from '../core/identity/consumer-call.js';
import type { HandlerRules } from '../core/identity/selectors.js';
import { messageKey } from './message-key.js';
import { transportOf } from './transports/index.js';
import type { DeliveryOutcome } from './transports/transport.js';

/** One message on its way to one handler. */
export interface Delivery {
  /** What selectors are given: the payload first. */
  readonly inputs: readonly unknown[];
  readonly transportContext: unknown;
  /** Nobody hears the result of an event. */
  readonly isEvent: boolean;
  /** Runs the handler, and gives all that it emitted. */
  readonly handle: (attempt: Attempt) => Promise<unknown[]>;
}

/** A handler that gives its message back and returns has failed, and must run on the redelivery. */
class TurnedDown extends Error {
  constructor(readonly emitted: unknown[]) {
    super('The handler gave its message back.');
  }
}

/** Runs the handler once per key, and settles the message if the handler did not see it. Undefined if there is no key. */
export async function deliver(
  { executor, pauses }: { readonly executor: Executor; readonly pauses: Pauses },
  rules: HandlerRules,
  { inputs, transportContext, isEvent, handle }: Delivery,
): Promise<RunResult<unknown[]> | undefined> {
  const transport = transportOf(transportContext);
  const acknowledgement = transport.acknowledgement?.(transportContext);
  let handlerRan = false;
  const operation = async (attempt: Attempt): Promise<unknown[]> => {
    handlerRan = true;
    const emitted = await handle(attempt);
    if (acknowledgement?.wasTurnedDown) throw new TurnedDown(emitted);
    return emitted;
  };

  let outcome: DeliveryOutcome = 'no key';
  try {
    const key = messageKey(rules, inputs, () => transport.headers(transportContext));
    if (key === undefined) return undefined;
    const call = consumerCall(rules, key, inputs, inputs[0]);
    const { type } = rules.settings;
    const work = emissionsWork(executor.values, call, operation, { type, isEvent });
    const result = await executor.perform(call, work);
    outcome = result.replayed ? 'settled' : 'ran';
    return result;
  } catch (error) {
    outcome = outcomeAfter(error, handlerRan);
    if (error instanceof TurnedDown) return { value: error.emitted, replayed: false };
    throw error;
  } finally {
    acknowledgement?.finish(outcome, rules.settings, pauses);
  }
}

function outcomeAfter(error: unknown, handlerRan: boolean): DeliveryOutcome {
  // A handler that saw the message settles it after an error of its own.
  if (!isRefusal(error)) return handlerRan ? 'failed' : 'never';
  if (error.retryable) return 'again later';
  return error.code === 'IDEMPOTENCY_RESULT_UNAVAILABLE' && !handlerRan ? 'settled' : 'never';
}

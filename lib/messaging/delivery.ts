import { isFailedLookup } from '../core/callbacks.js';
import type { Call } from '../core/engine/call.js';
import type { Executor } from '../core/engine/executor.js';
import { EMISSIONS } from '../core/engine/hooks.js';
import type { Pauses } from '../core/engine/timers.js';
import {
  emissionsWork,
  type ClaimControl,
  type RunningAttempt,
  type RunResult,
  type Work,
} from '../core/engine/work.js';
import { isRefusal } from '../core/errors.js';
import type { HandlerRules } from '../core/identity/selectors.js';
import { isPromise, type MaybeAsync } from '../core/maybe-async.js';
import { transportOf } from './transports/index.js';
import type { DeliveryOutcome } from './transports/transport.js';

/** One message on its way to one handler. */
export interface Delivery {
  /** What hooks and `transactions.current` are given. */
  readonly context: unknown;
  readonly transportContext: unknown;
  /** The message as a call, or nothing if it has no key. */
  readonly call: () => MaybeAsync<Call | undefined>;
  /** Nobody hears the result of an event. */
  readonly isEvent: boolean;
  /** Runs the handler, and gives all that it emitted. */
  readonly handle: (attempt: RunningAttempt) => Promise<unknown[]>;
}

/** A handler that gives its message back and returns has failed, and must run on the redelivery. */
class TurnedDown extends Error {
  constructor(readonly emitted: unknown[]) {
    super('The handler gave its message back.');
  }
}

/**
 * Runs the handler once per key, and settles the message if the handler did not see it. A message with
 * no key is handed back with an attempt, so that a stream of replies is not held up.
 */
export async function deliver(
  { executor, pauses }: { readonly executor: Executor; readonly pauses: Pauses },
  rules: HandlerRules,
  { context, transportContext, call: makeCall, isEvent, handle }: Delivery,
): Promise<RunResult<unknown[]> | { readonly unprotected: RunningAttempt }> {
  const { settings } = rules;
  const acknowledgement = transportOf(transportContext).acknowledgement?.(transportContext);
  let started: { claim?: ClaimControl } | undefined;
  let awaitsCommit = false;
  let isDuplicate = false;
  const operation = async (attempt: RunningAttempt, claim?: ClaimControl): Promise<unknown[]> => {
    started = { claim };
    // An ack that went out before a commit that then failed would lose the message.
    acknowledgement?.holdAckWhile(() => attempt.tx !== undefined);
    const emitted = await handle(attempt);
    if (acknowledgement?.wasTurnedDown) throw new TurnedDown(emitted);
    return emitted;
  };
  const emissions = emissionsWork(executor.values, operation, { ...settings, context, isEvent });
  const plainWork: Work<unknown[]> = {
    ...emissions,
    isFailure(): boolean {
      awaitsCommit = true;
      return acknowledgement?.wasTurnedDown ?? false;
    },
    async replay(record, call): Promise<unknown[]> {
      const emitted = await emissions.replay(record, call);
      isDuplicate = true;
      return emitted;
    },
  };
  const hooks = isEvent ? { recordIf: settings.recordIf, strict: settings.strict } : settings;
  const work = executor.withHooks(plainWork, EMISSIONS, hooks, rules.name);

  let outcome: DeliveryOutcome = 'no key';
  try {
    const pending = makeCall();
    const call = isPromise(pending) ? await pending : pending;
    if (!call && !settings.transactional) return { unprotected: executor.unprotectedAttempt(work) };
    const result = await executor.perform(call, work);
    outcome = result.replayed ? 'settled' : 'ran';
    return result;
  } catch (error) {
    // Whatever `onReplay` throws, the work is done.
    outcome = isDuplicate ? 'settled' : outcomeAfter(error, started !== undefined);
    if (outcome === 'failed' && awaitsCommit) outcome = 'not committed';
    if (error instanceof TurnedDown) return { value: error.emitted, replayed: false };
    throw error;
  } finally {
    const finish = (hasCommitted = true): void =>
      acknowledgement?.finish(hasCommitted ? outcome : 'not committed', settings, pauses);
    const pendingCommit = started?.claim?.pendingCommit;
    if (pendingCommit) void pendingCommit.then(finish);
    else finish();
  }
}

function outcomeAfter(error: unknown, handlerRan: boolean): DeliveryOutcome {
  // A handler that saw the message settles it after an error of its own.
  if (!isRefusal(error) && handlerRan) return 'failed';
  if (!isRefusal(error)) return isFailedLookup(error) ? 'again later' : 'never';
  if (error.retryable) return 'again later';
  return error.code === 'IDEMPOTENCY_RESULT_UNAVAILABLE' && !handlerRan ? 'settled' : 'never';
}

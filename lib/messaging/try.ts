import { isFailedLookup } from '../callbacks.js';
import type { Call } from '../engine/call.js';
import type { Execution } from '../engine/execution.js';
import { valueFormat, type Operation } from '../engine/operation.js';
import { codeOf, IdempotencyError, isRefusal } from '../errors.js';
import type { HandlerRules } from '../identity/selectors.js';
import type { Runtime } from '../runtime.js';
import { type MaybeAsync } from '../maybe-async.js';
import type { Custody, DeliveryOutcome } from './message.js';

/** One message on its way to one handler. */
export interface Delivery {
  /** What hooks and `transactions.current` are given. */
  readonly context?: unknown;
  /** The message as a call, or nothing if it has no key. */
  readonly call: () => MaybeAsync<Call | undefined>;
  /** The handler's result goes nowhere, and is not kept. */
  readonly isEvent: boolean;
  /** Runs the handler, and gives all that it emitted. */
  readonly handle: (execution: Execution, around?: Custody['around']) => Promise<unknown[]>;
  /** The try runs the handler even if there is no call. */
  readonly mustRun?: boolean;
}

/**
 * Why a message must be tried again. A `lookup` is an async selector that has rejected. A run is
 * `interrupted` if it has met a refusal after it had started.
 */
export type Setback = 'outage' | 'in use' | 'lookup' | 'interrupted';

/** How a try has ended: with what the handler emitted, now or earlier, or with an error. */
export type DeliveryResult = { readonly outcome: DeliveryOutcome } & (
  { readonly emitted: unknown[] } | { readonly error: unknown }
);

/** The handler has not been started, so that a stream of replies is not held up. */
export interface NoKey {
  readonly outcome: 'no key';
  readonly execution: Execution;
}

export interface Try {
  readonly ending: DeliveryResult | NoKey;
  readonly call?: Call;
  readonly setback?: Setback;
  /** Set if it was rejected although it may be new work: its key was `reused`, or nothing says what it is. */
  readonly refusal?: 'reused' | 'unidentified';
  /** Set if the handler has ended inside a transaction of the app's. Resolves to whether that commits. */
  readonly pendingCommit?: Promise<boolean>;
}

type Stage = 'waiting' | 'replaying' | 'running' | 'committing';

/** Claims the key and runs the handler, once. It never rejects. */
export async function tryDelivery(
  { engine, values }: Pick<Runtime, 'engine' | 'values'>,
  { name, settings }: HandlerRules,
  { context, call: makeCall, isEvent, handle, mustRun }: Delivery,
  custody: Custody,
): Promise<Try> {
  let stage: Stage = 'waiting';
  let execution: Execution | undefined;
  let isGivenBack = false;
  const format = valueFormat(values, settings.type);
  const operation: Operation = {
    name,
    context,
    settings: isEvent ? { ...settings, onReplay: undefined } : settings,
    // Nobody hears an event's result, so none is kept.
    format: isEvent
      ? { ...format, toRecord: (_, call) => format.toRecord([undefined], call) }
      : format,
    run(given) {
      execution = given;
      custody.start?.(() => given.tx !== undefined);
      return handle(given, custody.around);
    },
    // A handler that gives its message back and returns has failed, and must run on the redelivery.
    hasFailed: async (emitted) => (isGivenBack = (await custody.wasGivenBack?.(emitted)) ?? false),
    onStage: (reached) => (stage = reached),
  };

  let call: Call | undefined;
  try {
    call = await makeCall();
    if (!call && !settings.transactional && !mustRun) {
      return { ending: { outcome: 'no key', execution: engine.beginUnprotected(operation) } };
    }
    const { value: emitted, replayed } = await engine.runOnce(call, operation);
    if (isGivenBack) return { ending: { outcome: 'failed', emitted } };
    const ending: DeliveryResult = { outcome: replayed ? 'settled' : 'ran', emitted };
    return { ending, call, pendingCommit: execution?.pendingCommit };
  } catch (error) {
    const outcome = outcomeAfter(error, stage);
    return {
      ending: { outcome, error },
      call,
      setback: outcome === 'again later' ? setbackOf(error, stage) : undefined,
      refusal: outcome === 'never' && stage === 'waiting' ? refusalOf(error, call) : undefined,
      pendingCommit: execution?.pendingCommit,
    };
  }
}

/** An error of the app's own is its choice to reject the message. */
function refusalOf(error: unknown, call: Call | undefined): Try['refusal'] {
  if (!(error instanceof IdempotencyError)) return undefined;
  if (!call) return 'unidentified';
  return error.code === 'IDEMPOTENCY_KEY_REUSED' ? 'reused' : undefined;
}

function outcomeAfter(error: unknown, stage: Stage): DeliveryOutcome {
  // Whatever `onReplay` throws, the work is done.
  if (stage === 'replaying') return 'settled';
  if (isRefusal(error)) {
    if (error.retryable) return 'again later';
    const isDone = error.code === 'IDEMPOTENCY_RESULT_UNAVAILABLE' && stage === 'waiting';
    return isDone ? 'settled' : 'never';
  }
  if (stage === 'waiting') return isFailedLookup(error) ? 'again later' : 'never';
  return stage === 'committing' ? 'not committed' : 'failed';
}

function setbackOf(error: unknown, stage: Stage): Setback {
  if (stage !== 'waiting') return 'interrupted';
  if (isFailedLookup(error)) return 'lookup';
  return codeOf(error) === 'IDEMPOTENCY_STORE_UNAVAILABLE' ? 'outage' : 'in use';
}

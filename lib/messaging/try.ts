// One try of a message: claim its key, run its handler, and say what the way that ended means for the message.
import { isFailedLookup } from '../callbacks.js';
import type { Call } from '../engine/call.js';
import type { Execution } from '../engine/execution.js';
import { valueFormat, type Operation } from '../engine/operation.js';
import { codeOf, IdempotencyError, isRefusal } from '../errors.js';
import { buildKeylessCall } from '../follow-ups/keyless.js';
import type { HandlerRules } from '../identity/selectors.js';
import type { Runtime } from '../runtime.js';
import type { Acknowledger, DeliveryOutcome } from './message.js';

/** One message on its way to one handler. */
export interface Delivery {
  /** What hooks and `transactions.current` are given. */
  readonly context?: unknown;
  /** Builds the message's call, anew for each try. Gives nothing if the message has no key. */
  readonly call: () => Call | undefined | Promise<Call | undefined>;
  /** The handler's result goes nowhere, and is not kept. */
  readonly isEvent: boolean;
  /** Its sender waits, and may be sent several replies. */
  readonly mayStream?: boolean;
  /** Runs the handler, and gives all that it emitted. */
  readonly handle: (execution: Execution, around?: Acknowledger['around']) => Promise<unknown[]>;
}

/** What the handler has emitted, now or in an earlier run, or else the error. */
export type DeliveryResult = { readonly outcome: DeliveryOutcome } & (
  { readonly emitted: unknown[] } | { readonly error: unknown }
);

/** The message has no key. The caller starts the handler itself, so that a stream of replies is not held up. */
export interface NoKey {
  readonly outcome: 'no key';
  readonly execution: Execution;
}

export type RetryReason =
  | 'store down'
  | 'key in use'
  /** An async selector has rejected. */
  | 'lookup failed'
  /** The handler had started, and then met a retryable refusal. */
  | 'interrupted';

export interface TryReport {
  readonly result: DeliveryResult | NoKey;
  readonly call?: Call;
  /** Set if the outcome is `again later`. */
  readonly retryReason?: RetryReason;
  /** Set if the message was rejected although it may be new work. */
  readonly keyFault?: 'reused' | 'unusable';
  /** Set if the handler has ended inside a transaction of the app's. Resolves to whether that commits. */
  readonly pendingCommit?: Promise<boolean>;
}

type Stage = 'waiting' | 'replaying' | 'running' | 'committing';

/** It never rejects. Under `mustRun`, it runs the handler even if there is no key. */
export async function tryDelivery(
  { engine, values }: Pick<Runtime, 'engine' | 'values'>,
  rules: HandlerRules,
  {
    context,
    call: buildCall,
    isEvent,
    mayStream,
    handle,
    mustRun,
  }: Delivery & { readonly mustRun: boolean },
  acknowledger: Acknowledger,
): Promise<TryReport> {
  const { name, settings } = rules;
  let stage: Stage = 'waiting';
  let execution: Execution | undefined;
  let isGivenBack = false;
  const format = valueFormat(values, settings.type);
  const operation: Operation = {
    name,
    context,
    // Nobody receives an event's result, so none is kept or replayed.
    settings: isEvent ? { ...settings, onReplay: undefined } : settings,
    format: isEvent
      ? { ...format, toRecord: (_, call) => format.toRecord([undefined], call) }
      : format,
    run(given) {
      execution = given;
      acknowledger.start?.(() => given.tx !== undefined);
      return handle(given, acknowledger.around);
    },
    // A handler that gives its message back and returns has failed, and must run on the redelivery.
    async hasFailed(emitted) {
      isGivenBack = (await acknowledger.wasGivenBack?.(emitted)) ?? false;
      return isGivenBack;
    },
    onStage: (reached) => (stage = reached),
  };

  let call: Call | undefined;
  try {
    call = (await buildCall()) ?? (await buildKeylessCall(rules, context));
    const startsItself = !call || (call.isKeyless && mayStream);
    if (startsItself && !settings.transactional && !mustRun) {
      return { result: { outcome: 'no key', execution: engine.beginUnprotected(operation, call) } };
    }
    const { value: emitted, replayed } = await engine.runOnce(call, operation);
    if (isGivenBack) return { result: { outcome: 'failed', emitted } };
    const outcome = replayed ? 'settled' : 'ran';
    return { result: { outcome, emitted }, call, pendingCommit: execution?.pendingCommit };
  } catch (error) {
    const outcome = classifyError(error, stage);
    const isRejectedUnrun = outcome === 'rejected' && stage === 'waiting';
    return {
      result: { outcome, error },
      call,
      retryReason: outcome === 'again later' ? findRetryReason(error, stage) : undefined,
      keyFault: isRejectedUnrun ? findKeyFault(error, call) : undefined,
      pendingCommit: execution?.pendingCommit,
    };
  }
}

function classifyError(error: unknown, stage: Stage): DeliveryOutcome {
  // Whatever `onReplay` throws, the work is done.
  if (stage === 'replaying') return 'settled';
  if (isRefusal(error)) {
    if (error.retryable) return 'again later';
    const isDone = error.code === 'IDEMPOTENCY_RESULT_UNAVAILABLE' && stage === 'waiting';
    return isDone ? 'settled' : 'rejected';
  }
  if (stage === 'waiting') return isFailedLookup(error) ? 'again later' : 'rejected';
  return stage === 'committing' ? 'not committed' : 'failed';
}

function findRetryReason(error: unknown, stage: Stage): RetryReason {
  if (stage !== 'waiting') return 'interrupted';
  if (isFailedLookup(error)) return 'lookup failed';
  return codeOf(error) === 'IDEMPOTENCY_STORE_UNAVAILABLE' ? 'store down' : 'key in use';
}

function findKeyFault(error: unknown, call: Call | undefined): TryReport['keyFault'] {
  // With an error of its own class, the app has chosen to reject the message.
  if (!(error instanceof IdempotencyError)) return undefined;
  if (!call) return 'unusable';
  return error.code === 'IDEMPOTENCY_KEY_REUSED' ? 'reused' : undefined;
}

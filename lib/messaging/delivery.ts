import { pauses } from '../core/engine/backoff.js';
import type { Holds } from '../core/engine/holds.js';
import type { RunningAttempt } from '../core/engine/work.js';
import { IdempotencyError } from '../core/errors.js';
import type { HandlerRules } from '../core/identity/selectors.js';
import type { Runtime } from '../core/runtime.js';
import type { KeepAlive, Message } from './message.js';
import { tryDelivery, type Delivery, type Ending, type NoKey, type Try } from './try.js';

/** The pauses of a held message grow to this many times `retryAfter`. */
const MAX_BACKOFF = 8;

/** Runs the handler once per key. The message ends settled, given back for later, or rejected. */
export async function deliver(
  runtime: Runtime,
  rules: HandlerRules,
  delivery: Delivery,
): Promise<Ending | NoKey> {
  const { message } = delivery;
  const { settings } = rules;
  const acknowledgement = message.acknowledgement?.({ policy: settings, pauses: runtime.pauses });
  const keepAlive = message.keepAlive?.();
  const handle = (attempt: RunningAttempt): Promise<unknown[]> => {
    keepAlive?.stop();
    // An ack that went out before a commit that then failed would lose the message.
    acknowledgement?.holdAckWhile?.(() => attempt.tx !== undefined);
    return delivery.handle(attempt);
  };
  const tryOnce = (): Promise<Try> => tryDelivery(runtime.executor, rules, { ...delivery, handle });

  let last = await tryOnce();
  if (shouldHold(last, message, keepAlive)) {
    const pauseAfter = pacer(runtime.holds, settings.retryAfter);
    await runtime.holds.hold(async () => {
      if ((await pauseAfter(last)) && !keepAlive?.isRecalled) last = await tryOnce();
      return shouldHold(last, message, keepAlive);
    });
  }
  keepAlive?.stop();

  const { ending, pendingCommit } = last;
  const finish = (hasCommitted = true): void =>
    acknowledgement?.finish(hasCommitted ? ending.outcome : 'not committed');
  if (pendingCommit) void pendingCommit.then(finish);
  else finish();
  reportIfLost(runtime, rules, message, last);
  return ending;
}

function shouldHold({ setback }: Try, { redelivery }: Message, keepAlive?: KeepAlive): boolean {
  return (
    setback !== undefined && redelivery.holdsThrough.includes(setback) && !keepAlive?.isRecalled
  );
}

/** Gives a function that pauses after a try, and says whether the next is due. */
function pacer(holds: Holds, interval: number): (last: Try) => Promise<boolean> {
  const maxInterval = interval * MAX_BACKOFF;
  const backoff = pauses({ retries: Infinity, interval, multiplier: 2, maxInterval });
  return ({ setback, call }) =>
    setback === 'outage' && call
      ? holds.isStoreBack(call)
      : holds.pause(backoff.next().value ?? maxInterval).then(() => true);
}

/** Each such message gets a line of its own, which may be the only trace of it. */
function reportIfLost(
  { hub, log }: Runtime,
  { name, origin }: HandlerRules,
  { redelivery, isAwaited, place }: Message,
  { ending, call }: Try,
): void {
  const isDropped = ending.outcome === 'again later' && redelivery.isLastCopy;
  if (!('error' in ending) || (ending.outcome !== 'never' && !isDropped)) return;
  const { error } = ending;
  const code = error instanceof IdempotencyError ? error.code : 'IDEMPOTENCY_MISUSE';
  hub.rejected(code, origin, call?.key);
  if (isAwaited) return;
  const fate = isDropped ? 'dropped a message that it could hold no longer' : 'rejected a message';
  const cause = error instanceof Error ? error.message : 'An option threw.';
  log.loss(`${name} ${fate}${place ? ` (${place})` : ''}. ${code}: ${cause}`);
}

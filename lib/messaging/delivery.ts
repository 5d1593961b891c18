import { pauses as backoffOf } from '../core/engine/backoff.js';
import type { Holds } from '../core/engine/holds.js';
import { isFailedLookup } from '../core/callbacks.js';
import { codeOf, isRefusal } from '../core/errors.js';
import type { HandlerRules } from '../core/identity/selectors.js';
import type { Runtime } from '../core/runtime.js';
import type { Caller, Message } from './message.js';
import { tryDelivery, type Delivery, type Ending, type NoKey, type Try } from './try.js';

/** The pauses of a held message grow to this many times `retryAfter`. */
const MAX_BACKOFF = 8;

/** Runs the handler once per key. The message ends settled, given back for later, or rejected. */
export async function deliver(
  runtime: Runtime,
  rules: HandlerRules,
  message: Message,
  delivery: Delivery,
  caller: Caller = { hasLeft: false },
): Promise<Ending | NoKey> {
  const { executor, holds, pauses } = runtime;
  const { holdsThrough, isLastCopy } = message.redelivery;
  const warn = (text: string): void => rules.log.warnOnce(`${rules.name} ${text}`);
  const custody = message.takeCustody?.({ policy: rules.settings, pauses, caller, warn }) ?? {};
  const isRecalled = (): boolean =>
    custody.isRecalled?.() === true || (caller.hasLeft && !isLastCopy);
  const shouldHold = ({ setback }: Try): boolean =>
    setback !== undefined && holdsThrough.includes(setback) && !isRecalled();
  const tryOnce = (): Promise<Try> =>
    tryDelivery(executor, rules, delivery, custody, message.redelivery);

  let last = await tryOnce();
  if (shouldHold(last)) {
    reportFailedLookup(runtime, rules, message, last);
    const pauseAfter = pacer(holds, rules.settings.retryAfter);
    await holds.hold(async (isOver) => {
      const isDue = (await pauseAfter(last)) || isOver();
      if (isDue && !isRecalled()) last = await tryOnce();
      return shouldHold(last);
    });
  }

  const { ending, pendingCommit } = last;
  const finish = (hasCommitted = true): void =>
    custody.finish?.(hasCommitted ? ending.outcome : 'not committed');
  if (pendingCommit) void pendingCommit.then(finish);
  else finish();
  reportRejection(runtime, rules, message, last);
  return ending;
}

/** Gives a function that pauses after a try, and says whether the next is due. */
function pacer(holds: Holds, interval: number): (last: Try) => Promise<boolean> {
  const maxInterval = interval * MAX_BACKOFF;
  const backoff = backoffOf({ retries: Infinity, interval, multiplier: 2, maxInterval });
  return ({ setback, call }) =>
    setback === 'outage' && call
      ? holds.isStoreBack(call)
      : holds.pause(backoff.next().value ?? maxInterval).then(() => true);
}

/** Nothing else would say why this message waits. */
function reportFailedLookup(
  { log }: Runtime,
  { name }: HandlerRules,
  message: Message,
  { ending }: Try,
): void {
  if (!('error' in ending) || !isFailedLookup(ending.error)) return;
  log.error(`hold ${name}`, `${name} is holding ${inWords(message)}. ${causeOf(ending.error)}`);
}

/** A message that is lost gets a line of its own too, which may be the only trace of it. */
function reportRejection(
  { hub, log }: Runtime,
  { name, origin }: HandlerRules,
  message: Message,
  { ending, call }: Try,
): void {
  if (!('error' in ending)) return;
  const { outcome, error } = ending;
  const isDropped = outcome === 'again later' && message.redelivery.isLastCopy;
  if (outcome !== 'never' && !isDropped) {
    if (message.hearsRefusal?.(outcome) ?? message.isAwaited) hub.refused(error, origin, call);
    return;
  }
  if (message.isAwaited && isRefusal(error)) return hub.refused(error, origin, call);
  hub.rejected(error, origin, call);
  if (message.isAwaited) return;
  const fate = isDropped
    ? `dropped ${inWords(message)} that it could hold no longer`
    : `rejected ${inWords(message)}`;
  log.loss(`${name} ${fate}. ${codeOf(error)}: ${causeOf(error)}`);
}

function inWords({ place }: Message): string {
  return place ? `a message (${place})` : 'a message';
}

function causeOf(error: unknown): string {
  return error instanceof Error ? error.message : 'An option threw.';
}

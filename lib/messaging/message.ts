import { types } from 'node:util';
import type { MessageRetryQueue } from '../engine/message-retry-queue.js';
import { Sleeper } from '../time.js';
import type { MaybeAsync } from '../maybe-async.js';
import type { Settings } from '../options/settings.js';

/** What became of a message in one protected handler. */
export type DeliveryOutcome =
  /** The handler ran, or would run unprotected, so settling the message is its own business. */
  | 'ran'
  | 'failed'
  | 'no key'
  /** The handler succeeded, but its transaction did not commit. */
  | 'not committed'
  /** The library decides for the handler. */
  | 'settled'
  | 'again later'
  | 'never';

/**
 * What it costs to give back a message that cannot be handled now. It is `free` if the sender hears the refusal,
 * or the queue can postpone it. A broker's redeliveries are `counted` towards a limit. Some transports `never` redeliver.
 */
export type Redelivery = 'free' | 'counted' | 'never';

/** Nest's side of a delivery. It leaves early if an interceptor above the claim times out. */
export interface CallerState {
  hasStoppedWaiting: boolean;
  /** The handler is given nothing with which it could settle its message. */
  readonly passesOnlyPayload?: boolean;
  /** A guard has let it pass as a replay, so its handler must not run. */
  readonly isReplayOnly?: boolean;
}

export interface Terms {
  readonly policy: Settings;
  readonly holds: Pick<MessageRetryQueue, 'delay' | 'stopHoldingUntil'>;
  readonly caller: CallerState;
  /** Whether it has met a key in use or a setback, and so is more than slow. */
  readonly hasWaited: () => boolean;
  /** Logs the handler's name and this text, once. */
  readonly warn: (text: string) => void;
}

/** What a transport does with one message while one protected handler has it. */
export interface Custody {
  /** Another attempt has the key, so the message waits for that, and not for the store. */
  noteKeyInUse?(): void;
  /** The handler starts. An ack must wait while it is in a transaction, whose commit may fail. */
  start?(isInTransaction: () => boolean): void;
  /** Is given the call of a Nest handler, to make inside a context of its own. */
  readonly around?: <T>(handle: () => T) => T;
  /** Whether the handler has failed without throwing. */
  wasGivenBack?(emitted: unknown[]): MaybeAsync<boolean>;
  finish?(outcome: DeliveryOutcome): void;
}

/** One message, as its transport's adapter describes it. Describing a message has no effect on it. */
export interface Message {
  readonly payload: unknown;
  readonly redelivery: Redelivery;
  /** Whether somebody could still find it after it was rejected, as in a dead-letter queue. */
  keepsRejected?(): MaybeAsync<boolean>;
  /** Whether a sender waits for the result, and hears of a refusal. */
  readonly isAwaited?: boolean;
  /** Whether the sender is answered with the refusal that led to `outcome`. By default, if it `isAwaited`. */
  repliesWithRefusal?(outcome: DeliveryOutcome): boolean;
  /** What it was sent to, such as a topic or a routing key. */
  readonly pattern?: string;
  /** What makes it other work than a message with the same key and pattern. */
  readonly variant?: string;
  /** Where an operator can find the message again. */
  readonly place?: string;
  /** Where the key is if the payload has none, as pairs of name and value. */
  headers?(): Iterable<[string, unknown]>;
  /** The key if the headers have none either. */
  readonly fallbackKey?: unknown;
  /** The last place for a key. It names one message only together with its payload, since senders reuse such ids. */
  messageId?(isKeyRequired: boolean): string | undefined;
  /** Undoes what the transport's decoding has done to a key. */
  readKey?(decoded: unknown): unknown;
  takeCustody?(terms: Terms): Custody;
}

/**
 * Calls `act` if the message still waits for its handler after `delay` milliseconds. If that gives
 * another delay, it is called again. It keeps the broker from taking the message back.
 */
export function whileWaiting(
  custody: Custody,
  delay: number,
  act: () => MaybeAsync<number | void>,
  onEnd?: () => void,
): Custody {
  const wait = new Sleeper();
  const repeat = async (): Promise<void> => {
    for (let next: number | void = delay; next && (await wait.sleep(next));) next = await act();
  };
  // The connection has closed, so the broker has taken the message back anyway.
  repeat().catch(() => undefined);
  const end = (): void => (wait.end(), onEnd?.());
  return {
    ...custody,
    start: (isInTransaction) => (end(), custody.start?.(isInTransaction)),
    finish: (outcome) => (end(), custody.finish?.(outcome)),
  };
}

/** Whether a handler that listens to these gets messages of several patterns: a list, or one with a wildcard. */
export function areManyPatterns(patterns: unknown): boolean {
  const [first, ...others] = [patterns].flat();
  if (others.length > 0 || types.isRegExp(first)) return true;
  return typeof first === 'string' && /\*|(?:^|[./:])[>#+](?:$|[./:])/.test(first);
}

import { types } from 'node:util';
import type { Pauses } from '../core/engine/timers.js';
import type { MaybeAsync } from '../core/maybe-async.js';
import type { Settings } from '../core/options/settings.js';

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
 * Why a message must be tried again. A `refusal` is a key in use or a failed lookup. A run is
 * `interrupted` if it lost its claim, or met an outage after it had started.
 */
export type Setback = 'outage' | 'refusal' | 'interrupted';

/** What becomes of a message that cannot be handled now. */
export interface Redelivery {
  /** What the library waits out itself, before it gives the message back. */
  readonly holdsThrough: readonly Setback[];
  /** Whether giving the message back loses it. */
  readonly isLastCopy?: boolean;
  /** Whether the broker has no dead-letter queue for a message that is rejected. */
  readonly dropsRejected?: boolean;
}

/** The sender hears the refusal, or the transport has its own way to try again. */
export const LEFT_TO_SENDER: Redelivery = { holdsThrough: [] };
/** A broker counts its deliveries, and an outage would use them up. */
export const BY_BROKER: Redelivery = { holdsThrough: ['outage'] };
export const BY_NOBODY: Redelivery = {
  holdsThrough: ['outage', 'refusal', 'interrupted'],
  isLastCopy: true,
};

/** Nest's side of a delivery. It leaves early if an interceptor above the claim times out. */
export interface Caller {
  hasLeft: boolean;
  /** The handler is given nothing with which it could settle its message. */
  readonly passesOnlyPayload?: boolean;
}

export interface Terms {
  readonly policy: Settings;
  readonly pauses: Pauses;
  readonly caller: Caller;
  /** Logs the handler's name and this text, once. */
  readonly warn: (text: string) => void;
}

/** What a transport does with one message while one protected handler has it. */
export interface Custody {
  /** The broker or the app has taken the message back, so it must not be held. */
  isRecalled?(): boolean;
  /** The handler starts. An ack must wait while it is in a transaction, whose commit may fail. */
  start?(isInTransaction: () => boolean): void;
  /** Whether the handler has failed without throwing. */
  wasGivenBack?(emitted: unknown[]): MaybeAsync<boolean>;
  finish?(outcome: DeliveryOutcome): void;
}

/** One message, as its transport's adapter describes it. Describing a message has no effect on it. */
export interface Message {
  readonly payload: unknown;
  readonly redelivery: Redelivery;
  /** Whether a sender waits for the result, and hears of a refusal. */
  readonly isAwaited?: boolean;
  /** Whether the sender is answered with the refusal that led to `outcome`. By default, if it `isAwaited`. */
  hearsRefusal?(outcome: DeliveryOutcome): boolean;
  /** What it was sent to, such as a topic or a routing key. */
  readonly pattern?: string;
  /** Where an operator can find the message again. */
  readonly place?: string;
  /** Where the key is if the payload has none, as pairs of name and value. */
  headers?(): Iterable<[string, unknown]>;
  /** The key if the headers have none either. */
  spareKey?(isRequired: boolean): unknown;
  /** Undoes what the transport's decoding has done to a key. */
  readKey?(decoded: unknown): unknown;
  takeCustody?(terms: Terms): Custody;
}

/** Whether a handler that listens to these gets messages of several patterns: a list, or one with a wildcard. */
export function areManyPatterns(patterns: unknown): boolean {
  const [first, ...others] = [patterns].flat();
  if (others.length > 0 || types.isRegExp(first)) return true;
  return typeof first === 'string' && /\*|(?:^|[./:])[>#+](?:$|[./:])/.test(first);
}

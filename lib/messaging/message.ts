// What the adapter of a broker or a queue library tells a delivery about one message.
import { types } from 'node:util';
import type { MessageRetryQueue } from '../engine/message-retry-queue.js';
import type { Settings } from '../options/settings.js';

/** One message, as its adapter describes it. Describing a message has no effect on it. */
export interface Message {
  readonly payload: unknown;
  readonly redelivery: Redelivery;
  /** Whether somebody could still find it after it was rejected, as in a dead-letter queue. */
  keepsRejected?(): boolean | Promise<boolean>;
  /** It is a request: its sender waits for a reply. */
  readonly isAwaited?: boolean;
  /** Whether the sender gets the refusal that led to `outcome` as a reply. By default, if it `isAwaited`. */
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
  /** Called once for each protected handler, before its first try. */
  createAcknowledger?(delivery: DeliveryContext): Acknowledger;
}

/** What it costs to give back a message that cannot be handled now. */
export type Redelivery =
  /** Nothing: its sender is told to retry, or its queue can postpone it. */
  | 'free'
  /** The broker sends it again, but counts that towards a delivery limit. */
  | 'counted'
  /** It would be lost. */
  | 'never';

/** Follows a message through one protected handler, and does what its broker needs at each step. */
export interface Acknowledger {
  /** The message waits for another attempt that has its key, and not for the store. */
  noteKeyInUse?(): void;
  /** The handler starts. An ack must wait while it is in a transaction, whose commit may fail. */
  start?(isInTransaction: () => boolean): void;
  /** Wraps the call of a Nest handler, as to run it in an async context. */
  readonly around?: <T>(handle: () => T) => T;
  /** Whether the handler has failed without throwing, as by a nack. */
  wasGivenBack?(emitted: unknown[]): boolean | Promise<boolean>;
  /** No more tries follow, and the handler's transaction has ended. */
  finish?(outcome: DeliveryOutcome): void;
}

/** What became of a message in one protected handler. */
export type DeliveryOutcome =
  // The handler ran, or is about to run with no key, so the app settles the message.
  | 'ran'
  | 'failed'
  | 'no key'
  // The handler succeeded, but its transaction did not commit.
  | 'not committed'
  // The library settles the message. One that is `settled` is a duplicate of work that is done.
  | 'settled'
  | 'again later'
  | 'rejected';

/** What an acknowledger may use of its delivery. */
export interface DeliveryContext {
  readonly settings: Settings;
  readonly retryQueue: MessageRetryQueue;
  readonly caller: CallerState;
  /** Whether the message has been held or has met a key in use. If not, its first try is merely slow. */
  readonly hasWaited: () => boolean;
  /** Logs the handler's name and this text, once. */
  readonly warn: (text: string) => void;
}

/** The state of the code that has called the delivery, which is Nest's chain of interceptors. */
export interface CallerState {
  /** It has ended. If that is before the delivery has, an outer interceptor has timed out. */
  hasStoppedWaiting: boolean;
  /** The handler is given nothing with which it could settle its message. */
  readonly passesOnlyPayload?: boolean;
  /** A guard has let the message pass as a replay, so its handler must not run. */
  readonly isReplayOnly?: boolean;
}

/** Whether a handler that listens to these gets messages of several patterns: a list, or one with a wildcard. */
export function areManyPatterns(patterns: unknown): boolean {
  const [first, ...others] = [patterns].flat();
  if (others.length > 0 || types.isRegExp(first)) return true;
  return typeof first === 'string' && /\*|(?:^|[./:])[>#+](?:$|[./:])/.test(first);
}

// What the adapters share for libraries that call a provider's method, such as BullMQ.
import type { ConsumerInput } from '../message-call.js';
import type { Message } from '../message.js';
import type { DeliveryResult } from '../try.js';

/** What an adapter can ask of the app while it describes a message. */
export interface ConsumerHost {
  /** The app's providers whose token passes the test. */
  readonly providers: (isWanted: (token: unknown) => boolean) => unknown[];
  readonly warn: (advice: string) => void;
}

/** A message of a library that calls a provider's method, and settles by what that returns or throws. */
export interface MethodMessage extends Message, Pick<ConsumerInput, 'pathStart' | 'former'> {
  /** What `fingerprint: true` compares, without what changes with each delivery. */
  readonly content?: unknown[];
  /** If it was sent with several arguments. */
  readonly payloads?: unknown[];
  /** Returns or throws whatever makes the queue library settle the message accordingly. `pause` waits for `retryAfter`. */
  answer(result: DeliveryResult, pause: () => Promise<unknown>): unknown;
}

/** A provider's method that a queue library calls. */
export interface Consumer {
  /** Its result goes nowhere. */
  readonly isEvent: boolean;
  /** A sender waits for its result. */
  readonly isRequest?: boolean;
  /** Its messages have a place for a key, so it needs no `key` option. */
  readonly hasHeaders: boolean;
  readonly isBatch?: boolean;
  /** Undefined if the app has called the method itself. */
  describe(delivered: unknown[], host: ConsumerHost): MethodMessage | undefined;
}

/** Recognises a library's decorator in one entry of the metadata of a method or its class. */
export type ConsumerAdapter = (key: unknown, value: never, method: string) => Consumer | undefined;

export const CANNOT_PROTECT_BATCH =
  'cannot protect a batch, since its messages may come again in other batches. ' +
  'Call IdempotencyService.execute() for each of its messages instead.';

/** Tells a library's provider by its methods, since importing the library would make every app need it. */
export function isClassWith(...methods: string[]): (token: unknown) => boolean {
  return (token) =>
    methods.every((method) => method in Object((token as { prototype?: object }).prototype));
}

/** Ends as the handler itself has. */
export function returnOrThrow(result: DeliveryResult): unknown {
  if ('error' in result) throw result.error;
  return result.emitted[0];
}

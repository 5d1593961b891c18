import type { Policy } from '../../core/engine/call.js';
import type { Pauses } from '../../core/engine/timers.js';
import { retryAfterSeconds, type Refusal } from '../../core/errors.js';

/** What became of a message in one protected handler. */
export type DeliveryOutcome =
  /** The handler ran, or would run unprotected, so settling the message is its own business. */
  | 'ran'
  | 'failed'
  | 'no key'
  /** The handler succeeded, but its transaction did not commit. */
  | 'not committed'
  /** The handler did not run, so the library settles the message. */
  | 'settled'
  | 'again later'
  | 'never';

/** A message that waits to be acknowledged. */
export interface Acknowledgement {
  /** Whether the handler gave the message back to the broker, which is a failure. */
  readonly wasTurnedDown: boolean;
  /** While this is so, the handler's ack waits for `finish`, where a failed commit turns it into a requeue. */
  holdAckWhile(isInTransaction: () => boolean): void;
  finish(outcome: DeliveryOutcome, policy: Policy, pauses: Pauses): void;
}

/** All that differs between transports. `Context` is what Nest passes beside the payload. */
export interface Transport<Context = never> {
  recognizes(context: Context): boolean;
  /** Where the key is if the payload has none, as pairs of name and value. */
  headers(context: Context): Iterable<[string, unknown]>;
  /** The error that this transport takes for a refusal. */
  spellRefusal(refusal: Refusal): Promise<Error>;
  /** Undefined if nobody has to acknowledge this message. */
  acknowledgement?(context: Context): Acknowledgement | undefined;
}

/** The package is optional, so it is loaded only once a message needs it. */
export async function asRpcException(refusal: Refusal): Promise<Error> {
  const { RpcException } = await import('@nestjs/microservices');
  const { code, message, retryable } = refusal;
  const retryAfter = retryAfterSeconds(refusal);
  return new RpcException({ status: 'error', code, message, retryable, retryAfter });
}

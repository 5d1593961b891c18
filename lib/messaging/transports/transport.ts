import { retryAfterSeconds, type Refusal } from '../../core/errors.js';
import { BY_NOBODY, LEFT_TO_SENDER, type DeliveryOutcome, type Message } from '../message.js';

/** What Nest passes to a message handler. */
export interface Received<Context> {
  readonly payload: unknown;
  readonly context: Context;
  /** gRPC's call. */
  readonly call?: unknown;
  /** False if it was emitted as an event, whichever decorator its handler has. */
  readonly isAwaited: boolean;
}

/** A message of one of Nest's transports. */
export interface RpcMessage extends Message {
  /** The sender waits for replies while it still sends, so they cannot be held back. */
  readonly isConversation?: boolean;
  /** The error that this transport takes for a refusal. By default an `RpcException`. */
  spellRefusal?(refusal: Refusal): Promise<Error>;
  /** False if an error after this outcome would block the queue. */
  mayThrow?(outcome: DeliveryOutcome): boolean;
}

/** All that differs between Nest's transports. `Context` is what Nest passes beside the payload. */
export interface Transport<Context = never> {
  recognizes(context: Context): boolean;
  describe(received: Received<Context>): RpcMessage;
}

/** A message that is delivered once, and never acknowledged. */
export function deliveredOnce({ payload, isAwaited }: Received<unknown>): RpcMessage {
  return { payload, isAwaited, redelivery: isAwaited ? LEFT_TO_SENDER : BY_NOBODY };
}

export function replyOf(refusal: Refusal): object {
  const { code, message, retryable } = refusal;
  return { status: 'error', code, message, retryable, retryAfter: retryAfterSeconds(refusal) };
}

/** The package is optional, so it is loaded only once a message needs it. */
export async function rpcException(reply: object): Promise<Error> {
  const { RpcException } = await import('@nestjs/microservices');
  return new RpcException(reply);
}

export function spellRefusal(message: RpcMessage, refusal: Refusal): Promise<Error> {
  return message.spellRefusal?.(refusal) ?? rpcException(replyOf(refusal));
}

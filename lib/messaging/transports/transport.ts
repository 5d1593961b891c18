// What the adapters of Nest's transports share, and how a refusal travels from a server to its client.
import { isRefusal, refuse, retryAfterSeconds, type Refusal } from '../../errors.js';
import type { DeliveryOutcome, Message } from '../message.js';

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
  readonly isBidirectional?: boolean;
  /** The error that this transport takes for a refusal. By default an `RpcException`. */
  toTransportError?(refusal: Refusal): Promise<Error>;
  /** Asked before the error of this outcome is thrown at Nest. False if it must be swallowed, or it would block the queue. */
  mayThrow?(outcome: DeliveryOutcome): boolean;
}

/** All that differs between Nest's transports. `Context` is what Nest passes beside the payload. */
export interface Transport<Context = never> {
  recognizes(context: Context): boolean;
  describe(received: Received<Context>): RpcMessage;
}

/** A message that is delivered once, and never acknowledged. */
export function describeDeliveredOnce(
  { payload, isAwaited }: Received<unknown>,
  headers: Message['headers'],
): RpcMessage {
  return { payload, isAwaited, headers, redelivery: isAwaited ? 'free' : 'never' };
}

/** The packet's metadata, which Nest has from version 12 on. */
export function readMetadata(context: unknown): [string, unknown][] {
  return Object.entries((Object(context) as { getMetadata?(): object }).getMetadata?.() ?? {});
}

export function toReply(refusal: Refusal): object {
  const { code, message, retryable } = refusal;
  return { status: 'error', code, message, retryable, retryAfter: retryAfterSeconds(refusal) };
}

/** What a client throws for a reply of `toReply`. gRPC has the fields in its trailers. */
interface RefusedReply {
  readonly code?: unknown;
  readonly retryable?: unknown;
  readonly retryAfter?: unknown;
  readonly metadata?: { get?(name: string): unknown[] };
}

export const TRAILER = { code: 'idempotency-error-code', pushback: 'grpc-retry-pushback-ms' };

/**
 * Gives the refusal that an error is, or that another service has replied with if it says to try again.
 * Any other refusal from a service means that this app has called it wrongly, and stays an ordinary error.
 */
export function readRefusal(error: unknown): Refusal | undefined {
  if (isRefusal(error)) return error;
  const { code, retryable, retryAfter, metadata } = Object(error) as RefusedReply;
  const trailer = (name: string): unknown =>
    typeof code === 'number' ? metadata?.get?.(name)?.[0] : undefined;
  const pause = Number(trailer(TRAILER.pushback) ?? Number(retryAfter) * 1000) || 0;
  switch (retryable === true ? code : trailer(TRAILER.code)) {
    case 'IDEMPOTENCY_KEY_IN_USE':
      return refuse.inUse(pause);
    case 'IDEMPOTENCY_WAIT_EXHAUSTED':
      return refuse.waitExhausted(pause);
    case 'IDEMPOTENCY_STORE_UNAVAILABLE':
      return refuse.storeUnavailable(pause, error);
    default:
      return undefined;
  }
}

/** The package is optional, so it is loaded only once a message needs it. */
export async function createRpcException(reply: object): Promise<Error> {
  const { RpcException } = await import('@nestjs/microservices');
  return new RpcException(reply);
}

export function toTransportError(message: RpcMessage, refusal: Refusal): Promise<Error> {
  return message.toTransportError?.(refusal) ?? createRpcException(toReply(refusal));
}

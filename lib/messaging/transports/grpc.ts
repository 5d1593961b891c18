// Checked against @grpc/grpc-js 1.14.
//
// The key should be a string field: under the loader's `longs: String` and `defaults: true`, an unset 64-bit field is
// '0', which counts as a key. A streaming call has one key, in its metadata, and its messages are not compared.
import { setImmediate as nextTurn, setTimeout as sleep } from 'node:timers/promises';
import type { Refusal, RefusalCode } from '../../errors.js';
import { withoutRepeats } from '../../identity/keys.js';
import type { Acknowledger, DeliveryContext } from '../message.js';
import { toReply, createRpcException, TRAILER, type Transport } from './transport.js';

interface Metadata {
  getMap?(): Record<string, string | Buffer>;
  set(name: string, value: string): void;
}

/** The chain of a call's interceptors, at whose end grpc-js 1.14 keeps the kind of method. */
interface InterceptorLink {
  readonly nextCall?: InterceptorLink;
  readonly handler?: { readonly type?: string };
}

/** A call is readable if the client streams. */
interface ServerCall {
  readonly call?: InterceptorLink;
  readonly cancelled?: boolean;
  readonly readableEnded?: boolean;
  readonly read?: unknown;
  readonly write?: unknown;
  pause(): unknown;
  resume(): unknown;
  once(event: 'end', listener: () => void): unknown;
}

const STATUS = {
  INVALID_ARGUMENT: 3,
  RESOURCE_EXHAUSTED: 8,
  FAILED_PRECONDITION: 9,
  ABORTED: 10,
  UNAVAILABLE: 14,
  DATA_LOSS: 15,
};

const STATUS_BY_CODE: Record<RefusalCode, number> = {
  IDEMPOTENCY_KEY_REQUIRED: STATUS.INVALID_ARGUMENT,
  IDEMPOTENCY_KEY_INVALID: STATUS.INVALID_ARGUMENT,
  IDEMPOTENCY_KEY_REUSED: STATUS.FAILED_PRECONDITION,
  IDEMPOTENCY_RESULT_UNAVAILABLE: STATUS.FAILED_PRECONDITION,
  IDEMPOTENCY_OUTCOME_UNKNOWN: STATUS.FAILED_PRECONDITION,
  IDEMPOTENCY_UNDONE: STATUS.FAILED_PRECONDITION,
  IDEMPOTENCY_KEY_IN_USE: STATUS.ABORTED,
  IDEMPOTENCY_WAIT_EXHAUSTED: STATUS.ABORTED,
  IDEMPOTENCY_STORE_UNAVAILABLE: STATUS.UNAVAILABLE,
  IDEMPOTENCY_REQUEST_TOO_LARGE: STATUS.RESOURCE_EXHAUSTED,
  IDEMPOTENCY_RECORD_UNREADABLE: STATUS.DATA_LOSS,
};

export const grpc: Transport<Metadata> = {
  recognizes: (metadata) => metadata.getMap !== undefined,
  describe({ payload, context: metadata, call = {} }) {
    const { read, write, call: link } = call as ServerCall;
    return {
      payload,
      isAwaited: true,
      isBidirectional:
        read !== undefined && write !== undefined && findMethodType(link) !== 'clientStream',
      redelivery: 'free',
      // Metadata are HTTP headers, which a proxy may repeat.
      headers: () =>
        Object.entries(metadata.getMap?.() ?? {}).map(([name, value]) => [
          name,
          typeof value === 'string' ? withoutRepeats(value) : value,
        ]),
      // The field's name under the loader's `keepCase`.
      fallbackKey: (payload as { idempotency_key?: unknown } | undefined)?.idempotency_key,
      readKey: (value) => (isUnset(value) ? undefined : value),
      createAcknowledger: read
        ? (delivery) => pauseUntilHandlerStarts(call as ServerCall, delivery)
        : undefined,
      toTransportError: (refusal) => toStatusError(refusal, metadata),
    };
  },
};

/** What the loader's `defaults: true` puts in a field that the client left out. */
function isUnset(value: unknown): boolean {
  return value === '' || value === 0 || (Buffer.isBuffer(value) && value.length === 0);
}

function findMethodType(link: InterceptorLink | undefined): string | undefined {
  return link?.nextCall ? findMethodType(link.nextCall) : link?.handler?.type;
}

/** Keeps a client's streamed messages waiting while the key is claimed, and while a transaction begins. */
function pauseUntilHandlerStarts(call: ServerCall, { settings }: DeliveryContext): Acknowledger {
  // Nest 11 loses a stream that ends before its handler has subscribed, which is one event loop turn after it starts.
  call.pause();
  let isFinished = false;
  const resumeWhen = async (isEntered: () => boolean): Promise<void> => {
    while (!isFinished && !isEntered()) await sleep(1);
    await nextTurn();
    call.resume();
  };
  return {
    start: (isInTransaction) =>
      void resumeWhen(settings.transactional ? isInTransaction : () => true),
    finish(): void {
      isFinished = true;
      void resumeWhen(() => true);
    },
    wasGivenBack: watchForBreak(call),
  };
}

/**
 * Nest ends a broken stream as if it were whole, so its handler succeeds on a part of the request.
 * A closed connection even emits `end`, and is known by the cancellation in that same turn.
 * Returns a function that says whether the stream broke.
 */
function watchForBreak(call: ServerCall): () => Promise<boolean> {
  let isWhole = call.readableEnded === true && !call.cancelled;
  call.once('end', () => void nextTurn().then(() => (isWhole = !call.cancelled)));
  return () => nextTurn().then(() => call.cancelled === true && !isWhole);
}

function toStatusError(refusal: Refusal, received: Metadata): Promise<Error> {
  const { code, retryAfter } = refusal;
  const metadata = new (received.constructor as new () => Metadata)();
  metadata.set(TRAILER.code, code);
  // A client with a retry policy waits this long.
  if (retryAfter) metadata.set(TRAILER.pushback, String(Math.ceil(retryAfter)));
  return createRpcException({ ...toReply(refusal), code: STATUS_BY_CODE[code], metadata });
}

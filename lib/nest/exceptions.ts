// Refusals as each kind of caller expects them, and what the app's own exceptions say of its work.
import { inspect } from 'node:util';
import * as nest from '@nestjs/common';
import { BadRequestException, HttpException, type ExecutionContext } from '@nestjs/common';
import {
  mentionsTryAgain,
  retryAfterSeconds,
  saysTryAgain,
  type IdempotencyError,
  type Refusal,
  type RefusalCode,
} from '../errors.js';
import type { InterceptorFailure } from '../http/lifecycle.js';
import type { HandlerEnding } from '../http/outcome.js';
import { getRequestState } from '../http/request/request-state.js';
import { BodyCutShort } from '../http/request/unread-body.js';
import {
  buildProblem,
  PROBLEM_TYPE,
  REFUSAL_STATUS,
  setRefusalHeaders,
} from '../http/response/problem.js';
import type { ResponseAdapter } from '../http/response/response-adapter.js';
import { readRefusal, toTransportError } from '../messaging/transports/transport.js';
import { readMessage } from './message.js';

/**
 * A refusal on a route. Its response is an RFC 9457 problem, and its `cause` the `IdempotencyError`.
 * Whatever body your filter sends, the header `Idempotency-Error-Code` has the `code`.
 * A refusal from `IdempotencyService` that a route lets through becomes one too, and so does a
 * retryable one from a `ClientProxy` or a gRPC client. None is ever recorded.
 *
 * On a protected handler, an interceptor may replace a refusal with another error, but not with a
 * success: the client still gets the refusal. An exception filter can, so take care that yours does not.
 *
 * @example
 * ```ts
 * @Catch(IdempotencyHttpException)
 * class RefusalFilter implements ExceptionFilter {
 *   catch(exception: IdempotencyHttpException, host: ArgumentsHost) {
 *     const response = host.switchToHttp().getResponse<Response>();
 *     response.status(exception.getStatus()).json({ error: exception.code });
 *   }
 * }
 * ```
 */
export class IdempotencyHttpException extends HttpException {
  readonly code: RefusalCode;

  constructor(
    refusal: IdempotencyError & { readonly code: RefusalCode },
    type = 'about:blank',
    status: number = REFUSAL_STATUS[refusal.code],
  ) {
    super(buildProblem(refusal, type, status), status, { cause: refusal });
    // Filters read `message`, as on Nest's own exceptions. It repeats `detail`, so it is sent only if one sets it.
    Object.defineProperty(this.getResponse(), 'message', {
      configurable: true,
      get: () => refusal.message,
      set(this: object, value: unknown) {
        Object.defineProperty(this, 'message', { value, enumerable: true, writable: true });
      },
    });
    this.message = refusal.message;
    this.code = refusal.code;
  }
}

/**
 * An error of this library as the app's filters expect it, with the response made ready. Any other stays as it is.
 * A response that `isShared` with a running handler is not touched until the refusal is sent.
 */
export function toHttpException(
  error: unknown,
  response: ResponseAdapter,
  documentationUrl: string | undefined,
  { isShared = false } = {},
): unknown {
  if (error instanceof BodyCutShort) {
    return new BadRequestException(error.message, { cause: error.cause });
  }
  const refusal = readRefusal(error);
  if (!refusal) return error;
  const status = getRequestState(response.raw.req)?.route.refusalStatuses[refusal.code];
  const exception = new IdempotencyHttpException(refusal, documentationUrl, status);
  if (response.raw.headersSent) return exception;
  if (!isShared) {
    response.raw.statusCode = exception.getStatus();
    setRefusalHeaders(response, refusal, documentationUrl);
  }
  response.beforeSending(exception.getResponse(), () => {
    if (isShared) setRefusalHeaders(response, refusal, documentationUrl);
    // Set at the last moment, because Nest 11 replaces a type that it finds on an error.
    response.setHeader('Content-Type', PROBLEM_TYPE);
  });
  return exception;
}

/** Nest 11 and later log no error of this kind. It is not an HttpException, whose code Apollo's driver replaces. */
const ExpectedError = (nest as Partial<typeof nest>).IntrinsicException ?? Error;

/** graphql-js sends a thrown error's `extensions` to the client. */
export function toGraphqlError(refusal: Refusal): Error {
  const { code, message, retryable } = refusal;
  const extensions = {
    code,
    status: REFUSAL_STATUS[code],
    retryable,
    retryAfter: retryAfterSeconds(refusal),
  };
  return Object.assign(new ExpectedError(message, { cause: refusal }), { code, extensions });
}

/** Throws a refusal as the caller of a mutation or the sender of a message expects it. */
export async function throwRefusal(refusal: Refusal, context: ExecutionContext): Promise<never> {
  switch (context.getType<string>()) {
    case 'graphql':
      throw toGraphqlError(refusal);
    case 'rpc':
      throw await toTransportError(readMessage(context), refusal);
    default:
      throw refusal;
  }
}

/** What a stream pipeline throws at a handler whose client has gone. */
const HANG_UP_CODES = new Set<unknown>([
  'ERR_STREAM_PREMATURE_CLOSE',
  'ERR_STREAM_UNABLE_TO_PIPE',
  'ERR_STREAM_DESTROYED',
]);

/** What an error that a handler threw says of its work. */
export function classifyHandlerError(error: unknown, hasClientHungUp: boolean): HandlerEnding {
  if (readRefusal(error) || error instanceof IdempotencyHttpException) {
    return { kind: 'notCounted' };
  }
  if (hasClientHungUp && HANG_UP_CODES.has((error as { code?: unknown } | undefined)?.code)) {
    return { kind: 'threwAtHangUp' };
  }
  if (!(error instanceof HttpException)) return { kind: 'threw' };
  const body = error.getResponse();
  // The app's filter may leave the code out of the response.
  const isPassedOn = saysTryAgain(error.cause) || mentionsTryAgain(inspect(body));
  return isPassedOn
    ? { kind: 'notCounted' }
    : { kind: 'threwHttpError', status: error.getStatus(), body };
}

/** For an error of an interceptor or a decorator. A timeout only stops waiting. After any other failure, the work may have been rolled back. */
export function classifyFailure(error: unknown): InterceptorFailure {
  const status = error instanceof HttpException ? error.getStatus() : undefined;
  const isTimeout =
    status === 408 || status === 504 || (error as Error | undefined)?.name === 'TimeoutError';
  return isTimeout ? 'timeout' : 'error';
}

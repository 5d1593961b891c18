import { inspect } from 'node:util';
import { BadRequestException, HttpException } from '@nestjs/common';
import {
  mentionsTryAgain,
  saysTryAgain,
  type IdempotencyError,
  type RefusalCode,
} from '../errors.js';
import type { HandlerEnding } from '../http/outcome.js';
import { getRequestState } from '../http/request/request-state.js';
import { BodyCutShort } from '../http/request/unread-body.js';
import {
  setRefusalHeaders,
  PROBLEM_TYPE,
  buildProblem,
  REFUSAL_STATUS,
} from '../http/response/problem.js';
import type { ResponseAdapter } from '../http/response/response-adapter.js';
import { readRefusal } from '../messaging/transports/transport.js';

/**
 * A refusal on a route. Its response is an RFC 9457 problem, and its `cause` the `IdempotencyError`.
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

/** What a stream pipeline throws at a handler whose client has gone. */
const HANG_UP_CODES = new Set<unknown>([
  'ERR_STREAM_PREMATURE_CLOSE',
  'ERR_STREAM_UNABLE_TO_PIPE',
  'ERR_STREAM_DESTROYED',
]);

/** What an error that a handler threw says of its work. */
export function endingOf(error: unknown, hasClientHungUp: boolean): HandlerEnding {
  if (readRefusal(error) || error instanceof IdempotencyHttpException)
    return { kind: 'notCounted' };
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

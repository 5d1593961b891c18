import { STATUS_CODES } from 'node:http';
import { HttpException } from '@nestjs/common';
import type { IdempotencyError, Refusal, RefusalCode } from '../../core/errors.js';

export const PROBLEM_TYPE = 'application/problem+json; charset=utf-8';

export const REFUSAL_STATUS: Readonly<Record<RefusalCode, number>> = {
  IDEMPOTENCY_KEY_REQUIRED: 400,
  IDEMPOTENCY_KEY_INVALID: 400,
  IDEMPOTENCY_KEY_IN_USE: 409,
  IDEMPOTENCY_WAIT_EXHAUSTED: 409,
  IDEMPOTENCY_RESULT_UNAVAILABLE: 410,
  IDEMPOTENCY_OUTCOME_UNKNOWN: 410,
  IDEMPOTENCY_REQUEST_TOO_LARGE: 413,
  IDEMPOTENCY_KEY_REUSED: 422,
  IDEMPOTENCY_RECORD_UNREADABLE: 500,
  IDEMPOTENCY_STORE_UNAVAILABLE: 503,
};

/** A refusal on a route. Its response is an RFC 9457 problem, and its `cause` the `IdempotencyError`. */
export class IdempotencyHttpException extends HttpException {
  readonly code: RefusalCode;

  constructor(refusal: IdempotencyError & { readonly code: RefusalCode }, type = 'about:blank') {
    const { code, message } = refusal;
    const status = REFUSAL_STATUS[code];
    // All refusals share one `type`, and `code` tells them apart.
    super({ type, title: STATUS_CODES[status], status, detail: message, code }, status, {
      cause: refusal,
    });
    this.message = message;
    this.code = code;
  }
}

export function retryAfterSeconds({ retryAfter }: Refusal): number | undefined {
  return retryAfter === undefined ? undefined : Math.ceil(retryAfter / 1000);
}

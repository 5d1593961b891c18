import { STATUS_CODES, type OutgoingHttpHeaders } from 'node:http';
import {
  isRefusal,
  misuse,
  retryAfterSeconds,
  type IdempotencyError,
  type Refusal,
  type RefusalCode,
} from '../../errors.js';
import type { Webhook } from '../../options/webhook.js';
import type { ResponseAdapter } from './response-adapter.js';

export const PROBLEM_TYPE = 'application/problem+json; charset=utf-8';

/** An exception filter that reshapes the body usually drops the code, which a client needs after a 410. */
export const CODE_HEADER = 'Idempotency-Error-Code';

export type RefusalStatuses = Readonly<Record<RefusalCode, number>>;

/** Every refusal's code, and its status on a route. */
export const REFUSAL_STATUS: RefusalStatuses = {
  IDEMPOTENCY_KEY_REQUIRED: 400,
  IDEMPOTENCY_KEY_INVALID: 400,
  IDEMPOTENCY_KEY_IN_USE: 409,
  IDEMPOTENCY_WAIT_EXHAUSTED: 409,
  IDEMPOTENCY_RESULT_UNAVAILABLE: 410,
  IDEMPOTENCY_OUTCOME_UNKNOWN: 410,
  IDEMPOTENCY_UNDONE: 410,
  IDEMPOTENCY_REQUEST_TOO_LARGE: 413,
  IDEMPOTENCY_KEY_REUSED: 422,
  IDEMPOTENCY_RECORD_UNREADABLE: 500,
  IDEMPOTENCY_STORE_UNAVAILABLE: 503,
};

/** A webhook's sender reads only the status, and a 410 may make it disable the endpoint. */
export function webhookStatuses({ sender }: Webhook): RefusalStatuses {
  const inUse = sender?.retriesOnly5xx ? 503 : 409;
  return {
    ...REFUSAL_STATUS,
    IDEMPOTENCY_KEY_IN_USE: inUse,
    IDEMPOTENCY_WAIT_EXHAUSTED: inUse,
    // Only for a call inside the handler. A delivery whose own result is unavailable or undone gets a 200.
    IDEMPOTENCY_RESULT_UNAVAILABLE: 500,
    IDEMPOTENCY_OUTCOME_UNKNOWN: 500,
    IDEMPOTENCY_UNDONE: 500,
  };
}

/** The body of a refusal, as RFC 9457 has it. All refusals share one `type`, and `code` tells them apart. */
export function buildProblem(
  { code, message, retryable }: IdempotencyError,
  type = 'about:blank',
  status = REFUSAL_STATUS[code as RefusalCode],
): object {
  return { type, title: STATUS_CODES[status], status, detail: message, code, retryable };
}

export function setRefusalHeaders(
  response: ResponseAdapter,
  refusal: Refusal,
  documentationUrl: string | undefined,
): void {
  response.setHeader(CODE_HEADER, refusal.code);
  if (documentationUrl) response.setHeader('Link', `<${documentationUrl}>; rel="describedby"`);
  const retryAfter = retryAfterSeconds(refusal);
  if (retryAfter !== undefined) response.setHeader('Retry-After', String(retryAfter));
}

/** Puts back the status and the headers from before a refusal, for a request that is tried again. */
export function removeRefusal(
  response: ResponseAdapter,
  status: number,
  earlier: OutgoingHttpHeaders,
): void {
  if (response.raw.headersSent) return;
  response.raw.statusCode = status;
  for (const name of [CODE_HEADER.toLowerCase(), 'link', 'retry-after']) {
    const value = earlier[name];
    if (value === undefined) response.removeHeader(name);
    else response.setHeader(name, value);
  }
}

/** Answers with a refusal or a misuse. Of the headers that are set, only the `earlier` ones go out with it. */
export function sendRefusal(
  response: ResponseAdapter,
  refusal: IdempotencyError,
  {
    documentationUrl,
    refusalStatuses,
  }: { documentationUrl?: string; refusalStatuses: RefusalStatuses },
  earlier: OutgoingHttpHeaders,
): void {
  if (response.raw.headersSent) return void response.raw.destroy();
  for (const name in response.headers()) response.removeHeader(name);
  for (const [name, value = ''] of Object.entries(earlier)) response.setHeader(name, value);
  if (isRefusal(refusal)) setRefusalHeaders(response, refusal, documentationUrl);
  const status = isRefusal(refusal) ? refusalStatuses[refusal.code] : 500;
  // The text of a misuse is for the log.
  const told = isRefusal(refusal) ? refusal : misuse('The server could not complete this request.');
  response.send({
    kind: 'response',
    head: { status, headers: { 'content-type': PROBLEM_TYPE } },
    body: Buffer.from(JSON.stringify(buildProblem(told, documentationUrl, status))),
  });
}

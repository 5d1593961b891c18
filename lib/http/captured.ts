// Reads what was captured of a request: first the facts for `decideOutcome`, then the record that it chose.
import type { Call } from '../engine/call.js';
import { DONE, type IdempotencyRecord } from '../engine/record.js';
import type { RequestState } from './lifecycle.js';
import type { Decision, RequestFacts } from './outcome.js';
import type { ResponseCapture } from './response/response-capture.js';
import type { Route } from './route.js';

/** False for a response that something else, such as a timeout, has written. */
export function isAnswerToRecord({ author }: RequestState): boolean {
  return author === 'handler' || author === 'framework';
}

export function responseFactsOf(
  state: RequestState,
  capture: ResponseCapture,
): RequestFacts['response'] {
  const isEarly = !isAnswerToRecord(state);
  if (isEarly && state.answeredBy !== 'handler') return undefined;
  const { head, isWhole } = isEarly ? capture.sent : capture.current;
  const byHandler = isEarly || state.author === 'handler';
  return head && { status: head.status, isWhole, byHandler, isEarly };
}

export function recordOf(
  { keep }: Decision,
  { ending, author }: RequestState,
  capture: ResponseCapture,
  { values, type }: Pick<Route, 'values' | 'type'>,
  call: Call,
): IdempotencyRecord {
  if (keep === 'response') {
    return capture.responseRecord(author === 'framework' && ending?.kind !== 'returned');
  }
  if (capture.current.isOverLimit) return DONE;
  if (keep === 'value' && ending?.kind === 'returned') {
    return capture.withHead(values.toRecord(call, ending.value, type));
  }
  if (keep === 'error' && ending?.kind === 'threwHttpError') {
    return capture.withHead(values.toRecord(call, ending.body), ending.status);
  }
  return DONE;
}

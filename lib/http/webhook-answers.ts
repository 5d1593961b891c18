// A sender reads only a status: a 2xx ends its retries, and a 410 may make it disable the endpoint.
import type { Call } from '../engine/call.js';
import type { ResponseRecord } from '../engine/record.js';
import type { StoreClient } from '../engine/store-client.js';
import { codeOf } from '../errors.js';
import type { Webhook } from '../options/webhook.js';
import { REFUSAL_STATUS, type RefusalStatuses } from './response/problem.js';

export function refusalStatusesOf({ sender }: Webhook): RefusalStatuses {
  const inUse = sender?.retriesOnly5xx ? 503 : 409;
  return {
    ...REFUSAL_STATUS,
    IDEMPOTENCY_KEY_IN_USE: inUse,
    IDEMPOTENCY_WAIT_EXHAUSTED: inUse,
    // Of a call inside the handler. The delivery's own is acknowledged instead.
    IDEMPOTENCY_RESULT_UNAVAILABLE: 500,
    IDEMPOTENCY_OUTCOME_UNKNOWN: 500,
  };
}

/** Whether a delivery that was refused has been handled before, so that only its response is missing. */
export async function wasHandled(store: StoreClient, call: Call, error: unknown): Promise<boolean> {
  const code = codeOf(error);
  if (code !== 'IDEMPOTENCY_RECORD_UNREADABLE') return code === 'IDEMPOTENCY_RESULT_UNAVAILABLE';
  // What could not be read may have been a step, or something that this library never wrote.
  const entry = await store.get(call).catch(() => undefined);
  return entry?.state === 'completed';
}

/** Stands in for a first response that cannot be replayed. */
export function acknowledgementOf({ sender }: Webhook): ResponseRecord {
  return {
    kind: 'response',
    head: { status: 200, headers: { 'content-type': 'text/plain; charset=utf-8' } },
    body: Buffer.from(sender?.acknowledgement ?? ''),
  };
}

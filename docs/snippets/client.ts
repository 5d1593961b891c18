import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';

export async function postOnce(
  url: string,
  payload: unknown,
  { key = String(randomUUID()), headers: ownHeaders = {}, retryFor = 5 * 60_000 } = {},
): Promise<Response> {
  // One key and one body for the operation, however often it is sent.
  const headers = { ...ownHeaders, 'Idempotency-Key': key, 'Content-Type': 'application/json' };
  const body = JSON.stringify(payload);
  const deadline = Date.now() + retryFor;
  let failures = 0;

  for (let backoff = 200; ; backoff = Math.min(backoff * 2, 5000)) {
    let pause = Math.random() * backoff;
    try {
      const signal = AbortSignal.timeout(10_000);
      const response = await fetch(url, { method: 'POST', headers, body, signal });
      // A body that breaks off is a lost answer too.
      await response.clone().arrayBuffer();
      const retryAfter = Number(response.headers.get('Retry-After')) || 0;
      const { status } = response;
      // A 409 without Retry-After is the handler's own, and final.
      const isBusy = status === 429 || (retryAfter > 0 && (status === 409 || status === 503));
      // After a failure the handler may run again, so those get only a few tries.
      const hasFailed = status >= 500 || status === 408 || status === 425;
      if (!isBusy && !(hasFailed && ++failures < 5)) return response;
      pause = Math.max(pause, retryAfter * 1000);
      if (Date.now() + pause > deadline) return response;
    } catch (error) {
      if (Date.now() + pause > deadline) throw error;
    }
    await sleep(pause);
  }
}

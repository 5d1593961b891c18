import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';

const RETRY_STATUSES = [408, 425, 429, 500, 502, 503, 504];

export async function postOnce(url: string, payload: unknown, tries = 8): Promise<Response> {
  // One key and one body for the operation, however often it is sent.
  const headers = { 'Idempotency-Key': randomUUID(), 'Content-Type': 'application/json' };
  const body = JSON.stringify(payload);

  for (let attempt = 1; ; attempt++) {
    let retryAfter = 0;
    try {
      const signal = AbortSignal.timeout(10_000);
      const response = await fetch(url, { method: 'POST', headers, body, signal });
      // A body that breaks off is a lost answer too.
      await response.clone().arrayBuffer();
      retryAfter = Number(response.headers.get('Retry-After')) || 0;
      // A 409 without Retry-After is the handler's own, and final.
      const isBusy = response.status === 409 && retryAfter > 0;
      if (attempt === tries || !(isBusy || RETRY_STATUSES.includes(response.status))) {
        return response;
      }
    } catch (error) {
      if (attempt === tries) throw error;
    }
    await sleep(Math.max(retryAfter * 1000, Math.random() * 100 * 2 ** attempt));
  }
}

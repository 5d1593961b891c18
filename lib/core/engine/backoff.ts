import type { Pauses } from './timers.js';

export interface Backoff {
  readonly retries: number;
  readonly interval: number;
  readonly multiplier: number;
  readonly maxInterval?: number;
  /** Ends the backoff once its pauses add up to more than this. */
  readonly maxTotal?: number;
}

/** The pauses between tries, in milliseconds. */
export function* pauses(backoff: Backoff): Generator<number, undefined> {
  const { retries, interval, multiplier, maxInterval = Infinity, maxTotal = Infinity } = backoff;
  let total = 0;
  for (let retry = 0; retry < retries && total <= maxTotal; retry++) {
    const pause = Math.min(interval * multiplier ** retry, maxInterval);
    total += pause;
    yield pause;
  }
}

/** For waiting until another attempt ends or its lease lapses, for `maxTotal` milliseconds at most. */
export function untilLapse(maxTotal: number): Backoff {
  return { retries: Infinity, interval: 25, multiplier: 2, maxInterval: 500, maxTotal };
}

const BACKGROUND_BACKOFF = { retries: Infinity, interval: 50, multiplier: 2, maxInterval: 1000 };

/** Repeats a write until it resolves to true. False if `limit` milliseconds pass first, or the app shuts down. */
export async function retry(
  timers: Pauses,
  limit: number,
  settle: () => Promise<boolean>,
  backoff: Backoff = BACKGROUND_BACKOFF,
): Promise<boolean> {
  const end = performance.now() + limit;
  for (const pause of pauses(backoff)) {
    if (!(await timers.take(pause, { holdProcess: false }))) break;
    if (await settle().catch(() => false)) return true;
    if (performance.now() > end) break;
  }
  return false;
}

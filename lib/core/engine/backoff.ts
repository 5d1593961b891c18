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

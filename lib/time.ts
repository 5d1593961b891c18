/** Node fires a longer timer at once. */
const LONGEST_TIMER = 2 ** 31 - 1;

interface TimerOptions {
  /** False lets the process exit meanwhile. */
  readonly holdProcess?: boolean;
}

export function startTimer(milliseconds: number, callback: () => void): NodeJS.Timeout {
  return setTimeout(callback, Math.min(milliseconds, LONGEST_TIMER));
}

/** Sleeps that shutdown can cut short, so that it leaves no timer behind. */
export class Sleeper {
  private readonly pending = new Set<(elapsed: boolean) => void>();
  isEnded = false;

  /** Resolves to false if the pause was cut short. */
  sleep(milliseconds: number, { holdProcess = true }: TimerOptions = {}): Promise<boolean> {
    if (this.isEnded) return Promise.resolve(false);
    return new Promise((resolve) => {
      const wake = (elapsed: boolean): void => {
        clearTimeout(timer);
        this.pending.delete(wake);
        resolve(elapsed);
      };
      const timer = startTimer(milliseconds, () => wake(true));
      if (!holdProcess) timer.unref();
      this.pending.add(wake);
    });
  }

  end(): void {
    this.isEnded = true;
    for (const wake of this.pending) wake(false);
  }
}

const DEADLINE_PARTS = 10;

/**
 * Calls `expire` after `timeout`, unless the function that it returns is called first. The time is counted
 * in parts, so a stall of the event loop uses up only one, and an answer that waits in a socket is still read.
 */
export function deadline(
  timeout: number,
  expire: () => void,
  { holdProcess = true }: TimerOptions = {},
): () => void {
  const part = Math.ceil(timeout / DEADLINE_PARTS);
  let left = timeout;
  let timer: NodeJS.Timeout;
  const startPart = (): void => {
    timer = startTimer(Math.min(part, left), () => ((left -= part) > 0 ? startPart() : expire()));
    if (!holdProcess) timer.unref();
  };
  startPart();
  return () => clearTimeout(timer);
}

/** Resolves to whether a promise has settled by its `deadline`. */
export function settlesWithin(promise: Promise<unknown>, timeout: number): Promise<boolean> {
  return new Promise((resolve) => {
    const cancel = deadline(timeout, () => resolve(false));
    const settled = (): void => {
      cancel();
      resolve(true);
    };
    promise.then(settled, settled);
  });
}

/** Rejects with `timedOut()` if the promise has not settled by its `deadline`. */
export function withTimeout<T>(
  promise: PromiseLike<T>,
  timeout: number,
  timedOut: () => Error,
  options?: TimerOptions,
): Promise<T> {
  return new Promise((resolve, reject) => {
    const cancel = deadline(timeout, () => reject(timedOut()), options);
    void promise.then(resolve, reject).then(cancel);
  });
}

export interface Backoff {
  readonly retries: number;
  readonly interval: number;
  readonly multiplier: number;
  readonly maxInterval?: number;
  /** Ends the backoff once its pauses add up to more than this. */
  readonly maxTotal?: number;
}

/** The pauses between tries, in milliseconds. */
export function* backoffDelays(backoff: Backoff): Generator<number, undefined> {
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
  timers: Sleeper,
  limit: number,
  settle: () => Promise<boolean>,
  backoff: Backoff = BACKGROUND_BACKOFF,
): Promise<boolean> {
  const end = performance.now() + limit;
  for (const pause of backoffDelays(backoff)) {
    if (!(await timers.sleep(pause, { holdProcess: false }))) break;
    if (await settle().catch(() => false)) return true;
    if (performance.now() > end) break;
  }
  return false;
}

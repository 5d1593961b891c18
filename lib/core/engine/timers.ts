/** Node fires a longer timer at once. */
const LONGEST_TIMER = 2 ** 31 - 1;

export function after(milliseconds: number, callback: () => void): NodeJS.Timeout {
  return setTimeout(callback, Math.min(milliseconds, LONGEST_TIMER));
}

/** Pauses that shutdown can cut short, so that it leaves no timer behind. */
export class Pauses {
  private readonly pending = new Set<(elapsed: boolean) => void>();
  private ended = false;

  /** Resolves to false if the pause was cut short. */
  take(milliseconds: number, { holdProcess = true } = {}): Promise<boolean> {
    if (this.ended) return Promise.resolve(false);
    return new Promise((resolve) => {
      const wake = (elapsed: boolean): void => {
        clearTimeout(timer);
        this.pending.delete(wake);
        resolve(elapsed);
      };
      const timer = after(milliseconds, () => wake(true));
      if (!holdProcess) timer.unref();
      this.pending.add(wake);
    });
  }

  end(): void {
    this.ended = true;
    for (const wake of this.pending) wake(false);
  }
}

/** A timer later than this shows that the process stood still, not that the store was slow. */
const STALL = 100;

/** Calls `expire` after `timeout`, unless the function that it returns is called first. */
export function deadline(timeout: number, expire: () => void): () => void {
  const due = performance.now() + timeout;
  let timer = after(timeout, () => {
    // After a stall the answer may be waiting, unread, in the socket.
    if (performance.now() - due > STALL) timer = after(timeout, expire);
    else expire();
  });
  return () => clearTimeout(timer);
}

/** A store call that was sent, and may still take effect. */
export class StoreTimeout extends Error {
  constructor(timeout: number) {
    super(`The store did not answer within ${timeout} ms.`);
  }
}

/** Rejects if the store has not answered in time. The call itself cannot be cancelled. */
export function withDeadline<T>(
  answer: Promise<T>,
  timeout: number,
  onTimeout?: () => void,
): Promise<T> {
  return new Promise((resolve, reject) => {
    let cancel: (() => void) | undefined;
    let isAnswered = false;
    const settleWith =
      <Outcome>(settle: (outcome: Outcome) => void) =>
      (outcome: Outcome): void => {
        isAnswered = true;
        cancel?.();
        settle(outcome);
      };
    answer.then(settleWith(resolve), settleWith(reject));

    // A moment later, since a store in this process has answered by then and needs no timer.
    void Promise.resolve().then(() => {
      if (isAnswered) return;
      cancel = deadline(timeout, () => {
        onTimeout?.();
        reject(new StoreTimeout(timeout));
      });
    });
  });
}

/** Waits for a promise, but no longer than `limit`. Resolves to whether it settled in time. */
export function settlesWithin(promise: Promise<unknown>, limit: number): Promise<boolean> {
  return new Promise((resolve) => {
    const timer = after(limit, () => resolve(false));
    const settled = (): void => {
      clearTimeout(timer);
      resolve(true);
    };
    promise.then(settled, settled);
  });
}

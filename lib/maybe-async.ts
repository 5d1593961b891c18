/** Only what is async pays for a promise. */
export type MaybeAsync<T> = T | Promise<T>;

/** Not `instanceof`, since zone.js and Bluebird replace the global class. */
export function isPromise<T>(value: MaybeAsync<T>): value is Promise<T> {
  return typeof (value as Partial<Promise<T>> | undefined)?.then === 'function';
}

/** Like `then`, but calls `next` at once if `value` is no promise. */
export function andThen<T, Next>(
  value: MaybeAsync<T>,
  next: (value: T) => MaybeAsync<Next>,
): MaybeAsync<Next> {
  return isPromise(value) ? value.then(next) : next(value);
}

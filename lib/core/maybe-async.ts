/** Only what is async pays for a promise. */
export type MaybeAsync<T> = T | Promise<T>;

/** Not `instanceof`, since zone.js and Bluebird replace the global class. */
export function isPromise<T>(value: MaybeAsync<T>): value is Promise<T> {
  return typeof (value as Partial<Promise<T>> | undefined)?.then === 'function';
}

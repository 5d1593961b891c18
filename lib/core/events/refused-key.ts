// A request can be refused after its key has been accepted and before it has become a call, as when
// its body is too large to compare. The key then goes with the error, for the `rejected` event.
import { isRefusal } from '../errors.js';
import { isPromise, type MaybeAsync } from '../maybe-async.js';

export interface RefusedKey {
  readonly key: string;
  /** Missing if the scope or the tenant was not known yet. */
  readonly storeKey?: string;
}

const keys = new WeakMap<object, RefusedKey>();

/** Gives the error back, to be thrown. */
export function noteRefusedKey(error: unknown, key: RefusedKey): unknown {
  if (isRefusal(error)) keys.set(error, key);
  return error;
}

export function refusedKeyOf(error: unknown): RefusedKey | undefined {
  return keys.get(error as object);
}

/** Notes the key on a refusal that `compute` throws or rejects with. */
export function underKey<T>(key: RefusedKey, compute: () => MaybeAsync<T>): MaybeAsync<T> {
  try {
    const result = compute();
    if (!isPromise(result)) return result;
    return result.catch((error: unknown) => {
      throw noteRefusedKey(error, key);
    });
  } catch (error) {
    throw noteRefusedKey(error, key);
  }
}

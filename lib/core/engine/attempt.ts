import type { Transaction } from './store.js';
import type { Class } from './values.js';

/** One try at an operation. A call with no key gets one too, which keeps nothing. */
export interface Attempt {
  /** The key, or its hash under `hashKey`. Undefined if the call has none. */
  readonly key: string | undefined;
  /** Whether an earlier attempt died holding the key, perhaps after its effect. */
  readonly takeover: boolean;
  /** Aborts when the lease is lost. */
  readonly signal: AbortSignal;
  /** A key for a downstream API: the same on every retry, distinct per scope, key and name. */
  deriveKey(name: string): string;
  /** Runs `fn` once per key, and keeps its value even if the attempt later fails. */
  step<T>(name: string, fn: () => T | Promise<T>, options?: { type?: Class }): Promise<T>;
  /** Writes the result inside the app's PostgreSQL transaction. Throws if the claim was lost. */
  completeIn(tx: Transaction, value: unknown): Promise<void>;
}

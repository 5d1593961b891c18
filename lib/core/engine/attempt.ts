import type { Transaction } from './store.js';
import type { Class } from './values.js';

/** Options of `attempt.step()`. */
export interface StepOptions {
  /** The class that a resumed value is revived as. */
  type?: Class;
  /**
   * `true` gives the step the transaction, and its record commits or rolls back with that. `false`
   * is for an effect outside the database, whose record outlives a rollback. Default `false`.
   */
  transactional?: boolean;
}

/**
 * One try at an operation. A call with no key gets one too, which keeps nothing. `Tx` is the type of
 * the app's transactions, as in `Attempt<EntityManager>`.
 */
export type Attempt<Tx = unknown> = {
  /** The key, or its hash under `hashKey`. Undefined if the call has none. */
  readonly key: string | undefined;
  /** Whether an earlier attempt died holding the key, perhaps after its effect. */
  readonly takeover: boolean;
  /** Aborts when the lease is lost. */
  readonly signal: AbortSignal;
  /** The transaction that the work runs in, if there is one. */
  readonly tx?: Tx;
  /** A key for a downstream API: the same on every retry, distinct per scope, key and name. */
  deriveKey(name: string): string;
  /** Runs `fn` once per key, and keeps its value even if the attempt later fails. */
  step<T>(
    name: string,
    fn: (...tx: unknown extends Tx ? never[] : [tx: Tx]) => T | Promise<T>,
    options?: StepOptions,
  ): Promise<T>;
  /** Writes the result inside a transaction that the work has opened by hand. Throws if the claim was lost. */
  completeIn(tx: Transaction | object, value: unknown): Promise<void>;
} & (unknown extends Tx ? unknown : { readonly tx: Tx });

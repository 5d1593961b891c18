import type { SqlFunction } from './store.js';
import type { Class } from '../codecs/codec.js';

/** Options of `attempt.step()`. */
export interface StepOptions {
  /**
   * The class of the step's value, so that it is an instance of that class on a retry too.
   * @default the class, where the library can find it
   */
  type?: Class;
  /**
   * Use `true` for a step that writes to the database: it is given the transaction, and its record
   * commits or rolls back with it. Use `false` for an effect elsewhere, such as a charge: its
   * record stays after a rollback. Inside a transaction, it must be set.
   * @default false
   */
  transactional?: boolean;
}

/**
 * One try at an operation. A call with no key gets an attempt too, which stores nothing. `Tx` is
 * the type of the app's transactions, as in `Attempt<EntityManager>`.
 */
export type Attempt<Tx = unknown> = {
  /** The key, or its hash under `hashKey`. Undefined if the call has none. */
  readonly key: string | undefined;
  /** Whether an earlier attempt died while it held the key. Its effect may have happened. */
  readonly takeover: boolean;
  /** Aborts when this attempt loses its lease, after which another attempt may take the key. */
  readonly signal: AbortSignal;
  /** The transaction that the work runs in, if there is one. */
  readonly tx?: Tx;
  /**
   * Makes an idempotency key to send to another API. It is the same on every retry, and differs for
   * each scope, key and name.
   *
   * @example
   * ```ts
   * await provider.charge(order, { idempotencyKey: attempt.deriveKey('charge') });
   * ```
   */
  deriveKey(name: string): string;
  /**
   * Runs `fn` and stores its value. If the attempt fails later, a retry gets that value and does
   * not run `fn` again. Each step of an attempt needs its own name.
   *
   * @example
   * ```ts
   * const charge = await attempt.step('charge', () => provider.charge(order));
   * await attempt.step('email', () => mailer.sendReceipt(charge));
   * ```
   */
  step<T>(
    name: string,
    fn:
      (() => T | Promise<T>) | ((...tx: unknown extends Tx ? never[] : [tx: Tx]) => T | Promise<T>),
    options?: StepOptions,
  ): Promise<T>;
  /**
   * Writes the result in a transaction that you have opened yourself, so that it commits with your
   * writes. It throws if another attempt has taken the key: let that roll the transaction back.
   *
   * @example
   * ```ts
   * return dataSource.transaction(async (manager) => {
   *   const receipt = await pay(manager, order);
   *   await attempt.completeIn(manager, receipt);
   *   return receipt;
   * });
   * ```
   */
  completeIn(tx: object | SqlFunction, value: unknown): Promise<void>;
} & (unknown extends Tx ? unknown : { readonly tx: Tx });

import { hash, randomUUID } from 'node:crypto';
import { misuse } from '../errors.js';
import { checkFields, is, type Rules } from '../options/check.js';
import type { Call } from './call.js';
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
  /**
   * The name of the follow-up that undoes this step. It runs if the work never commits, or commits without this
   * step's value. A later step with no `undo` is the point of no return. Put a timeout inside the step, and not
   * around it: a value that comes before the commit counts as used.
   *
   * - The work must end in a transaction, by `transactional: true` or `completeIn`.
   * - It is refused inside another step, and in a call that other protected work has made. Pass the outer attempt on.
   * - A route that returns a status of 400 or more is rolled back, as if it had thrown. In a transaction of its
   *   caller's, it must throw.
   * - A `transactional: true` step is undone only if it has committed.
   * - A call with no key cannot be retried, so any failure of it is undone at once.
   * @default undefined
   */
  undo?: string;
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
  /**
   * Aborts when this attempt loses its lease, after which another attempt may take the key. Pass it to anything
   * that may hang, since a transaction keeps its connection until the work ends.
   */
  readonly signal: AbortSignal;
  /** The transaction that the work runs in, if there is one. */
  readonly tx?: Tx;
  /**
   * Makes an idempotency key, a UUID, to send to another API. It is the same on every retry and on every store,
   * and differs for each tenant, scope, key and name, and for each `process` unless the key is from the header.
   * If several services use one account at a provider, give each its own names, such as `'orders.charge'`. A call
   * with no key gets a random one.
   *
   * @example
   * ```ts
   * await provider.charge(order, { idempotencyKey: attempt.deriveKey('charge') });
   * ```
   */
  deriveKey(name: string): string;
  /**
   * Runs `fn` and stores its value. If the attempt fails later, a retry gets that value and does not run `fn`
   * again. Each step of an attempt needs its own name.
   *
   * - The value is kept for `ttl` from the end of the step. If it cannot be kept, the step throws.
   * - If the process dies between the effect and the storing of its value, `fn` runs again.
   * - Once a step has started, a retry with another fingerprint is refused, even if the step threw.
   * - If this attempt has lost its key, a step may throw an `IdempotencyError`, which a `catch` must rethrow.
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
   * Has the follow-up of this name run with `data`, at least once, if and only if the work commits. The work must
   * end in a transaction, by `transactional: true` or `completeIn`.
   *
   * `data` may have up to 1 MiB. Do not call it inside a step. Rolling back a savepoint does not take it back.
   *
   * @example
   * ```ts
   * const order = await attempt.tx.save(Order, cart);
   * await attempt.afterCommit('paid', { id: order.id });
   * ```
   */
  afterCommit(name: string, data?: unknown): Promise<void>;
  /**
   * Writes the result in a transaction that you have opened yourself, so that it commits with your writes. It
   * throws if another attempt has taken the key: let that roll the transaction back.
   *
   * The store must be in the same database. Once the transaction commits, the key is done, even if the work then
   * throws. If it rolls back, it is as if you had not called this. First await each step that has an `undo`, and
   * each `afterCommit`: once for each name, and again in each try of your transaction.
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

/** A misspelt `undo` must not be passed over. */
const STEP_RULES: Rules<StepOptions> = {
  type: is.anything,
  transactional: is.boolean,
  undo: is.matching(/\S/, "Write the name of a follow-up, such as 'refund'."),
};

/** What an attempt needs from whoever runs its work. */
export interface AttemptRunner {
  readonly takeover: boolean;
  readonly signal: AbortSignal;
  readonly tx: unknown;
  /** The steps that the work has used in this run. */
  readonly stepNames: Set<string>;
  runStep<T>(name: string, fn: StepFunction<T>, options: StepOptions): Promise<T>;
  readonly followUps?: { noteDerivedKey(name: string): void };
  afterCommit(name: string, data: unknown): Promise<void>;
  completeIn(tx: unknown, value: unknown): Promise<void>;
}

export type StepFunction<T> = (...tx: never[]) => T | Promise<T>;

/** The attempt that a handler is given. Its state is private, so that logging it prints no store and no credential. */
export class CallAttempt implements Attempt {
  readonly key: string | undefined;
  readonly takeover: boolean;
  readonly #runner: AttemptRunner;
  #storeKey?: string;

  /** With no `runner`, it is the attempt of a handler that is not protected. */
  constructor(call?: Pick<Call, 'key' | 'storeKey' | 'isKeyless'>, runner = unprotectedRunner()) {
    this.key = call?.isKeyless ? undefined : call?.key;
    this.takeover = runner.takeover;
    this.#storeKey = call?.storeKey;
    this.#runner = runner;
  }

  get signal(): AbortSignal {
    return this.#runner.signal;
  }

  get tx(): unknown {
    return this.#runner.tx;
  }

  deriveKey(name: string): string {
    checkName('deriveKey', name);
    this.#runner.followUps?.noteDerivedKey(name);
    // With no key there is no retry to recognise, and two calls must not look alike downstream.
    this.#storeKey ??= randomUUID();
    return deriveKey(this.#storeKey, name);
  }

  async step<T>(name: string, fn: StepFunction<T>, options: StepOptions = {}): Promise<T> {
    checkName('step', name);
    checkFields(STEP_RULES, options, { handler: `the step ${JSON.stringify(name)}` });
    const { stepNames } = this.#runner;
    if (stepNames.has(name)) {
      throw misuse(
        `The step ${JSON.stringify(name)} was used twice in one attempt. Give each step its own name.`,
      );
    }
    stepNames.add(name);
    return this.#runner.runStep(name, fn, options);
  }

  async afterCommit(name: string, data?: unknown): Promise<void> {
    checkName('afterCommit', name);
    return this.#runner.afterCommit(name, data);
  }

  completeIn(tx: unknown, value: unknown): Promise<void> {
    return this.#runner.completeIn(tx, value);
  }
}

/** Stores nothing, and has no transactions. */
export function unprotectedRunner(): AttemptRunner {
  return {
    takeover: false,
    signal: new AbortController().signal,
    tx: undefined,
    stepNames: new Set(),
    async runStep<T>(
      name: string,
      fn: StepFunction<T>,
      { transactional, undo }: StepOptions,
    ): Promise<T> {
      if (!transactional && undo === undefined) return fn();
      throw notProtected(
        `The step ${JSON.stringify(name)} ${transactional ? 'is transactional' : 'has an undo'}`,
      );
    },
    afterCommit: () => Promise.reject(notProtected('afterCommit() was called')),
    completeIn: () => Promise.resolve(),
  };
}

function notProtected(fact: string): Error {
  return misuse(
    `${fact}, but its handler is not protected. ` +
      'Add @Idempotent() to it, and in a testing module import IdempotencyModule.forRoot().',
  );
}

function checkName(method: string, name: unknown): void {
  if (typeof name !== 'string' || name === '') {
    throw misuse(`${method}() takes a name as its first argument, such as 'charge'.`);
  }
}

/** A version 8 UUID, because some providers take nothing longer or of another shape. */
export function deriveKey(storeKey: string, name: string): string {
  const hex = hash('sha256', JSON.stringify([storeKey, name]), 'hex');
  return hex.replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12}).*/, '$1-$2-8$3-8$4-$5');
}

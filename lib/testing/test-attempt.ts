import {
  CallAttempt,
  unprotectedRunner,
  type Attempt,
  type StepFunction,
  type StepOptions,
} from '../engine/attempt.js';
import { refuseObservable } from '../engine/call.js';
import { undeclaredTransaction } from '../transactions/attempt-transaction.js';
import { readKey } from '../identity/keys.js';
import { buildStoreKey } from '../identity/store-key.js';
import { resolveSettings } from '../options/settings.js';

const PROCESS = 'default';

/** Options of `createTestAttempt`. */
export interface TestAttemptOptions<Tx = unknown> {
  /**
   * The idempotency key. `null` gives the attempt of a call that has none.
   * @default 'test-key'
   */
  key?: string | null;
  /**
   * Whether an earlier attempt died holding the key.
   * @default false
   */
  takeover?: boolean;
  /**
   * The values of the steps that an earlier attempt finished, by name. These steps do not run.
   * @default {}
   */
  steps?: Readonly<Record<string, unknown>>;
  /**
   * What `attempt.tx` is, and what a transactional step is given.
   * @default undefined
   */
  tx?: Tx;
}

/**
 * An attempt for a unit test. It needs no store and no Nest, and keeps nothing. The values in `steps` come back as
 * you gave them, with no codec, and `completeIn`, `undo` and `afterCommit` do nothing.
 *
 * @example
 * ```ts
 * const attempt = createTestAttempt({ takeover: true, steps: { charge: { id: 'ch_1' } } });
 * await controller.pay(order, attempt); // The step 'charge' does not run again.
 * ```
 */
export function createTestAttempt<Tx = unknown>({
  key = 'test-key',
  takeover = false,
  steps = {},
  tx,
}: TestAttemptOptions<Tx> = {}): Attempt<Tx> {
  const id =
    key === null ? undefined : readKey(key, resolveSettings('service', [{ keyMaxLength: 0 }]));
  const call = id && { key: id.text, storeKey: buildStoreKey({ key: id }, PROCESS) };
  const runStep = async <T>(
    name: string,
    fn: StepFunction<T>,
    { transactional }: StepOptions,
  ): Promise<T> => {
    const run = (): T | Promise<T> => (transactional ? fn(tx as never) : fn());
    if (!call) return run();
    if (tx !== undefined && transactional === undefined) {
      throw undeclaredTransaction(`A step of ${PROCESS}`);
    }
    if (Object.hasOwn(steps, name)) return steps[name] as T;
    // A real step asks the store first, so it never starts before `step()` has returned.
    return refuseObservable(`the step ${JSON.stringify(name)}`, await Promise.resolve().then(run));
  };
  const attempt = new CallAttempt(call, {
    ...unprotectedRunner(),
    takeover: takeover && !!call,
    tx,
    runStep,
    afterCommit: () => Promise.resolve(),
  });
  return attempt as Attempt as Attempt<Tx>;
}

import type { Attempt } from '../engine/attempt.js';
import type { Call } from '../engine/call.js';
import { CallAttempt, type Protection, type Transacting } from '../engine/call-attempt.js';
import { DONE } from '../engine/record.js';
import { refuseObservable } from '../engine/work.js';
import { QuietLog } from '../events/quiet-log.js';
import { buildTestCall } from '../service-call.js';
import { resolveSettings } from '../options/settings.js';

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
 * An attempt for a unit test. It needs no store and no Nest, and keeps nothing.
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
  const call = key === null ? undefined : callOf(key);
  const attempt = new CallAttempt(call, inTransaction(tx), call && claimOf(call, takeover, steps));
  // This is where an attempt finds its transaction.
  attempt.needsTransaction();
  return attempt as Attempt as Attempt<Tx>;
}

function callOf(key: string): Call {
  return buildTestCall(
    key,
    resolveSettings('service', [{ keyMaxLength: 0 }]),
    {},
    new QuietLog(console),
  ) as Call;
}

function inTransaction(tx: unknown): Transacting {
  return {
    transactor: {
      current: () => tx,
      enclosing: () => undefined,
      watched: () => undefined,
      transact: async (given, work) => work.run(given),
    },
    rules: { transactional: undefined, committedRecordOf: () => DONE, earlyRecordOf: () => DONE },
  };
}

function claimOf(
  call: Call,
  takeover: boolean,
  finished: Readonly<Record<string, unknown>>,
): Protection {
  const run = async <T>(name: string, fn: () => T | Promise<T>): Promise<T> => {
    if (Object.hasOwn(finished, name)) return finished[name] as T;
    // A real step asks the store first, so it never starts before `step()` has returned.
    const value = await Promise.resolve().then(() => fn());
    refuseObservable(`the step ${JSON.stringify(name)}`, value);
    return value;
  };
  return {
    run: { call, takeover, signal: new AbortController().signal },
    link: {
      write: () => Promise.resolve(),
      fate: () => Promise.resolve('committed'),
      follow: (work) => work,
      encloseIn: () => undefined,
    },
    steps: { run, runInTransaction: (name, transact) => run(name, transact as () => never) },
  };
}

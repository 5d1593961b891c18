import { callOption } from '../callbacks.js';
import { saysTryAgain } from '../errors.js';
import { andThen } from '../maybe-async.js';
import type { Outcome, Work } from './work.js';

/** The app's say in what is recorded and what is replayed. */
export interface Hooks {
  readonly recordIf?: (result: unknown) => unknown;
  readonly onReplay?: (result: unknown, context?: never) => unknown;
}

/** How to reach the app's values in a work's result. */
export interface Results<T> {
  valuesOf(result: T): unknown[];
  resultOf(values: unknown[]): T;
}

export const ONE_VALUE: Results<unknown> = {
  valuesOf: (value) => [value],
  resultOf: ([value]) => value,
};

export const EMISSIONS: Results<unknown[]> = {
  valuesOf: (emitted) => emitted,
  resultOf: (emitted) => emitted,
};

/** What `onReplay` makes of `result`. One that returns nothing may have changed it in place. */
export function changeReplay(
  onReplay: NonNullable<Hooks['onReplay']>,
  owner: string,
  result: unknown,
  context: unknown,
): unknown {
  const changed = callOption('onReplay', owner, () => onReplay(result, context as never));
  return andThen(changed, (value) => (value === undefined ? result : value));
}

/** Applies `recordIf` and `onReplay` to each value of work that is not a route's. A refusal that is returned is not recorded either. */
export function withHooks<T>(
  work: Work<T>,
  results: Results<T>,
  { recordIf, onReplay }: Hooks,
  owner: string,
  warnOnce: (message: string) => void,
): Work<T> {
  const replaying = onReplay ? withOnReplay(work, results, onReplay, owner) : work;
  const isFailure = async (result: unknown): Promise<boolean> => {
    for (const value of results.valuesOf(result as T)) {
      if (saysTryAgain(value)) return true;
      const verdict = !recordIf || (await callOption('recordIf', owner, () => recordIf(value)));
      // Either the failure lacks the field that is read, or the hook has no return statement.
      if (verdict === undefined) {
        warnOnce(
          `The recordIf option of ${owner} gave undefined, so a retry will run the work again. Return true for each result to record.`,
        );
      }
      if (!verdict) return true;
    }
    return false;
  };
  /** Set if the work ran in a transaction, which had to know before it could commit. */
  let failedInTransaction: boolean | undefined;
  return {
    ...replaying,
    isFailure: async (result): Promise<boolean> =>
      (failedInTransaction =
        (await work.isFailure?.(result)) === true || (await isFailure(result))),
    async outcomeOf(result, call): Promise<Outcome> {
      try {
        if (failedInTransaction ?? (await isFailure(result))) return {};
      } catch (error) {
        // The work has happened, and only the hook has failed.
        return { ...(await work.outcomeOf(result, call)), error: error as Error };
      }
      return work.outcomeOf(result, call);
    },
  };
}

function withOnReplay<T>(
  work: Work<T>,
  results: Results<T>,
  onReplay: NonNullable<Hooks['onReplay']>,
  owner: string,
): Work<T> {
  return {
    ...work,
    async replay(record, call): Promise<T> {
      const changed: unknown[] = [];
      for (const value of results.valuesOf(await work.replay(record, call))) {
        changed.push(await changeReplay(onReplay, owner, value, work.context));
      }
      return results.resultOf(changed);
    },
  };
}

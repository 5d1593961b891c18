import type { Enclosure } from './enclosure.js';
import { misuse, refuse } from '../errors.js';
import type { MaybeAsync } from '../maybe-async.js';
import type { Attempt } from './attempt.js';
import { ownerOf, type Call } from './call.js';
import type { IdempotencyRecord, KeptRecord } from './record.js';
import type { Class } from '../codecs/codec.js';
import type { Values } from '../codecs/values.js';

/** A value, and whether it came from the store rather than from this call. */
export interface RunResult<T> {
  readonly value: T;
  readonly replayed: boolean;
}

/** What a key remembers. With no record the key is freed, and `status` may say which one was not cacheable. */
export interface Outcome {
  readonly record?: IdempotencyRecord;
  readonly status?: number;
  /** What the caller gets in the place of the result, once that is recorded. */
  readonly error?: Error;
  /** Code around the work has failed, and may have rolled it back. */
  readonly isInDoubt?: boolean;
}

/** What work may do with its claim. */
export interface ClaimControl {
  /** Records "done, result not kept" for now, if the work may never end. Its real outcome replaces that. */
  markDone(): Promise<void>;
  /** Lets the lease lapse, so that the key becomes abandoned unless the work ends first. */
  stopRenewing(): void;
  /**
   * After `completeIn`, finds out whether that transaction is the work's own or its caller's. The caller
   * must not get the result before this resolves. `isHeard` is false if it has stopped waiting.
   */
  noteWorkEnded(options?: { isHeard?: boolean }): Promise<void> | undefined;
  /** Whether a transaction that the library follows has rolled the work back. */
  isUndone(): Promise<boolean>;
  /** Writes a better record over the work's own, once that is stored. It never rejects. */
  replaceResult(record: IdempotencyRecord): Promise<void>;
  /** Set if the work has ended inside a transaction or an enclosure that is still open. Resolves to whether the work stands. */
  readonly pendingCommit?: Promise<boolean>;
}

/** An attempt as an entry point has it. */
export interface RunningAttempt extends Attempt {
  /** Looks for the caller's transaction, and says whether the work must go through `transact`. */
  needsTransaction(): boolean;
  transact<T>(operation: () => T | Promise<T>): Promise<T>;
  /** Makes the key wait for the code around the work. */
  encloseIn(enclosure: Enclosure): void;
}

/** How work takes part in a transaction. `result` is what the function given to `transact` gave. */
export interface TransactionRules {
  /** Undefined if the app has not said. */
  readonly transactional: boolean | undefined;
  /** What `transactions.current` is given. */
  readonly context?: unknown;
  /** Whether the work has reported a failure by returning, and must be rolled back. */
  isFailure?(result: unknown): MaybeAsync<boolean>;
  committedRecordOf(result: unknown, call: Call): IdempotencyRecord;
  /** The record of a value that is given to `completeIn`. Throws if it cannot be kept. */
  earlyRecordOf(value: unknown, call: Call): IdempotencyRecord;
  /** Is told what a step or `completeIn` is about to throw at the work. */
  onAttemptError?(error: unknown): void;
}

/** What an entry point tells the executor: how to do the work, record it and replay it. */
export interface Work<T> extends TransactionRules {
  /** There is no `claim` if the call runs unprotected. A rejection frees the key. */
  run(attempt: RunningAttempt, claim?: ClaimControl): T | Promise<T>;
  outcomeOf(result: T, call: Call): MaybeAsync<Outcome>;
  replay(record: KeptRecord, call: Call): MaybeAsync<T>;
}

export type Perform = <T>(call: Call, work: Work<T>) => Promise<RunResult<T>>;

export interface WorkOptions {
  readonly type?: Class;
  readonly transactional?: boolean;
}

/** An operation that returns one value. */
export function valueWork<T>(
  values: Values,
  run: Work<T>['run'],
  { type, transactional }: WorkOptions,
): Work<T> {
  const recordOf = (value: unknown, call: Call): IdempotencyRecord => {
    refuseObservable(call, value);
    return values.toRecord(call, value, type);
  };
  return {
    transactional,
    run,
    outcomeOf: (value, call) => ({ record: recordOf(value, call) }),
    committedRecordOf: recordOf,
    earlyRecordOf: (value, call) => values.encode(call, value, type),
    replay(record, call): T {
      // A route recorded it, under the same process and key.
      if (record.kind === 'response' || record.threw) throw refuse.resultUnavailable();
      return values.decode(call, record, type) as T;
    },
  };
}

/** A handler that may emit any number of values. Nobody hears an event's, so none is kept. */
export function emissionsWork(
  values: Values,
  run: Work<unknown[]>['run'],
  options: WorkOptions & { readonly context: unknown; readonly isEvent?: boolean },
): Work<unknown[]> {
  const { type, context, isEvent = false } = options;
  const single = valueWork<unknown>(values, run, options);
  const recordOf = (emitted: unknown[], call: Call): IdempotencyRecord => {
    const many = !isEvent && emitted.length !== 1;
    const record = values.toRecord(call, isEvent ? undefined : many ? emitted : emitted[0], type);
    return record.kind === 'value' ? { ...record, many } : record;
  };
  return {
    ...single,
    context,
    run,
    outcomeOf: (emitted, call) => ({ record: recordOf(emitted, call) }),
    committedRecordOf: recordOf,
    replay(record, call): unknown[] {
      const value: unknown = single.replay(record, call);
      return record.kind === 'value' && record.many ? (value as unknown[]) : [value];
    },
  };
}

/** Its work would start after the key was recorded as done. */
export function refuseObservable(owner: Call | string, value: unknown): void {
  const { subscribe, pipe } = Object(value) as Record<string, unknown>;
  if (typeof subscribe !== 'function' || typeof pipe !== 'function') return;
  throw misuse(
    `An Observable was returned by ${typeof owner === 'string' ? owner : ownerOf(owner)}. Return lastValueFrom() of it instead.`,
  );
}

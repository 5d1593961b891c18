import { misuse, refuse } from '../errors.js';
import type { Attempt } from './attempt.js';
import { ownerOf, type Call } from './call.js';
import type { IdempotencyRecord, KeptRecord } from './record.js';
import type { Class, Values } from './values.js';

/** A value, and whether it came from the store rather than from this call. */
export interface RunResult<T> {
  readonly value: T;
  readonly replayed: boolean;
}

/** What a key remembers. With no record the key is freed, and `status` may say which one was not cacheable. */
export interface Outcome {
  readonly record?: IdempotencyRecord;
  readonly status?: number;
}

/** What work may do with its claim when it cannot tell whether it will ever end. */
export interface ClaimControl {
  /** Records "done, result not kept" for now. The work's real outcome replaces that. */
  markDone(): Promise<void>;
  /** Lets the lease lapse, so that the key becomes abandoned unless the work ends first. */
  stopRenewing(): void;
}

/** What an entry point tells the executor: how to do the work, record it and replay it. */
export interface Work<T> {
  /** There is no `claim` if the call runs unprotected. A rejection frees the key. */
  run(attempt: Attempt, claim?: ClaimControl): T | Promise<T>;
  outcomeOf(result: T): Outcome;
  /** The record of a value that is committed before the work ends. Throws if it cannot be kept. */
  earlyRecordOf(value: unknown): IdempotencyRecord;
  replay(record: KeptRecord): T;
}

export type Perform = <T>(call: Call, work: Work<T>) => Promise<RunResult<T>>;

/** An operation that returns one value. */
export function valueWork<T>(
  values: Values,
  call: Call,
  operation: (attempt: Attempt) => T | Promise<T>,
  type?: Class,
): Work<T> {
  return {
    run: (attempt) => operation(attempt),
    outcomeOf(value): Outcome {
      refuseObservable(call, value);
      return { record: values.toRecord(call, value, type) };
    },
    earlyRecordOf: (value) => values.encode(call, value, type),
    replay(record): T {
      // A route recorded it, under the same process and key.
      if (record.kind === 'response' || record.threw) throw refuse.resultUnavailable();
      return values.decode(call, record, type) as T;
    },
  };
}

/** A handler that may emit any number of values. Nobody hears an event's, so none is kept. */
export function emissionsWork(
  values: Values,
  call: Call,
  operation: (attempt: Attempt) => Promise<unknown[]>,
  { type, isEvent = false }: { type?: Class; isEvent?: boolean },
): Work<unknown[]> {
  const single = valueWork<unknown>(values, call, operation, type);
  return {
    run: (attempt) => operation(attempt),
    outcomeOf(emitted): Outcome {
      const many = !isEvent && emitted.length !== 1;
      const record = values.toRecord(call, isEvent ? undefined : many ? emitted : emitted[0], type);
      return { record: record.kind === 'value' ? { ...record, many } : record };
    },
    earlyRecordOf: (value) => single.earlyRecordOf(value),
    replay(record): unknown[] {
      const value = single.replay(record);
      return record.kind === 'value' && record.many ? (value as unknown[]) : [value];
    },
  };
}

/** Its work would start after the key was recorded as done. */
function refuseObservable(call: Call, value: unknown): void {
  const { subscribe, pipe } = Object(value) as Record<string, unknown>;
  if (typeof subscribe !== 'function' || typeof pipe !== 'function') return;
  throw misuse(
    `An Observable was returned by ${ownerOf(call)}. Return lastValueFrom() of it instead.`,
  );
}

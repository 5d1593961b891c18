// What `Engine.runOnce` is given, and how the app's `recordIf` and `onReplay` apply to it.
import { callOption } from '../callbacks.js';
import type { Class } from '../codecs/codec.js';
import type { Values } from '../codecs/values.js';
import { refuse, saysTryAgain } from '../errors.js';
import type { EventHub } from '../events/event-hub.js';
import { refuseObservable, type Call } from './call.js';
import type { ClaimWriter } from './claim-writer.js';
import type { Execution, ExecutionOptions } from './execution.js';
import { DONE, type IdempotencyRecord, type KeptRecord } from './record.js';

/** A value, and whether it came from the store rather than from this call. */
export interface RunResult<T> {
  readonly value: T;
  readonly replayed: boolean;
}

/** The app's say in what is recorded and what is replayed. */
export interface Hooks {
  readonly recordIf?: (result: unknown) => unknown;
  readonly onReplay?: (result: unknown, context?: never) => unknown;
}

/** Work that ends with its results: the value that it returns, or all that its Observable emits. */
export interface Operation {
  /** For messages about its options. */
  readonly name: string;
  readonly settings: Hooks & { readonly type?: Class; readonly transactional?: boolean };
  /** What `onReplay` and `transactions.current` are given. */
  readonly context?: unknown;
  /** For a step: makes the writes that come before each claim. True if they have won the key too. */
  readonly beforeClaim?: (writer: ClaimWriter) => Promise<boolean>;
  /** A rejection frees the key. */
  run(execution: Execution): Promise<unknown[]>;
  /** Whether the work has failed although it returned, as when a consumer gives its message back. */
  hasFailed?(results: unknown[]): boolean | Promise<boolean>;
  /** @default `valueFormat` */
  readonly format?: ResultFormat;
  /** Tells where an error has come from. `committing` is only for work in a transaction. */
  onStage?(stage: 'running' | 'committing' | 'replaying'): void;
}

/** Turns an operation's results into a record, and back. */
export interface ResultFormat {
  /** If this throws, the key is done with no result, and the caller gets the error. */
  toRecord(results: unknown[], call: Call): IdempotencyRecord;
  fromRecord(record: KeptRecord, call: Call): unknown[];
}

/** What the key is to remember. With no record it is freed. */
export interface Outcome {
  readonly record?: IdempotencyRecord;
  /** What the caller gets in the place of the result, once that is recorded. */
  readonly error?: Error;
}

/** Decides what is recorded of one run of an operation, and what a retry gets. */
export class ResultRecorder implements ExecutionOptions {
  readonly transactional: boolean | undefined;
  readonly context: unknown;
  private readonly format: ResultFormat;
  /** Set if the work ran in a transaction, which had to know before it could commit. */
  private mayRecord?: boolean;

  constructor(
    private readonly operation: Operation,
    /** Only needed once there is something to record or to replay. */
    private readonly call: Call | undefined,
    private readonly values: Values,
    private readonly events: EventHub,
  ) {
    this.transactional = operation.settings.transactional;
    this.context = operation.context;
    this.format = operation.format ?? valueFormat(values, operation.settings.type);
  }

  async outcome(results: unknown[], isProtected: boolean): Promise<Outcome> {
    if ((await this.operation.hasFailed?.(results)) || !isProtected) return {};
    // The work has happened. Whatever throws from here on, the key must be completed.
    let error: Error | undefined;
    try {
      if (!(this.mayRecord ?? (await this.passesRecordIf(results)))) return {};
    } catch (thrown) {
      error = thrown as Error;
    }
    try {
      return { record: this.encodeResults(results), error };
    } catch (thrown) {
      return { record: DONE, error: thrown as Error };
    }
  }

  async replay(record: KeptRecord): Promise<unknown[]> {
    const { name, settings, context } = this.operation;
    const recorded = this.format.fromRecord(record, this.call as Call);
    this.operation.onStage?.('replaying');
    if (!settings.onReplay) return recorded;
    const changed: unknown[] = [];
    for (const result of recorded) {
      changed.push(await changeReplay(settings.onReplay, name, result, context));
    }
    return changed;
  }

  async mayCommit(results: unknown[]): Promise<boolean> {
    this.operation.onStage?.('committing');
    const hasFailed = await this.operation.hasFailed?.(results);
    return (this.mayRecord = !hasFailed && (await this.passesRecordIf(results)));
  }

  encodeResults(results: unknown[]): IdempotencyRecord {
    return this.format.toRecord(results, this.call as Call);
  }

  encodeValue(value: unknown): IdempotencyRecord {
    return this.values.encode(this.call as Call, value, this.operation.settings.type);
  }

  /** A refusal that is returned, and says "try again", never passes. */
  private async passesRecordIf(results: unknown[]): Promise<boolean> {
    const {
      name,
      settings: { recordIf },
    } = this.operation;
    for (const result of results) {
      if (saysTryAgain(result)) return false;
      const answer = !recordIf || (await callOption('recordIf', name, () => recordIf(result)));
      // Either the failure lacks the field that is read, or the hook has no return statement.
      if (answer === undefined) {
        this.events.warnOnce(
          `The recordIf option of ${name} gave undefined, so a retry will run the work again. Return true for each result to record.`,
        );
      }
      if (!answer) return false;
    }
    return true;
  }
}

export function valueFormat(values: Values, type?: Class): ResultFormat {
  return {
    toRecord(results, call): IdempotencyRecord {
      const many = results.length !== 1;
      const record = values.toRecord(call, many ? results : results[0], type);
      return record.kind === 'value' && many ? { ...record, many } : record;
    },
    fromRecord(record, call): unknown[] {
      // A route recorded it, under the same process and key.
      if (record.kind === 'response' || record.threw) throw refuse.resultUnavailable();
      const value = values.decode(call, record, type);
      return record.many ? (value as unknown[]) : [value];
    },
  };
}

/** The `run` of a function that returns one value. It runs in a transaction if it needs one. */
export function runFunction(
  owner: Call | string,
  execution: Execution,
  fn: () => unknown,
): Promise<unknown[]> {
  const run = async (): Promise<unknown[]> => [refuseObservable(owner, await fn())];
  return execution.transaction.isNeeded() ? execution.transact(run) : run();
}

/** A handler that emitted several values may have recorded them under the same key. */
export function singleValue(results: unknown[]): unknown {
  return results.length === 1 ? results[0] : results;
}

/** What `onReplay` makes of `result`. One that returns nothing may have changed it in place. */
export async function changeReplay(
  onReplay: NonNullable<Hooks['onReplay']>,
  owner: string,
  result: unknown,
  context: unknown,
): Promise<unknown> {
  const changed = await callOption('onReplay', owner, () => onReplay(result, context as never));
  return changed === undefined ? result : changed;
}

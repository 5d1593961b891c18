import { CallAttempt, type Attempt } from './attempt.js';
import { ownerOf, type Call } from './call.js';
import type { Engine } from './engine.js';
import { misuse, refuse } from '../errors.js';
import type { IdempotencyRecord, KeptRecord } from './record.js';
import type { Run } from './run.js';
import { forgetSteps, Steps } from './steps.js';
import type { Class, Values } from './values.js';

/** A value, and whether it came from the store rather than from this call. */
export interface RunResult<T> {
  readonly value: T;
  readonly replayed: boolean;
}

/** What the store knows of a key. */
export interface Inspection {
  readonly state: 'running' | 'abandoned' | 'completed';
  /** Once completed: an HTTP response, a value, or "done, result not kept". */
  readonly result?: 'response' | 'value' | 'not-kept';
  readonly value?: unknown;
  readonly response?: {
    readonly status: number;
    readonly headers: Readonly<Record<string, string | string[]>>;
    readonly body: Buffer;
  };
}

/** How an entry point's results become records, where that is more than one value each. */
export interface Shape<T> {
  readonly type?: Class;
  toRecord?(result: T): IdempotencyRecord;
  fromValue?(value: unknown, many: boolean): T;
}

/** Takes an operation that returns a value through the engine. */
export class Executor {
  constructor(
    readonly engine: Engine,
    readonly values: Values,
  ) {}

  async execute<T>(
    call: Call,
    operation: (attempt: Attempt) => T | Promise<T>,
    shape: Shape<T> = {},
  ): Promise<RunResult<T>> {
    const admission = await this.engine.admit(call);
    if (!admission) return { value: await operation(new CallAttempt(call)), replayed: false };
    if (admission.kind !== 'run') {
      return { value: this.replay(call, admission, shape), replayed: true };
    }

    let value: T;
    try {
      value = await operation(
        this.attemptFor(admission, (result) => this.values.encode(call, result, shape.type)),
      );
      refuseObservable(call, value);
    } catch (error) {
      await admission.release();
      throw error;
    }
    const record = shape.toRecord?.(value) ?? this.values.toRecord(call, value, shape.type);
    if (!(await admission.complete(record))) throw refuse.claimLost(call.policy.retryAfter);
    return { value, replayed: false };
  }

  attemptFor(run: Run, toRecord: (value: unknown) => IdempotencyRecord): Attempt {
    return new CallAttempt(run.call, { run, steps: new Steps(this, run.call), toRecord });
  }

  async inspect(call: Call, type?: Class): Promise<Inspection | undefined> {
    const { gateway } = this.engine;
    const entry = await gateway.get(call);
    if (entry?.state !== 'completed') return entry && { state: entry.state };

    const { state } = entry;
    const record = gateway.read(call, entry);
    switch (record.kind) {
      case 'done':
        return { state, result: 'not-kept' };
      case 'value':
        return { state, result: 'value', value: this.values.decode(call, record, type) };
      case 'response':
        return { state, result: 'response', response: { ...record.head, body: record.body } };
    }
  }

  async forget(call: Call): Promise<boolean> {
    // Steps first: if that fails, the key still blocks a rerun that would skip them.
    const hadSteps = await forgetSteps(this.engine.gateway, this.values, call);
    return (await this.engine.gateway.delete(call)) || hadSteps;
  }

  private replay<T>(call: Call, record: KeptRecord, shape: Shape<T>): T {
    // A route recorded it, under the same process and key.
    if (record.kind === 'response' || record.threw) throw refuse.resultUnavailable();
    const value = this.values.decode(call, record, shape.type);
    return shape.fromValue ? shape.fromValue(value, record.many ?? false) : (value as T);
  }
}

/** Its work would start after the key was recorded as done. */
function refuseObservable(call: Call, value: unknown): void {
  const { subscribe, pipe } = Object(value) as Record<string, unknown>;
  if (typeof subscribe !== 'function' || typeof pipe !== 'function') return;
  throw misuse(
    `An Observable was returned by ${ownerOf(call)}. Return lastValueFrom() of it instead.`,
  );
}

import { refuse } from '../errors.js';
import type { Attempt } from './attempt.js';
import type { Call } from './call.js';
import { CallAttempt } from './call-attempt.js';
import type { Engine } from './engine.js';
import { Steps } from './steps.js';
import type { Class, Values } from './values.js';
import { valueWork, type Outcome, type RunResult, type Work } from './work.js';

/** The one path of every entry point: admit the call, run its work, and record the outcome. */
export class Executor {
  constructor(
    private readonly engine: Engine,
    readonly values: Values,
  ) {}

  /** With no `call`, as when there is no key, the work just runs. */
  readonly perform = async <T>(call: Call | undefined, work: Work<T>): Promise<RunResult<T>> => {
    const admission = call && (await this.engine.admit(call));
    if (!admission) return { value: await work.run(new CallAttempt(call)), replayed: false };
    if (admission.kind !== 'run') return { value: work.replay(admission), replayed: true };

    const run = admission;
    const attempt = new CallAttempt(call, {
      run,
      steps: new Steps(this.perform, this.values, call),
      toRecord: (value) => work.earlyRecordOf(value),
    });
    let value: T;
    let outcome: Outcome;
    try {
      value = await work.run(attempt, run);
      outcome = work.outcomeOf(value);
    } catch (error) {
      await run.release();
      throw error;
    }

    if (!outcome.record) await run.release(outcome.status);
    else if (!(await run.complete(outcome.record))) throw refuse.claimLost(call.policy.retryAfter);
    return { value, replayed: false };
  };

  /** Performs an operation that returns one value. */
  execute<T>(
    call: Call,
    operation: (attempt: Attempt) => T | Promise<T>,
    type?: Class,
  ): Promise<RunResult<T>> {
    return this.perform(call, valueWork(this.values, call, operation, type));
  }
}

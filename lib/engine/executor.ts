import { refuse } from '../errors.js';
import { andThen, isPromise } from '../maybe-async.js';
import type { Attempt } from './attempt.js';
import type { Call } from './call.js';
import { CallAttempt } from './call-attempt.js';
import type { Engine } from './engine.js';
import { ONE_VALUE, withHooks, type Hooks, type Results } from './hooks.js';
import type { IdempotencyRecord } from './record.js';
import type { Shutdown } from './shutdown.js';
import { Steps } from './steps.js';
import type { StoreGateway } from './store-gateway.js';
import { TransactionLink } from './transaction-link.js';
import type { Transactor } from './transactor.js';
import type { Values } from '../codecs/values.js';
import {
  valueWork,
  type Outcome,
  type RunningAttempt,
  type RunResult,
  type TransactionRules,
  type Work,
  type WorkOptions,
} from './work.js';

/** Work that has ended inside a transaction that is still open, or inside decorators that may be one. */
interface Uncommitted {
  readonly within: unknown;
  readonly call: Call;
  readonly record: IdempotencyRecord;
  readonly link: TransactionLink;
}

/** The one path of every entry point: admit the call, run its work, and record the outcome. */
export class Executor {
  /** By store key. */
  private readonly uncommitted = new Map<string, Uncommitted>();

  constructor(
    private readonly engine: Engine,
    private readonly gateway: StoreGateway,
    private readonly shutdown: Shutdown,
    private readonly transactor: Transactor,
    readonly values: Values,
  ) {}

  /** With no `call`, as when there is no key, the work just runs. */
  readonly perform = async <T>(call: Call | undefined, work: Work<T>): Promise<RunResult<T>> => {
    const admission = call?.policy.enabled
      ? await this.engine.admit(call, () => this.findUncommitted(call, work))
      : undefined;
    if (!call || !admission) {
      return { value: await work.run(this.unprotectedAttempt(work, call)), replayed: false };
    }
    if (admission.kind !== 'run') {
      return andThen(work.replay(admission, call), (value) => ({ value, replayed: true }));
    }

    const { gateway, transactor } = this;
    const link = new TransactionLink(admission, gateway);
    const steps = new Steps(this.perform, gateway, this.values, admission);
    const protection = { run: admission, link, steps };
    let value: T;
    let outcome: Outcome;
    const attempt = new CallAttempt(call, { transactor, rules: work }, protection);
    try {
      value = await this.shutdown.trace(admission, () => work.run(attempt, link));
      const pending = work.outcomeOf(value, call);
      outcome = isPromise(pending) ? await pending : pending;
    } catch (error) {
      await link.end({});
      throw error;
    }
    if (!(await link.end(outcome))) throw refuse.claimLost(call.policy.retryAfter);
    const within =
      link.pendingCommit && (transactor.watched(attempt.tx) ? attempt.tx : call.enclosure);
    if (outcome.record && within) {
      const entry = { within, call, record: gateway.fit(call, outcome.record), link };
      this.uncommitted.set(call.storeKey, entry);
      void link.pendingCommit?.then(() => {
        if (this.uncommitted.get(call.storeKey) === entry) this.uncommitted.delete(call.storeKey);
      });
    }
    if (outcome.error) throw outcome.error;
    return { value, replayed: false };
  };

  /** Performs an operation that returns one value. */
  execute<T>(
    call: Call | undefined,
    operation: (attempt: Attempt) => T | Promise<T>,
    options: WorkOptions & Hooks,
    owner: string,
  ): Promise<RunResult<T>> {
    const run = (attempt: RunningAttempt): T | Promise<T> =>
      attempt.needsTransaction() ? attempt.transact(() => operation(attempt)) : operation(attempt);
    const work = valueWork(this.values, run, options);
    return this.perform(call, this.withHooks(work, ONE_VALUE as Results<T>, options, owner));
  }

  withHooks<T>(work: Work<T>, results: Results<T>, hooks: Hooks, owner: string): Work<T> {
    return withHooks(work, results, hooks, owner, this.gateway.reporter.warnOnce);
  }

  /** An attempt that keeps nothing, but still gets its transaction. */
  unprotectedAttempt(rules: TransactionRules, call?: Call): RunningAttempt {
    return new CallAttempt(call, { transactor: this.transactor, rules });
  }

  /** A duplicate inside the same transaction, as in a batch, would wait for a commit that waits for it. */
  private async findUncommitted(
    call: Call,
    { context }: TransactionRules,
  ): Promise<IdempotencyRecord | undefined> {
    const first = this.uncommitted.get(call.storeKey);
    if (!first) return undefined;
    if (![call.enclosure, this.transactor.current(context)].includes(first.within)) {
      return undefined;
    }
    const difference = call.context?.differenceFrom(first.call.context?.kept());
    if (difference) throw refuse.reused(difference);
    return (await first.link.isUndone()) ? undefined : first.record;
  }
}

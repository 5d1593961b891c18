import { misuse, refuse, type IdempotencyError } from '../errors.js';
import {
  AttemptFollowUps,
  type FollowUpParts,
  type WorkEnding,
} from '../follow-ups/attempt-follow-ups.js';
import { KeylessFollowUps } from '../follow-ups/keyless.js';
import { retry } from '../time.js';
import {
  AttemptTransaction,
  type TransactionRules,
  type WrittenRecord,
} from '../transactions/attempt-transaction.js';
import type { Transactions } from '../transactions/transactions.js';
import {
  CallAttempt,
  type Attempt,
  type AttemptRunner,
  type StepFunction,
  type StepOptions,
} from './attempt.js';
import type { Call } from './call.js';
import type { HeldClaim } from './held-claim.js';
import type { Enclosure, Verdict } from './enclosure.js';
import { DONE, encodeRecord, isFailure, type IdempotencyRecord } from './record.js';

/** How often to check whether the caller's transaction has ended. A rollback frees its key within a second. */
const COMMIT_POLLING = { retries: Infinity, interval: 10, multiplier: 2, maxInterval: 250 };

/** What the engine needs to know of an entry point's work. */
export interface ExecutionOptions extends TransactionRules {
  /** The record of a value that is given to `completeIn`. Throws if it cannot be kept. */
  encodeValue(value: unknown): IdempotencyRecord;
  /** Is told what a step or `completeIn` is about to throw at the work. */
  onAttemptError?(error: unknown): void;
}

/** What the executions of one instance share. */
export interface ExecutionParts extends FollowUpParts {
  /** Set while `crashTest` runs. It is told of each point where a process could die, and throws if this one does. */
  readonly crashes: { at?: (point: string, attempt: HeldClaim, step?: HeldClaim) => void };
  readonly transactions: Transactions;
  /** By store key, the work that has ended inside a transaction or an enclosure that is still open. */
  readonly uncommitted: Map<string, Execution>;
  createSteps(execution: Execution): { run: AttemptRunner['runStep'] };
}

/** How the work has ended. With no record, it has failed. */
interface WorkEnd {
  readonly record?: IdempotencyRecord;
  /** Of a response that is not cacheable. */
  readonly status?: number;
  /** Code around the work has failed, and may have rolled it back. */
  readonly isInDoubt?: boolean;
}

/**
 * The handle that `Engine.begin` gives to an entry point, which runs its work and then calls `complete` or
 * `release`. Usually those go straight to the held claim. But a transaction, or other code around the
 * work, can still undo work that has returned. Then the key stays claimed until that has ended.
 */
export class Execution implements AttemptRunner {
  readonly kind = 'execution';
  readonly attempt: Attempt;
  readonly transaction: AttemptTransaction;
  /** Undefined in an app that has none, which then pays nothing for them. */
  readonly followUps?: AttemptFollowUps;
  /** The same, if the call has no key. */
  readonly keyless?: KeylessFollowUps;
  readonly stepNames = new Set<string>();
  /** Set if the work has ended inside something that can still undo it. Resolves to whether the work stands. */
  pendingCommit?: Promise<boolean>;
  private pendingRecord?: IdempotencyRecord;
  private verdict?: Verdict | 'pending';
  private onVerdict?: () => Promise<boolean | undefined>;
  private markedDone?: Promise<unknown>;
  private steps?: ReturnType<ExecutionParts['createSteps']>;
  private fault?: IdempotencyError;
  private idleSignal?: AbortSignal;

  /** No claim is `held` if the call runs unprotected, as when it has no key. The work still gets its transaction. */
  constructor(
    private readonly parts: ExecutionParts,
    private readonly options: ExecutionOptions,
    readonly call?: Call,
    readonly held?: HeldClaim,
  ) {
    this.attempt = new CallAttempt(call, this);
    this.transaction = new AttemptTransaction(parts, options, held, {
      rowsFor: (written) => this.rowsToCommit(written),
      isKeyless: call?.isKeyless,
    });
    if (call?.isKeyless) {
      this.followUps = this.keyless = new KeylessFollowUps(parts, call, this.transaction);
    } else if (held && !held.call.isStep && parts.followUps.isInUse) {
      this.followUps = new AttemptFollowUps(parts, held, this.transaction);
    }
  }

  /** Frees the key and rejects if the work must not start after all. */
  async prepare(): Promise<this> {
    try {
      await this.followUps?.load();
      return this;
    } catch (error) {
      await this.held?.release();
      throw error;
    }
  }

  get isProtected(): boolean {
    return this.held !== undefined;
  }

  /** Records the result. Returns false if it must not be sent: another attempt owns the key, or it was rolled back. */
  complete(record: IdempotencyRecord, { isInDoubt = false } = {}): Promise<boolean> {
    return this.end({ record, isInDoubt });
  }

  /** What the caller gets if `complete` or `release` has returned false. */
  whyNotAnswered(): IdempotencyError {
    return this.fault ?? refuse.claimLost((this.call as Call).policy.retryAfter);
  }

  /** Frees the key after a failure, unless a transaction has committed the work. Returns as `complete` does. */
  release(status?: number): Promise<boolean> {
    return this.end({ status });
  }

  // For an entry point that has more to say about its work.

  /** Runs the work so that its follow-ups can tell which calls it makes. */
  enter<T>(work: () => T): T {
    return this.followUps ? this.followUps.enter(work) : work();
  }

  /** Runs `work` in the caller's transaction or in a new one. Ask `transaction.isNeeded()` first. */
  transact(work: () => Promise<unknown[]>): Promise<unknown[]> {
    const { keyless, followUps } = this;
    let results: unknown[] | undefined;
    const run = async (): Promise<unknown[]> => {
      // The app's `transactions.run` may try again, as after a serialization failure or a lost answer.
      if (results && (await keyless?.hasCommitted())) return results;
      this.stepNames.clear();
      followUps?.restart();
      results = await work();
      if (followUps) await this.prepareCommit(followUps, results);
      return results;
    };
    const ran = this.transaction.run(run, (enclosure) => this.encloseIn(enclosure));
    // A caller's transaction may yet fail, or run the work again.
    return keyless && this.transaction.isOwn ? keyless.follow(ran) : ran;
  }

  /** For a call with no key, in place of `complete`. It rejects if the caller must not get the results. */
  async endKeyless(results: unknown[]): Promise<void> {
    const { keyless, options } = this;
    await keyless?.finish(!keyless.isUsed || (await options.mayCommit(results)));
  }

  /** Makes the key wait for this code's verdict, unless its record is written in a transaction. Only the first counts. */
  encloseIn(enclosure: Enclosure): void {
    if (!this.held || this.verdict) return;
    const isOpen = enclosure.onEnd(async (verdict) => {
      this.verdict = verdict;
      return (await this.onVerdict?.()) ?? true;
    });
    if (isOpen) this.verdict = 'pending';
  }

  /** Records "done, result not kept" for work that may never end. Its real outcome replaces that. */
  async markDone(): Promise<void> {
    const isAlone = (await this.transaction.finalStatus()) === 'none';
    // Work with follow-ups has taken effect only once it commits.
    if (
      !isAlone ||
      this.followUps?.isUsed ||
      this.followUps?.hasUndos ||
      (this.verdict ?? 'stands') !== 'stands'
    ) {
      return;
    }
    await (this.markedDone ??= this.held?.complete(DONE));
  }

  /** Lets the lease lapse, so that the key becomes abandoned unless the work ends first. */
  stopRenewing(): void {
    this.held?.stop();
  }

  /** Writes a better record over the work's own, once that stands. It never rejects. */
  async replaceResult(record: IdempotencyRecord): Promise<void> {
    if (await (this.pendingCommit ?? true)) await this.held?.replace(record);
  }

  /** Whether a transaction that the library follows has rolled the work back. */
  async isUndone(): Promise<boolean> {
    if (!this.transaction.written) return this.verdict === 'undone';
    return (await this.transaction.commitStatus()) === 'rolled back';
  }

  /** For a duplicate inside the same transaction, as in a batch, which would wait for a commit that waits for it. */
  async shareUncommitted(duplicate: Call, tx: unknown): Promise<IdempotencyRecord | undefined> {
    const call = this.call as Call;
    const isSame = this.parts.transactions.isWatched(this.tx)
      ? tx === this.tx
      : call.enclosure && duplicate.enclosure === call.enclosure;
    if (!isSame || !this.pendingRecord) return undefined;
    const difference = duplicate.context?.differenceFrom(call.context?.kept());
    if (difference) throw refuse.reused(difference);
    return (await this.isUndone()) ? undefined : this.parts.store.fit(call, this.pendingRecord);
  }

  // For the attempt.

  get takeover(): boolean {
    return this.held?.acquired.takeover ?? false;
  }

  get signal(): AbortSignal {
    return this.held?.lease.signal ?? (this.idleSignal ??= new AbortController().signal);
  }

  get tx(): unknown {
    return this.transaction.tx;
  }

  runStep<T>(name: string, fn: StepFunction<T>, options: StepOptions): Promise<T> {
    if (options.undo !== undefined) this.requireFollowUp('A step with undo', options.undo);
    this.steps ??= this.parts.createSteps(this);
    return this.reportingErrors(this.steps.run(name, fn, options));
  }

  afterCommit(name: string, data: unknown): Promise<void> {
    return this.reportingErrors(
      this.requireFollowUp('afterCommit()', name).afterCommit(name, data),
    );
  }

  async completeIn(tx: unknown, value: unknown): Promise<void> {
    if (!this.held) return this.keyless?.writeIn(tx, true);
    await this.reportingErrors(this.transaction.completeIn(tx, this.options.encodeValue(value)));
  }

  private requireFollowUp(what: string, name: string): AttemptFollowUps {
    const { parts, call, followUps } = this;
    parts.store.requireOutbox(what);
    parts.followUps.require(what, name);
    // A key that is marked as done would have its undos dropped.
    if (this.markedDone) throw this.whyNotAnswered();
    if (followUps) return followUps;
    if (call?.policy.enabled) {
      const cause = new Error(`${what} needs the store, and this call is running unprotected.`);
      throw refuse.storeUnavailable(call.policy.retryAfter, cause);
    }
    throw misuse(
      `${what} needs the store, and this call runs without it. Check the options enabled, methods and tenant.`,
    );
  }

  /** With a claim, the record brings the follow-ups along. Without one, they are written here. */
  private async prepareCommit(
    { isUsed, hasUndos }: AttemptFollowUps,
    results: unknown[],
  ): Promise<void> {
    const { keyless, options, transaction } = this;
    if (!keyless && transaction.isOwn) return;
    const hasFailed = (isUsed || hasUndos) && !(await options.mayCommit(results));
    if (!hasFailed) return keyless?.writeIn(this.tx, false);
    if (transaction.isOwn) return;
    throw misuse(
      `${this.call?.origin.process} has follow-ups, and has returned a failure that its caller's transaction would commit. ` +
        'Throw the failure instead.',
    );
  }

  private rowsToCommit(
    written: WrittenRecord,
  ): ReturnType<AttemptFollowUps['rowsToCommit']> | undefined {
    this.parts.crashes.at?.('before the commit', this.held as HeldClaim);
    return this.followUps?.rowsToCommit(written);
  }

  private reportingErrors<T>(pending: Promise<T>): Promise<T> {
    pending.catch((error: unknown) => this.options.onAttemptError?.(error));
    return pending;
  }

  private async end(ending: WorkEnd): Promise<boolean> {
    const { held, transaction } = this;
    if (!held) return this.keyless?.finish(false).then(() => true) ?? true;
    if (transaction.isInvolved) {
      // A handler has sent its own response while it still runs in a transaction.
      if (transaction.running && !(await transaction.waitForOwnCommit())) {
        void Promise.resolve(transaction.running).then(() => this.end(ending));
        return !transaction.isOwn;
      }
      await transaction.finalStatus();
    }
    if (this.diesAtEnd(held, ending)) return held.release().then(() => false);
    const checked = this.failIfUncommitted(ending);
    if (this.isDecided(checked)) return (await this.settle(held, checked)) && !this.fault;
    this.settleLater(held, checked);
    return !this.fault;
  }

  private diesAtEnd(held: HeldClaim, { record }: WorkEnd): boolean {
    const { at } = this.parts.crashes;
    if (!at || held.call.isStep) return false;
    const isCommitted = this.transaction.stage === 'committed';
    try {
      if (isCommitted || record) {
        at(isCommitted ? 'after the commit' : 'before the result is recorded', held);
      }
    } catch {
      // It has died.
    }
    return held.isDead;
  }

  private failIfUncommitted(ending: WorkEnd): WorkEnd {
    const hasSucceeded = ending.record && !isFailure(ending.record);
    if (!hasSucceeded || this.transaction.stage !== 'none' || !this.followUps?.isUsed) {
      return ending;
    }
    this.fault = this.followUps.reportMissingCommit();
    return { ...ending, record: DONE };
  }

  private isDecided({ record }: WorkEnd): boolean {
    const { stage } = this.transaction;
    return stage === 'none' ? !record || this.verdict !== 'pending' : stage !== 'open';
  }

  /** An enclosure says when it has ended. A caller's transaction may not, so the store is asked too. */
  private settleLater(held: HeldClaim, ending: WorkEnd): void {
    const { transaction, parts } = this;
    const { storeKey, policy } = held.call;
    let end!: (stands: boolean) => void;
    this.pendingCommit = new Promise((resolve) => (end = resolve));
    this.pendingRecord = ending.record;
    parts.uncommitted.set(storeKey, this);
    void this.pendingCommit.then(() => {
      if (parts.uncommitted.get(storeKey) === this) parts.uncommitted.delete(storeKey);
    });

    const settle = async (): Promise<boolean> => {
      const isOurs = await this.settle(held, ending);
      // The entry point has ended by now, and cannot report this refusal.
      if (!isOurs) {
        parts.events.emit(held.call, { type: 'rejected', code: 'IDEMPOTENCY_KEY_IN_USE' });
      }
      end(
        transaction.stage === 'none'
          ? this.verdict === 'stands'
          : transaction.stage === 'committed',
      );
      return isOurs;
    };
    let settling: Promise<boolean> | undefined;
    const settleIfDecided = async (): Promise<boolean | undefined> => {
      await transaction.commitStatus();
      return this.isDecided(ending) ? (settling ??= settle()) : undefined;
    };
    this.onVerdict = settleIfDecided;
    if (transaction.stage !== 'open') return;
    const poll = async (): Promise<boolean> => (await settleIfDecided()) !== undefined;
    void retry(parts.sleeper, policy.maxRunTime, poll, COMMIT_POLLING).then(() => {
      if (settling) return;
      held.stop();
      end(false);
    });
  }

  /** Once a transaction has a say, the database decides what the key holds, and not the handler. */
  private async settle(held: HeldClaim, { record, status, isInDoubt }: WorkEnd): Promise<boolean> {
    const { stage, written, isOwn } = this.transaction;
    if (stage === 'committed' && written) {
      const isBetter = record && improvesOn(written, this.parts.store.fit(held.call, record));
      await this.endAs(endingOf(written.record), async () => {
        if (isBetter) await held.complete(record);
        else held.noteCommitted(written.record);
      });
      return true;
    }
    if (!record) {
      await this.endAs('unfinished', () => held.release(status));
      return true;
    }

    const verdict =
      stage === 'none' ? (this.verdict ?? (isInDoubt ? 'unknown' : 'stands')) : 'undone';
    // Work that was rolled back is never recorded as a success. Its failure, such as a 409 "sold out", still is.
    const isWorthKeeping = record.kind !== 'done' || this.followUps?.hasUndos;
    const isOurFailure =
      isFailure(record) && isWorthKeeping && (stage === 'none' || stage === 'rolled back');
    if (verdict === 'stands' || isOurFailure) {
      return this.endAs(endingOf(record), () => held.complete(record));
    }
    await this.endAs('unfinished', () =>
      verdict === 'unknown' ? held.abandon() : held.release(status),
    );
    // The caller knows of a rollback of its own. Of ours, only a refusal would tell it.
    return !(stage === 'refused' || (stage === 'rolled back' && isOwn));
  }

  private endAs<T>(ending: WorkEnding, endClaim: () => Promise<T>): Promise<T> {
    return this.followUps ? this.followUps.end(ending, endClaim) : endClaim();
  }
}

function endingOf(record: IdempotencyRecord): WorkEnding {
  return isFailure(record) ? 'failed' : 'stands';
}

/** What a transaction has committed gives way only to the real response, or to the work's own final value. */
function improvesOn(written: WrittenRecord, record: IdempotencyRecord): boolean {
  // After `completeIn`, an error response is a later failure, and the retry wants the committed value.
  if (record.kind === 'response') return !record.threw && !(written.byHand && isFailure(record));
  if (record.kind === 'done' || record.head) return false;
  return !encodeRecord(record).equals(encodeRecord(written.record));
}

import type { HeldClaim } from '../engine/held-claim.js';
import type { Enclosure } from '../engine/enclosure.js';
import type { IdempotencyRecord } from '../engine/record.js';
import type { CommitStatus } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
import { misuse, refuse } from '../errors.js';
import type { OutboxRow } from '../follow-ups/outbox.js';
import { settlesWithin, type Sleeper } from '../time.js';
import type { Recorder, Transactions, WatchedTransaction } from './transactions.js';

/** How an entry point's work takes part in a transaction. `results` are all that it returned or emitted. */
export interface TransactionRules {
  /** Undefined if the app has not said. */
  readonly transactional: boolean | undefined;
  /** What `transactions.current` is given. */
  readonly context?: unknown;
  /** False if the work has reported a failure by returning, and must be rolled back. */
  mayCommit(results: unknown[]): boolean | Promise<boolean>;
  /** The record that commits with the work. */
  encodeResults(results: unknown[]): IdempotencyRecord;
}

export interface WrittenRecord {
  readonly record: IdempotencyRecord;
  /** By the work itself, through `attempt.completeIn`. */
  readonly byHand: boolean;
}

/**
 * `none`: no transaction has a say. `written`: `completeIn` has written the record, and the work goes on.
 * `refused`: the store would not write it, which dooms the transaction. The rest are the store's answers.
 */
type Stage = 'none' | 'written' | 'refused' | CommitStatus;

interface FollowUpHooks {
  /** What is to commit with a record. */
  rowsFor(written: WrittenRecord): Promise<OutboxRow[]> | undefined;
  /** The call has no claim, and may still have follow-ups to write in its caller's transaction. */
  readonly isKeyless?: boolean;
}

interface Parts {
  readonly store: StoreClient;
  readonly transactions: Transactions;
  readonly sleeper: Sleeper;
}

/** The transaction of one attempt: which one its work runs in, the record written there, and whether that committed. */
export class AttemptTransaction {
  /** What the work gets as `attempt.tx`. */
  tx: unknown;
  stage: Stage = 'none';
  written?: WrittenRecord;
  /** Whether the library opened the transaction, so that nobody else would report its failure. */
  isOwn = false;
  /** Set while the work runs in a transaction that is to hold its record. It never rejects. */
  running?: Promise<void>;
  private isEntered = false;
  private checking?: Promise<void>;

  constructor(
    private readonly parts: Parts,
    private readonly rules: TransactionRules,
    private readonly held: HeldClaim | undefined,
    private readonly followUps: FollowUpHooks,
  ) {}

  get isInvolved(): boolean {
    return this.stage !== 'none' || this.running !== undefined;
  }

  /** Looks for the caller's transaction, and says whether the work must go through `run`. */
  isNeeded(): boolean {
    if (this.isEntered) return false;
    const { transactions } = this.parts;
    const { context, transactional } = this.rules;
    // A call with a context is a request or a message of its own.
    const enclosing = context === undefined ? transactions.enclosing() : undefined;
    // `transactional: false` says that the effect is elsewhere, so a rollback must not free its key.
    const current = transactions.current(context, transactional === false);
    this.tx = current ?? (transactional ? enclosing : undefined);
    // With no claim there is nothing to write in the caller's transaction.
    if (this.tx !== undefined) return this.held !== undefined || this.followUps.isKeyless === true;
    if (enclosing !== undefined && transactional === undefined && this.held) {
      throw undeclaredTransaction(this.held.call.origin.process);
    }
    return transactional ?? false;
  }

  /** For a step, in case the work has opened a transaction of its own. */
  innermost(): unknown {
    return this.parts.transactions.current(this.rules.context) ?? this.tx;
  }

  holdsRecord(tx: unknown): boolean {
    return this.running !== undefined && tx === this.tx;
  }

  /** Runs the work in the caller's transaction or in a new one, and writes its record there if it can. */
  async run(
    work: () => Promise<unknown[]>,
    encloseIn: (enclosure: Enclosure) => void,
  ): Promise<unknown[]> {
    const { transactions } = this.parts;
    const watched = this.held && transactions.watch(this.tx);
    if (watched) encloseIn(watched.enclosure);
    this.isEntered = true;
    try {
      if (!this.held && this.tx !== undefined) return await work();
      // `transactional` promises one commit for the work and its record, so it must join or be refused.
      if (!watched || this.rules.transactional) return await this.runAndRecord(work);
      if (await watched.canJoin(true)) return await this.runAndRecord(work, watched);
      return await transactions.run(this.tx, { run: work });
    } finally {
      this.isEntered = false;
    }
  }

  /** Writes the record in a transaction that the work has opened by itself. */
  completeIn(tx: unknown, record: IdempotencyRecord): Promise<void> {
    return this.write(tx, record, true);
  }

  /** What has become of the record that was written. If the store cannot say, it is still `open`. */
  async commitStatus(): Promise<CommitStatus> {
    const { held } = this;
    if (held && this.stage === 'open') {
      const asked = this.parts.store.commitStatus(held.call, held.claim);
      const status = await asked.catch((): CommitStatus => 'open');
      if (this.stage === 'open') this.stage = status;
    }
    const { stage } = this;
    return stage === 'none' || stage === 'written' || stage === 'refused' ? 'rolled back' : stage;
  }

  /**
   * After `completeIn`, finds out whether that transaction was the work's own, and so has ended by now, or
   * is its caller's. The caller must not get the result before this resolves, or it could roll back first.
   */
  noteWorkEnded({ hasCallerTimedOut = false } = {}): Promise<void> | undefined {
    if (this.stage !== 'written') return this.checking;
    this.stage = 'open';
    // A timeout may have made an interceptor roll back while the work ran on.
    if (hasCallerTimedOut) return undefined;
    return (this.checking = this.commitStatus().then((status) => {
      // The work has seen its own rollback and dealt with it, so it is as if nothing had been written.
      if (status === 'rolled back' || status === 'lost') this.stage = 'none';
    }));
  }

  /** For work that has ended. */
  async finalStatus(): Promise<Stage> {
    await this.noteWorkEnded();
    await this.commitStatus();
    return this.stage;
  }

  /** False for a caller's transaction, and for ours if it takes a lease: its work may be waiting for us in turn. */
  async waitForOwnCommit(): Promise<boolean> {
    const { held, running } = this;
    if (!this.isOwn || !held || !running) return false;
    const { lease, claim } = held;
    if (!lease.loss && (await settlesWithin(running, claim.lease))) return true;
    lease.lose();
    return false;
  }

  /** If the work outlives `watched`, nothing is written in it, and its enclosure decides. */
  private runAndRecord(
    work: () => Promise<unknown[]>,
    watched?: WatchedTransaction,
  ): Promise<unknown[]> {
    const { held, rules } = this;
    const joined = this.tx;
    const isOutlived = (): boolean => watched?.isOpen() === false;
    const recorder: Recorder<unknown[]> | undefined = held && {
      lease: held.lease,
      retryAfter: held.call.policy.retryAfter,
      write: async (tx, results) => {
        if (!isOutlived()) await this.write(tx, rules.encodeResults(results), false);
      },
      commitStatus: () => this.commitStatus(),
    };
    const results = this.parts.transactions.run(joined, {
      run: (tx) => {
        this.tx = tx;
        return work();
      },
      mayCommit: (given) => rules.mayCommit(given),
      recorder,
    });

    const noteEnd = (): void => {
      this.tx = joined;
      this.running = undefined;
      if (this.stage === 'none' && !isOutlived()) this.stage = 'rolled back';
      if (this.stage === 'written') this.stage = 'open';
    };
    this.isOwn = joined === undefined;
    this.running = results.then(noteEnd, noteEnd);
    return held && this.isOwn ? this.untilLeaseLost(results, held) : results;
  }

  private async write(tx: unknown, result: IdempotencyRecord, byHand: boolean): Promise<void> {
    const { store } = this.parts;
    const { call, claim, lease } = this.held as HeldClaim;
    const written = { record: store.fit(call, result), byHand };
    const rows = await this.followUps.rowsFor(written);
    if (await store.completeIn(tx, call, claim, written.record, rows)) {
      this.stage = byHand ? 'written' : 'open';
      this.written = written;
      return;
    }
    this.stage = 'refused';
    if (await store.renew(call, claim).catch(() => false)) {
      throw misuse(
        'The transaction is too old to see the claim on the key: it took its snapshot before this call began. ' +
          'Begin it inside the protected work, or use READ COMMITTED. ' +
          "If you do so already, check that the store is in the transaction's database.",
      );
    }
    lease.lose();
    throw refuse.claimLost(call.policy.retryAfter);
  }

  /** A lost lease aborts our transaction. If its work then hangs, it must hold neither the key nor the caller. */
  private untilLeaseLost<T>(work: Promise<T>, held: HeldClaim): Promise<T> {
    const { lease } = held;
    return new Promise((resolve, reject) => {
      const giveUp = (loss: Error): void => {
        lease.stop();
        const slept = this.parts.sleeper.sleep(held.claim.lease, { holdProcess: false });
        void slept.then((isOver) => {
          if (!isOver || !this.running) return;
          held.stop();
          reject(loss);
        });
      };
      if (lease.loss) giveUp(lease.loss);
      const stopListening = lease.onLoss(giveUp);
      void work.then(resolve, reject).then(stopListening);
    });
  }
}

export function undeclaredTransaction(work: string): Error {
  return misuse(
    `${work} runs inside a transaction, and its stored result would outlive a rollback. Give it ` +
      '{ transactional: true } if it writes to the database, and { transactional: false } if its effect is elsewhere.',
  );
}

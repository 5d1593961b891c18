import { AsyncLocalStorage } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Enclosure } from '../engine/enclosure.js';
import {
  isTransactional,
  storeNameOf,
  type CommitStatus,
  type IdempotencyStore,
  type TransactionalStore,
} from '../engine/store.js';
import { misuse, refuse } from '../errors.js';
import type { CallContext, TransactionOptions } from '../options/options.js';
import { backoffDelays, settlesWithin } from '../time.js';
import { adapterFor } from './adapters/index.js';
import { AmbientTransactions } from './ambient.js';
import { probe } from './commit-status.js';
import { findSession, isFakeTransaction, refuseFakeTransaction } from './mongo-session.js';
import { Opener, type KeyHolder } from './opener.js';
import { Reruns, rerunsOf } from './reruns.js';
import { allOf, hasEnded, scopeOf } from './watch.js';

/** Writes the record of some work inside its transaction, and later says what became of that record. */
export interface Recorder<T> extends KeyHolder {
  write(tx: unknown, result: T): Promise<void>;
  commitStatus(): Promise<CommitStatus>;
}

export interface TransactionalWork<T> {
  run(tx: unknown): T | Promise<T>;
  /** False for a result that is a failure. */
  mayCommit?(result: T): boolean | Promise<boolean>;
  /** Absent if the call has no key. */
  readonly recorder?: Recorder<T>;
}

/** A transaction of the app whose end the library will hear of. */
export interface WatchedTransaction {
  readonly enclosure: Enclosure;
  /** False once its callback has ended, as it does if it has not waited for the call. */
  isOpen(): boolean;
  /** Whether a record can be written in it. `hasClaim` is false for a step's record, which needs none. */
  canJoin(hasClaim: boolean): Promise<boolean>;
}

/** How long the caller waits to learn what became of a commit whose answer was lost. */
const DOUBT_BACKOFF = { retries: 6, interval: 20, multiplier: 2 };

/** How long a store gets to say whether it can join a transaction. Not to join is always safe. */
const JOIN_LIMIT = 2000;

/** Thrown through the app's `run`, to roll back work that returned a failure. */
class Rollback extends Error {}

/** One for all instances, since each storage slows every promise down for as long as the process lives. */
const runningByOwner = new AsyncLocalStorage<Map<Transactions, { tx: unknown }>>();

/** Opens and joins the app's transactions, and has the record written in them. */
export class Transactions {
  readonly opener: Opener;
  private readonly ambient = new AmbientTransactions();
  /** The store, if it can join a transaction. */
  private readonly joining?: TransactionalStore;

  constructor(
    private readonly store: IdempotencyStore,
    private readonly options: TransactionOptions = {},
  ) {
    if (isTransactional(store)) this.joining = store;
    this.opener = new Opener(store, this.joining, options, this.ambient);
  }

  /** Whether `current` could ever find a transaction. */
  get mayFindTransactions(): boolean {
    return this.options.current !== undefined || this.ambient.isInUse;
  }

  /** Looks among the app's providers for libraries that open transactions. */
  findLibraries(providers: unknown[]): void {
    this.ambient.findAmong(providers);
  }

  /** The transaction that the caller is already in, if any. With `isDeclaredOnly`, only by the `current` option. */
  current(context: unknown, isDeclaredOnly = false): unknown {
    // `isActive && tx` gives false.
    const declared = this.options.current?.(context as CallContext | undefined) || undefined;
    return isDeclaredOnly ? declared : (declared ?? this.openTransactions()[0]);
  }

  /** The transaction of the protected work from which this call is made, if any. */
  enclosing(): unknown {
    return runningByOwner.getStore()?.get(this)?.tx;
  }

  isWatched(tx: unknown): boolean {
    return scopeOf(tx) !== undefined;
  }

  watch(tx: unknown): WatchedTransaction | undefined {
    const scope = scopeOf(tx);
    if (!scope) return undefined;
    // Unless the app has said which one counts, the work may write in any that is open.
    const others = (this.options.current ? [] : this.openTransactions()).flatMap((other) =>
      other === tx ? [] : (scopeOf(other)?.enclosure ?? []),
    );
    const isAlone = others.length === 0;
    const isOpen = (): boolean => scope.stage === 'running';
    return {
      enclosure: isAlone ? scope.enclosure : allOf([scope.enclosure, ...others]),
      isOpen,
      canJoin: async (hasClaim) =>
        isAlone && isOpen() && (await this.canJoin(tx, hasClaim)) && isOpen(),
    };
  }

  /** Runs work and records it in `tx`, which its caller commits. With no `tx`, it opens one and commits it. */
  run<T>(tx: unknown, work: TransactionalWork<T>): Promise<T> {
    if (tx === undefined) return this.runInOwnTransaction(work);
    const joined = this.join(tx, work);
    const showLife = async (): Promise<unknown> => hasEnded(tx) || probe(tx);
    return work.recorder ? this.opener.watchOver(joined, work.recorder, showLife) : joined;
  }

  private openTransactions(): unknown[] {
    return this.ambient.open().filter((tx) => !isFakeTransaction(tx));
  }

  private async canJoin(tx: unknown, hasClaim: boolean): Promise<boolean> {
    const answer = this.joining?.canJoin(tx, hasClaim).catch(() => false);
    return answer !== undefined && (await settlesWithin(answer, JOIN_LIMIT)) && answer;
  }

  private async join<T>(tx: unknown, work: TransactionalWork<T>): Promise<T> {
    if (work.recorder) await this.verify(tx);
    const result = await this.runIn(tx, work);
    const { recorder } = work;
    if (recorder && ((await work.mayCommit?.(result)) ?? true)) await record(tx, result, recorder);
    return result;
  }

  private async runInOwnTransaction<T>(work: TransactionalWork<T>): Promise<T> {
    const { opener } = this;
    const { recorder } = work;
    // Kept here, since the app's `run` may drop the result, swallow the error or try twice.
    let last = undefined as { result: T; isFailure: boolean } | { error: unknown } | undefined;
    const reruns = new Reruns();
    const body = async (tx: unknown): Promise<T> => {
      // `run` may be trying again only because the answer to its commit was lost.
      if (recorder && last && 'result' in last && !last.isFailure && !reruns.hasCommitAborted) {
        const { result } = last;
        const status = await awaitCommitStatus(recorder);
        if (status === 'committed') return result;
        if (status === 'open') {
          throw refuse.storeUnavailable(
            recorder.retryAfter,
            new Error(
              'transactions.run() tried again, but its earlier transaction may yet commit.',
            ),
          );
        }
      }
      last = undefined;
      try {
        refuseFakeTransaction(tx);
        reruns.admit(tx);
        const result = await this.runUntilLost(tx, work);
        const isFailure = (await work.mayCommit?.(result)) === false;
        if (!isFailure) await record(tx, result, recorder);
        last = { result, isFailure };
      } catch (error) {
        last = { error };
        throw error;
      }
      if (last.isFailure) throw new Rollback('The work returned a failure.');
      return last.result;
    };

    try {
      await (recorder ? opener.openForKey(body, recorder) : opener.open(body));
    } catch (error) {
      let status: CommitStatus | undefined;
      if (last && 'result' in last) {
        if (last.isFailure) return last.result;
        // If the commit failed or its answer was lost, only the row says whether it happened.
        status = recorder ? await awaitCommitStatus(recorder) : 'open';
        if (status === 'committed') return last.result;
      }
      recorder?.lease.throwIfLost();
      const workError = last && 'error' in last ? last.error : undefined;
      throw reruns.answer(error, workError, status, recorder?.retryAfter);
    }

    if (!last) throw misuse('transactions.run() ended before the work did. Return its promise.');
    if ('error' in last) throw last.error;
    if (!last.isFailure && (await recorder?.commitStatus()) === 'rolled back') {
      throw misuse(
        'transactions.run() resolved, but its transaction was rolled back. Have it reject after a rollback.',
      );
    }
    return last.result;
  }

  /**
   * A lost lease aborts the transaction in the database, so that its locks cannot block the attempt that
   * takes over. It is not rolled back under the running work, whose next write would then commit by itself.
   */
  private async runUntilLost<T>(tx: unknown, work: TransactionalWork<T>): Promise<T> {
    const lease = work.recorder?.lease;
    if (!lease) return this.runIn(tx, work);
    // A session's check costs no round trip. In SQL, the record's own statement checks again.
    const isKnown =
      this.opener.isProved && !findSession(tx) && adapterFor(tx)?.isTransaction(tx as never);
    if (!isKnown) await this.verify(tx);
    this.opener.isProved = true;
    lease.throwIfLost();
    let aborting: Promise<unknown> | undefined;
    const stopListening = lease.onLoss(() => {
      aborting = this.joining?.abortTransaction(tx).catch(() => undefined);
    });
    try {
      const result = await this.runIn(tx, work);
      lease.throwIfLost();
      return result;
    } finally {
      stopListening();
      if (aborting) await aborting;
    }
  }

  private async runIn<T>(tx: unknown, work: TransactionalWork<T>): Promise<T> {
    const running = { tx };
    try {
      const withThis = new Map(runningByOwner.getStore()).set(this, running);
      const run = (): T | Promise<T> => runningByOwner.run(withThis, () => work.run(tx));
      const reruns = rerunsOf(tx);
      return await (reruns ? reruns.watch(run) : run());
    } finally {
      // A call that the work did not wait for is no part of its transaction.
      running.tx = undefined;
    }
  }

  /** Before the work starts, since outside a transaction its writes could not be taken back. */
  private async verify(tx: unknown): Promise<void> {
    const store = this.joining;
    if (!store) {
      throw misuse(
        `This call is inside a transaction, which ${storeNameOf(this.store)} cannot join, so after a rollback ` +
          'a retry would skip the work. Use a store in that database, such as PostgresStore, or make the call outside the transaction.',
      );
    }
    await store.checkTransaction(tx);
  }
}

/** With no record to write, it still finds out whether the transaction can commit. */
async function record<T>(tx: unknown, result: T, recorder?: Recorder<T>): Promise<void> {
  // First, so that the result has the ids that the database generates.
  await adapterFor(tx)?.flush?.(tx as never);
  await (recorder ? recorder.write(tx, result) : probe(tx));
}

async function awaitCommitStatus<T>(recorder: Recorder<T>): Promise<CommitStatus> {
  let status = await recorder.commitStatus();
  for (const pause of backoffDelays(DOUBT_BACKOFF)) {
    if (status !== 'open') break;
    await sleep(pause);
    status = await recorder.commitStatus();
  }
  return status;
}

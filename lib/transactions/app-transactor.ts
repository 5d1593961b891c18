import { AsyncLocalStorage } from 'node:async_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { backoffDelays, settlesWithin } from '../time.js';
import {
  isTransactional,
  storeNameOf,
  type CommitStatus,
  type IdempotencyStore,
  type TransactionalStore,
} from '../engine/store.js';
import type {
  Recorder,
  TransactionalWork,
  Transactor,
  WatchedTransaction,
} from '../engine/transactor.js';
import { misuse } from '../errors.js';
import type { CallContext, TransactionOptions } from '../options/options.js';
import { adapterFor } from './adapters/index.js';
import { allOf, AmbientTransactions } from './ambient/index.js';
import { scopeOf } from './ambient/watch.js';
import { beginInTime, type Body } from './begin-in-time.js';
import { probe } from './commit-status.js';

/** How long the caller waits to learn what became of a commit whose answer was lost. */
const DOUBT_BACKOFF = { retries: 6, interval: 20, multiplier: 2 };

/** How long a store gets to say whether it can join a transaction. Not to join is always safe. */
const JOIN_LIMIT = 2000;

/** Thrown through the app's `run`, to roll back work that returned a failure. */
class Rollback extends Error {}

/** One for all instances, since each storage slows every promise down for as long as the process lives. */
const runningByOwner = new AsyncLocalStorage<Map<AppTransactor, { tx: unknown }>>();

/** Opens and joins the app's transactions, and has the record written in them. */
export class AppTransactor implements Transactor {
  private readonly ambient = new AmbientTransactions();

  constructor(
    private readonly store: IdempotencyStore,
    private readonly options: TransactionOptions = {},
  ) {}

  get mayFindTransactions(): boolean {
    return this.options.current !== undefined || this.ambient.isInUse;
  }

  findLibraries(providers: unknown[]): void {
    this.ambient.findAmong(providers);
  }

  current(context: unknown, isDeclaredOnly = false): unknown {
    // `isActive && tx` gives false.
    const declared = this.options.current?.(context as CallContext | undefined) || undefined;
    return isDeclaredOnly ? declared : (declared ?? this.ambient.open()[0]);
  }

  enclosing(): unknown {
    return runningByOwner.getStore()?.get(this)?.tx;
  }

  watched(tx: unknown): WatchedTransaction | undefined {
    const scope = scopeOf(tx);
    if (!scope) return undefined;
    // Unless the app has said which one counts, the work may write in any that is open.
    const others = (this.options.current ? [] : this.ambient.open()).flatMap((other) =>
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

  transact<T>(tx: unknown, work: TransactionalWork<T>): Promise<T> {
    return tx === undefined ? this.open(work) : this.join(tx, work);
  }

  private async canJoin(tx: unknown, hasClaim: boolean): Promise<boolean> {
    const { store } = this;
    if (!isTransactional(store)) return false;
    const answer = store.canJoin?.(tx, hasClaim).catch(() => false);
    return !answer || ((await settlesWithin(answer, JOIN_LIMIT)) && answer);
  }

  private async join<T>(tx: unknown, work: TransactionalWork<T>): Promise<T> {
    if (work.recorder) await this.verify(tx);
    const result = await this.runIn(tx, work);
    const { recorder } = work;
    if (recorder && !(await work.isFailure?.(result))) await record(tx, result, recorder);
    return result;
  }

  private async open<T>(work: TransactionalWork<T>): Promise<T> {
    const { recorder } = work;
    // Kept here, since the app's `run` may drop the result, swallow the error or try twice.
    let last = undefined as { result: T; isFailure: boolean } | { error: unknown } | undefined;
    const body = async (tx: unknown): Promise<T> => {
      last = undefined;
      try {
        const result = await this.runUntilLost(tx, work);
        const isFailure = (await work.isFailure?.(result)) ?? false;
        if (!isFailure) await (recorder ? record(tx, result, recorder) : probe(tx));
        last = { result, isFailure };
      } catch (error) {
        last = { error };
        throw error;
      }
      if (last.isFailure) throw new Rollback('The work returned a failure.');
      return last.result;
    };

    try {
      const begin = (inside: Body): PromiseLike<unknown> => this.begin(inside, recorder?.signal);
      await (recorder ? beginInTime(begin, body, recorder.retryAfter) : begin(body));
    } catch (error) {
      if (last && 'result' in last) {
        // If the commit failed or its answer was lost, the row says whether it happened.
        if (last.isFailure || (recorder && (await finalFate(recorder)) === 'committed')) {
          return last.result;
        }
      }
      throw recorder?.signal.aborted ? recorder.signal.reason : error;
    }

    if (!last) throw misuse('transactions.run() ended before the work did. Return its promise.');
    if ('error' in last) throw last.error;
    if (!last.isFailure && (await recorder?.fate()) === 'rolled back') {
      throw misuse(
        'transactions.run() resolved, but its transaction was rolled back. Have it reject after a rollback.',
      );
    }
    return last.result;
  }

  private begin(body: Body, signal?: AbortSignal): PromiseLike<unknown> {
    const { options, store } = this;
    if (options.run) return options.run(body);
    if (!isTransactional(store)) {
      throw misuse(
        `${storeNameOf(store)} cannot open a transaction. Use a store in your database, such as PostgresStore.`,
      );
    }
    // The app's writes go through its library, so a transaction of the store's own would not hold them.
    const [connection, ...others] = this.ambient.connections();
    if (!connection) return store.transaction(body, signal);
    if (connection.run && others.length === 0) return connection.run(body);
    throw misuse(
      "This work is transactional, and the app's transaction library has several connections or is bundled. " +
        "Set transactions.run to open a transaction in the store's database.",
    );
  }

  /**
   * A lost lease aborts the transaction in the database, so that its locks cannot block the attempt that
   * takes over. It is not rolled back under the running work, whose next write would then commit by itself.
   */
  private async runUntilLost<T>(tx: unknown, work: TransactionalWork<T>): Promise<T> {
    const signal = work.recorder?.signal;
    if (!signal) return this.runIn(tx, work);
    const store = await this.verify(tx);
    signal.throwIfAborted();
    let aborting: Promise<unknown> | undefined;
    const abort = (): void => {
      aborting = store.abortTransaction(tx).catch(() => undefined);
    };
    signal.addEventListener('abort', abort);
    try {
      const result = await this.runIn(tx, work);
      signal.throwIfAborted();
      return result;
    } finally {
      signal.removeEventListener('abort', abort);
      await aborting;
    }
  }

  private async runIn<T>(tx: unknown, work: TransactionalWork<T>): Promise<T> {
    const running = { tx };
    try {
      const withThis = new Map(runningByOwner.getStore()).set(this, running);
      return await runningByOwner.run(withThis, () => work.run(tx));
    } finally {
      // A call that the work did not wait for is no part of its transaction.
      running.tx = undefined;
    }
  }

  /** Before the work starts, since outside a transaction its writes could not be taken back. */
  private async verify(tx: unknown): Promise<TransactionalStore> {
    const { store } = this;
    if (!isTransactional(store)) {
      throw misuse(
        `This call is inside a transaction, which ${storeNameOf(store)} cannot join, so a rollback would ` +
          'leave its key done. Use a store in that database, such as PostgresStore, or call it outside.',
      );
    }
    await store.checkTransaction(tx);
    return store;
  }
}

async function record<T>(tx: unknown, result: T, recorder: Recorder<T>): Promise<void> {
  // First, so that the result has the ids that the database generates.
  await adapterFor(tx)?.flush?.(tx as never);
  await recorder.write(tx, result);
}

async function finalFate<T>(recorder: Recorder<T>): Promise<CommitStatus> {
  let fate = await recorder.fate();
  for (const pause of backoffDelays(DOUBT_BACKOFF)) {
    if (fate !== 'open') break;
    await sleep(pause);
    fate = await recorder.fate();
  }
  return fate;
}

// MongoDB aborts a transaction at an election or a write conflict, and its driver may then run the work again.
// The library never does, since pipes and guards have loaded things that a rollback leaves changed.
import { setTimeout as sleep } from 'node:timers/promises';
import type { CommitStatus } from '../engine/store.js';
import { misuse, refuse } from '../errors.js';
import { noteCommit } from './commit-status.js';
import { findSession, type MongoSession } from './mongo-session.js';

/** For a refusal where the call's own `retryAfter` is not known. */
export const RETRY_AFTER = 1000;

const NO_SUCH_TRANSACTION = 251;
/** The server is shutting down or stepping down, or is not the primary. */
const NO_PRIMARY = [91, 189, 10107, 11600, 11602, 13435, 13436];
/** Found after the work has returned. Enough for two elections in one call. */
const MAX_FOUND_ABORTS = 3;
/** Thrown by the work, in a row. The pauses between them add up to about three seconds. */
const MAX_THROWN_ABORTS = 10;
const FIRST_PAUSE = 6;
const LONGEST_PAUSE = 1500;

/** On an error after which the transaction is known not to have committed. */
const TRANSIENT = 'TransientTransactionError';
/** The driver's only label when it drops a silent connection. At a commit, that leaves the outcome unknown. */
const CONNECTION_DROPPED = 'PoolRequestedRetry';
const UNKNOWN_COMMIT = 'UnknownTransactionCommitResult';

const bySession = new WeakMap<MongoSession, Reruns>();

/** Undefined on other databases. The app's own `withTransaction` keeps one session for all its runs. */
export function rerunsOf(tx: unknown): Reruns | undefined {
  const session = findSession(tx);
  if (session && !bySession.has(session)) bySession.set(session, new Reruns());
  return session && bySession.get(session);
}

/**
 * The server reports a database error that the work has caught as it reports an election, so a driver
 * would run such work for two minutes. This ends the runs, by throwing an error that no driver retries.
 */
export class Reruns {
  private work?: 'running' | 'returned' | 'failed';
  private foundAborts = 0;
  private thrownAborts = 0;
  private maxThrownAborts = MAX_THROWN_ABORTS;
  private session?: MongoSession;
  private commitError: unknown;

  get hasCommitAborted(): boolean {
    return hasLabel(this.commitError, TRANSIENT);
  }

  /** Before each run in a transaction that the library has asked for. */
  admit(tx: unknown): void {
    const { commitError } = this;
    const session = (this.session = findSession(tx));
    if (!session) return;
    bySession.set(session, this);
    this.commitError = undefined;
    this.countAbort(commitError);
    // MikroORM aborts after a failed commit, and throws only the driver's complaint about that.
    const driver = Object.getPrototypeOf(session) as MongoSession;
    session.commitTransaction = async (...args): Promise<unknown> => {
      const { transaction } = session;
      const answer = await driver.commitTransaction.apply(session, args).catch((error: unknown) => {
        throw (this.commitError = error);
      });
      noteCommit(transaction);
      return answer;
    };
  }

  /** An abort that the work throws may come from a write beside one that has met a conflict, so it gets time. */
  async watch<T>(work: () => T | Promise<T>): Promise<T> {
    // A step or a nested call, whose error the work around it will throw.
    if (this.work === 'running') return work();
    this.work = 'running';
    try {
      const result = await work();
      this.work = 'returned';
      this.thrownAborts = 0;
      return result;
    } catch (error) {
      this.work = 'failed';
      this.thrownAborts = isAbort(error) ? (this.thrownAborts + 1) % this.maxThrownAborts : 0;
      if (isAbort(error)) {
        if (this.thrownAborts === 0) throw explainAbort(error);
        const pause = Math.min(FIRST_PAUSE * 2 ** (this.thrownAborts - 1), LONGEST_PAUSE);
        await sleep(pause * (0.5 + Math.random()));
      } else if (hasLabel(error, TRANSIENT)) {
        // After a conflict, more conflicts are the likelier cause.
        this.maxThrownAborts = 2 * MAX_THROWN_ABORTS;
      }
      throw error;
    }
  }

  /** For the error of a record's write or of a commit. Only work that has returned has swallowed anything. */
  countAbort(error: unknown): void {
    if (!isAbort(error) || this.work === 'running' || this.work === 'failed') return;
    if (++this.foundAborts % MAX_FOUND_ABORTS === 0) throw explainAbort(error);
  }

  /** What the caller gets for the error of `run`. `status` is absent if the work has failed, and `open` if there is no record. */
  answer(
    thrown: unknown,
    workError: unknown,
    status?: CommitStatus,
    retryAfter = RETRY_AFTER,
  ): unknown {
    // A transaction that is still open is an outer one, whose owner needs the driver's error.
    if (this.session?.inTransaction() !== false) return thrown;
    const isComplaint = (Object(thrown) as Error).name === 'MongoTransactionError';
    const error = isComplaint ? (this.commitError ?? workError ?? thrown) : thrown;
    if (!this.mayRetry(error, status)) return error;
    return refuse.storeUnavailable(retryAfter, isAbort(error) ? explainAbort(error) : error);
  }

  private mayRetry(error: unknown, status?: CommitStatus): boolean {
    if (hasLabel(error, UNKNOWN_COMMIT)) return status === 'rolled back';
    // If the store cannot say that nothing has committed, only the commit's own error can.
    return status === undefined || status === 'rolled back'
      ? hasLabel(error, TRANSIENT, CONNECTION_DROPPED) || isFailover(error)
      : error === this.commitError && hasLabel(error, TRANSIENT);
  }
}

function isAbort(error: unknown): boolean {
  return (Object(error) as { code?: unknown }).code === NO_SUCH_TRANSACTION;
}

/** The driver labels no error from a connection whose pool it has already cleared. */
function isFailover(error: unknown): boolean {
  const { name, code } = Object(error) as { name?: unknown; code?: number };
  return name === 'MongoNetworkError' || NO_PRIMARY.includes(code ?? 0);
}

function explainAbort(cause: unknown): Error {
  const message =
    'MongoDB aborted this transaction. If it always does, the work catches a database error, such as a duplicate ' +
    'key, or outlasts transactionLifetimeLimitSeconds. Let the error through, or avoid it with an upsert.';
  return Object.assign(misuse(message), { cause });
}

/** MikroORM's errors copy the fields of the driver's, and not its getters. */
function hasLabel(error: unknown, ...labels: string[]): boolean {
  const { errorLabels, errorLabelSet } = Object(error) as Record<string, Iterable<string>>;
  return Array.from(errorLabels ?? errorLabelSet ?? []).some((label) => labels.includes(label));
}

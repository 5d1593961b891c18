import type { Enclosure } from './enclosure.js';
import type { CommitStatus } from './store.js';

/** Writes the record of some work inside its transaction, and later says what became of that record. */
export interface Recorder<T> {
  /** Aborts when the work has lost its right to commit. */
  readonly signal: AbortSignal;
  /** For a refusal, in milliseconds. */
  readonly retryAfter: number;
  write(tx: unknown, result: T): Promise<void>;
  fate(): Promise<CommitStatus>;
}

export interface TransactionalWork<T> {
  run(tx: unknown): T | Promise<T>;
  /** Whether a result is a failure, which must not commit. */
  isFailure?(result: T): boolean | Promise<boolean>;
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

/** How the engine reaches the app's transactions. */
export interface Transactor {
  /** Whether `current` could ever find a transaction. */
  readonly mayFindTransactions: boolean;
  /** Looks among the app's providers for libraries that open transactions. */
  findLibraries(providers: unknown[]): void;
  /** The transaction that the caller is already in, if any. With `isDeclaredOnly`, only by the `current` option. */
  current(context: unknown, isDeclaredOnly?: boolean): unknown;
  /** The transaction of the protected work from which this call is made, if any. */
  enclosing(): unknown;
  watched(tx: unknown): WatchedTransaction | undefined;
  /** Runs work and records it in `tx`, which its caller commits. With no `tx`, it opens one and commits it. */
  transact<T>(tx: unknown, work: TransactionalWork<T>): Promise<T>;
}

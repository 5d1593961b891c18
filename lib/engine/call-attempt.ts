import type { Enclosure } from './enclosure.js';
import { hash, randomUUID } from 'node:crypto';
import { misuse } from '../errors.js';
import type { StepOptions } from './attempt.js';
import type { Call } from './call.js';
import type { Run } from './run.js';
import type { Steps } from './steps.js';
import type { TransactionLink } from './transaction-link.js';
import type { Recorder, Transactor, WatchedTransaction } from './transactor.js';
import type { RunningAttempt, TransactionRules } from './work.js';

/** What an attempt has when it holds a claim. */
export interface Protection {
  readonly run: Pick<Run, 'call' | 'takeover' | 'signal'>;
  readonly link: Pick<TransactionLink, 'write' | 'fate' | 'follow' | 'encloseIn'>;
  readonly steps: Pick<Steps, 'run' | 'runInTransaction'>;
}

/** What an attempt needs to take part in transactions. */
export interface Transacting {
  readonly transactor: Pick<Transactor, 'current' | 'enclosing' | 'watched' | 'transact'>;
  readonly rules: TransactionRules;
}

/** Its state is private, so that logging an attempt prints no store and no credential. */
export class CallAttempt implements RunningAttempt {
  readonly key: string | undefined;
  readonly takeover: boolean;
  readonly #transacting?: Transacting;
  readonly #protection?: Protection;
  #storeKey?: string;
  #idleSignal?: AbortSignal;
  #stepNames?: Set<string>;
  #tx: unknown;
  #isTransacting = false;
  /** The transaction in which this attempt's own record will be written. */
  #recordTx: unknown;

  constructor(call?: Call, transacting?: Transacting, protection?: Protection) {
    this.key = call?.key;
    this.takeover = protection?.run.takeover ?? false;
    this.#storeKey = call?.storeKey;
    this.#transacting = transacting;
    this.#protection = protection;
  }

  get signal(): AbortSignal {
    return this.#protection?.run.signal ?? (this.#idleSignal ??= new AbortController().signal);
  }

  get tx(): unknown {
    return this.#tx;
  }

  deriveKey(name: string): string {
    checkName('deriveKey', name);
    // With no key there is no retry to recognise, and two calls must not look alike downstream.
    this.#storeKey ??= randomUUID();
    return asUuid(hash('sha256', JSON.stringify([this.#storeKey, name]), 'hex'));
  }

  async step<T>(
    name: string,
    fn: (...tx: never[]) => T | Promise<T>,
    { type, transactional }: StepOptions = {},
  ): Promise<T> {
    checkName('step', name);
    this.#stepNames ??= new Set();
    if (this.#stepNames.has(name)) {
      throw misuse(
        `The step ${JSON.stringify(name)} was used twice in one attempt. Give each step its own name.`,
      );
    }
    this.#stepNames.add(name);

    const protection = this.#protection;
    // The innermost transaction, in case the work has opened one of its own.
    const tx = transactional === false ? undefined : (this.#current() ?? this.#tx);
    if (!transactional) {
      if (tx !== undefined && protection) {
        throw undeclared(`A step of ${protection.run.call.origin.process}`);
      }
      return protection ? this.#watch(protection.steps.run(name, fn, type)) : fn();
    }
    if (!this.#transacting) {
      throw misuse(
        `The step ${JSON.stringify(name)} is transactional, but its handler is not protected. ` +
          'Add @Idempotent() to it, and in a testing module import IdempotencyModule.forRoot().',
      );
    }
    const { transactor } = this.#transacting;
    const transact = (recorder?: Recorder<T>): Promise<T> =>
      transactor.transact(tx, { run: (given) => fn(given as never), recorder });
    if (!protection) return transact();
    const watched = tx === this.#recordTx ? undefined : transactor.watched(tx);
    return this.#watch(
      watched && !(await watched.canJoin(false))
        ? protection.steps.run(name, transact, type, watched.enclosure)
        : protection.steps.runInTransaction(name, transact, this.signal, type),
    );
  }

  async completeIn(tx: unknown, value: unknown): Promise<void> {
    if (!this.#protection || !this.#transacting) return;
    const { run, link } = this.#protection;
    const record = this.#transacting.rules.earlyRecordOf(value, run.call);
    await this.#watch(link.write(tx, record, { byHand: true }));
  }

  encloseIn(enclosure: Enclosure): void {
    this.#protection?.link.encloseIn(enclosure);
  }

  needsTransaction(): boolean {
    if (!this.#transacting || this.#isTransacting) return false;
    const { transactor, rules } = this.#transacting;
    const protection = this.#protection;
    // A call with a context is a request or a message of its own.
    const enclosing = rules.context === undefined ? transactor.enclosing() : undefined;
    // `transactional: false` says that the effect is elsewhere, so a rollback must not free its key.
    const current = transactor.current(rules.context, rules.transactional === false);
    this.#tx = current ?? (rules.transactional ? enclosing : undefined);
    // With no claim there is nothing to write in the caller's transaction.
    if (this.#tx !== undefined) return protection !== undefined;
    if (enclosing !== undefined && rules.transactional === undefined && protection) {
      throw undeclared(protection.run.call.origin.process);
    }
    return rules.transactional ?? false;
  }

  async transact<T>(operation: () => T | Promise<T>): Promise<T> {
    const { transactor, rules } = this.#transacting as Transacting;
    const joined = this.#tx;
    this.#isTransacting = true;
    const watched = this.#protection && transactor.watched(joined);
    if (watched) this.encloseIn(watched.enclosure);
    // `transactional` promises one commit for the work and its record, so it must join or be refused.
    if (!watched || rules.transactional) return this.#runAndRecord(operation);
    if (await watched.canJoin(true)) return this.#runAndRecord(operation, watched);
    return transactor.transact(joined, { run: () => operation() }).finally(() => {
      this.#isTransacting = false;
    });
  }

  /** If the work outlives `watched`, nothing is written in it, and its enclosure decides. */
  #runAndRecord<T>(operation: () => T | Promise<T>, watched?: WatchedTransaction): Promise<T> {
    const { transactor, rules } = this.#transacting as Transacting;
    const protection = this.#protection;
    const joined = this.#tx;
    const isOutlived = (): boolean => watched?.isOpen() === false;
    const work = transactor
      .transact(joined, {
        run: (tx) => {
          this.#tx = this.#recordTx = tx;
          // The app's `run` may try again, as after a serialization failure.
          this.#stepNames = undefined;
          return operation();
        },
        isFailure: (result) => rules.isFailure?.(result) ?? false,
        recorder: protection && {
          signal: this.signal,
          retryAfter: protection.run.call.policy.retryAfter,
          write: async (tx, result) => {
            if (isOutlived()) return;
            await protection.link.write(tx, rules.committedRecordOf(result, protection.run.call));
          },
          fate: () => protection.link.fate(),
        },
      })
      .finally(() => {
        this.#isTransacting = false;
        this.#tx = joined;
        this.#recordTx = undefined;
      });
    return protection?.link.follow(work, joined === undefined, isOutlived) ?? work;
  }

  #watch<T>(pending: Promise<T>): Promise<T> {
    const rules = this.#transacting?.rules;
    if (rules?.onAttemptError) pending.catch((error: unknown) => rules.onAttemptError?.(error));
    return pending;
  }

  #current(): unknown {
    return this.#transacting?.transactor.current(this.#transacting.rules.context);
  }
}

function undeclared(work: string): Error {
  return misuse(
    `${work} runs inside a transaction, and its record would outlive a rollback. Give it ` +
      '{ transactional: true } if it writes to the database, and { transactional: false } if its effect is elsewhere.',
  );
}

function checkName(method: string, name: unknown): void {
  if (typeof name !== 'string' || name === '') {
    throw misuse(`${method}() takes a name as its first argument, such as 'charge'.`);
  }
}

/** A version 8 UUID, because some providers take nothing longer or of another shape. */
function asUuid(hex: string): string {
  return hex.replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12}).*/, '$1-$2-8$3-8$4-$5');
}

import type { Lease } from '../engine/lease.js';
import { storeNameOf, type IdempotencyStore, type TransactionalStore } from '../engine/store.js';
import { misuse, refuse } from '../errors.js';
import type { TransactionOptions } from '../options/options.js';
import { deadline, settlesWithin } from '../time.js';
import { OtherDatabaseError } from './adapters/adapter.js';
import { Admission } from './admission.js';
import type { AmbientTransactions, TransactionBody } from './ambient.js';
import { probe } from './commit-status.js';
import { isElsewhere } from './rehearsal.js';

/** Claims are cheaper than transactions, so without a limit the queue for a connection could grow for ever. */
const BEGIN_LIMIT = 10_000;
/** An ORM may connect only at its first use, and a database that is down must not hold up the boot for long. */
const REHEARSAL_WAIT = 3000;

/** What an open transaction needs of the attempt whose record it is to hold. */
export interface KeyHolder {
  /** With it, the work loses its right to commit. */
  readonly lease: Lease;
  /** For a refusal, in milliseconds. */
  readonly retryAfter: number;
}

/** Opens a transaction by the app's `run`, by its transaction library, or else by the store. */
export class Opener {
  /** Set while transactions should wait for its verdict. */
  rehearsal?: Promise<unknown>;
  /** The server has said that what it opens is a transaction which the store can write in. */
  isProved = false;
  private readonly admission = new Admission();
  /** It stops the boot, or if it is found later, each transactional call. */
  private fault?: Error;

  constructor(
    private readonly store: IdempotencyStore,
    /** The store, if it can join a transaction. */
    private readonly joining: TransactionalStore | undefined,
    private readonly options: TransactionOptions,
    private readonly ambient: AmbientTransactions,
  ) {}

  async open(body: TransactionBody, lease?: Lease): Promise<unknown> {
    if (this.rehearsal) await this.rehearsal;
    if (this.fault) throw this.fault;
    return this.begin(body, lease);
  }

  /** For work that holds a key. */
  openForKey(body: TransactionBody, holder: KeyHolder): Promise<unknown> {
    let showLife = (): Promise<unknown> => Promise.resolve();
    let noteNextTry = (): void => undefined;
    const watched: TransactionBody = (tx) => {
      // If `run` tries again, that is sign enough.
      noteNextTry();
      const nextTry = new Promise<void>((resolve) => (noteNextTry = resolve));
      showLife = () => Promise.race([probe(tx), nextTry]);
      return body(tx).finally(() => (showLife = () => nextTry));
    };
    return this.watchOver(this.openInTime(watched, holder), holder, () => showLife());
  }

  /**
   * The app's pool may never notice that a connection has fallen silent, and the key's lease would be
   * renewed all the while. So after a failover, renewals wait until the transaction has shown that it lives.
   */
  watchOver<T>(
    work: Promise<T>,
    { lease }: KeyHolder,
    showLife: () => Promise<unknown>,
  ): Promise<T> {
    const check = (): void => lease.awaitSignOfLife(Promise.race([showLife(), work]));
    const listeners = this.joining?.onFailover?.add(check);
    return work.finally(() => listeners?.delete(check));
  }

  /** `isNeeded` says that some handler is transactional. Otherwise a library's transactions may be anywhere. */
  async rehearse(isNeeded: boolean, isClosed: () => boolean): Promise<Error | undefined> {
    const { joining: store, options } = this;
    const isTheApps = this.ambient.isInUse ? isNeeded : options.run !== undefined;
    if (!store || !isTheApps) return undefined;
    const open = (body: TransactionBody): Promise<unknown> =>
      this.begin((tx) => body(tx).then(() => (this.isProved = true)));
    const verdict = isElsewhere(store, open, isClosed).then((isSo) => {
      if (isSo) this.fault = new OtherDatabaseError();
    });
    await (this.rehearsal = settlesWithin(verdict, REHEARSAL_WAIT));
    this.rehearsal = undefined;
    return this.fault;
  }

  /** Refuses a transaction that waits too long for a connection. If it begins after all, `body` is not run. */
  private openInTime(body: TransactionBody, { lease, retryAfter }: KeyHolder): Promise<unknown> {
    let refusal: Error | undefined;
    let cancel = (): void => undefined;
    const refused = new Promise<never>((_resolve, reject) => {
      cancel = deadline(BEGIN_LIMIT, () => {
        const cause = new Error(
          `No transaction could begin within ${BEGIN_LIMIT} ms. ` +
            'If the pool has no free connection, enlarge it or shorten your transactions.',
        );
        reject((refusal = refuse.storeUnavailable(retryAfter, cause)));
      });
    });
    const bodyInTime: TransactionBody = (tx) => {
      cancel();
      return refusal ? refused : body(tx);
    };
    const open = (given: TransactionBody): Promise<unknown> =>
      refusal ? refused : Promise.race([this.open(given, lease), refused]);
    const ping = this.joining?.pingPooler;
    const opened = ping
      ? Promise.race([this.admission.run(lease.process, open, ping, bodyInTime), refused])
      : open(bodyInTime);
    return opened.finally(cancel);
  }

  private async begin(body: TransactionBody, lease?: Lease): Promise<unknown> {
    const { options, joining: store } = this;
    if (options.run) return options.run(body);
    if (!store) {
      throw misuse(
        `${storeNameOf(this.store)} cannot open a transaction. Use a store in your database, such as PostgresStore.`,
      );
    }
    // The app's writes go through its library, so a transaction of the store's own would not hold them.
    const [connection, ...others] = this.ambient.connections();
    if (!connection) return store.transaction(body, lease?.signal);
    if (connection.run && others.length === 0) return connection.run(body);
    throw misuse(
      "This work is transactional, and the app's transaction library has several connections or is bundled, " +
        "so it is not clear which connection to use. Set transactions.run to open a transaction in the store's database.",
    );
  }
}

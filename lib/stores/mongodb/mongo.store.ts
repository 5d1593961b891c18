import { succeeds } from '../../callbacks.js';
import type {
  Claim,
  ClaimResult,
  CommitStatus,
  IdempotencyStore,
  KeyState,
  RecordChange,
  StepStart,
  StoredKey,
  StoreEntry,
  StoreInfo,
  StoreWarning,
} from '../../engine/store.js';
import { refuse } from '../../errors.js';
import type { OutboxRow } from '../../follow-ups/outbox.js';
import { checkFields, rule, type Rules } from '../../options/check.js';
import { HIDDEN, IdempotencyConfigError } from '../../options/config.error.js';
import { OtherDatabaseError } from '../../transactions/adapters/adapter.js';
import { noteRecord, speaksSql } from '../../transactions/commit-status.js';
import { findSession } from '../../transactions/mongo-session.js';
import { rerunsOf, RETRY_AFTER } from '../../transactions/reruns.js';
import { answerClaim, inUse, KeyLockedError } from '../claim-rule.js';
import { commitId, Commits, Sessions, TRANSACTION_OPTIONS } from './transactions.js';
import { openCollection, type ClientSession, type Db } from './driver.js';
import {
  completedFields,
  joinedFields,
  Keys,
  runningFields,
  type FieldsWrite,
  type FoundKey,
} from './keys.js';
import { Listing } from './listing.js';
import { MongoOutbox } from './outbox.js';
import { MongoSchema } from './schema.js';

/** A `Db` of the MongoDB driver, as Mongoose's `connection.db` is. It is told by these members. */
export interface MongoDatabase {
  readonly databaseName: string;
  collection(name: string): object;
  command(command: object): Promise<unknown>;
}

/** Options of `MongoStore`. */
export interface MongoStoreOptions {
  /**
   * The collection's name. Services that share a database each need their own. Transactions save their
   * results in `name_commits`, and follow-ups go to `name_outbox`.
   * @default 'idempotency_records'
   */
  collection?: string;
}

/** A namespace has at most 235 bytes, of which the database's name may take 64. */
const MAX_NAME_BYTES = 160;

const RULES: Rules<MongoStoreOptions> = {
  collection: rule(
    (value) =>
      typeof value === 'string' &&
      /^(?!system\.)[^$.\0\s]+(\.[^$.\0\s]+)*$/.test(value) &&
      Buffer.byteLength(value) <= MAX_NAME_BYTES,
    `Write a name of at most ${MAX_NAME_BYTES} bytes, with no $ and no spaces, such as 'idempotency_records'.`,
  ),
};

/**
 * Keeps keys in MongoDB, and on a replica set can save a result in the same transaction as your own writes.
 *
 * - A result may take 15 MiB: for a larger one, a retry gets a 410.
 * - The store reads and writes by majority, so an election loses no key. Give your own transactions
 *   `w: 'majority'` too, or a failover can undo work whose caller has had its answer.
 * - The driver takes 40 seconds to drop connections that fall silent. To shorten that, add
 *   `connectTimeoutMS=5000&heartbeatFrequencyMS=2000` to the URL.
 * - The server's `transactionLifetimeLimitSeconds`, 60 by default, limits a transactional handler. A key can
 *   also stay in use that long if its process dies just before the commit.
 * - If the answer to a commit is lost, a call with no key gets the driver's error, and may have committed.
 * - If your own `withTransaction` retries a call, its key can be in use for up to a second. Use
 *   `onConflict: 'wait'`.
 * - `forget()` without `ifState` does not wait for a transaction that may still commit, so a retry can repeat
 *   its work.
 *
 * @example
 * const store = new MongoStore(client.db('shop'));
 * await store.migrate();
 */
export class MongoStore implements IdempotencyStore {
  readonly info: StoreInfo;
  /** A document holds 16 MiB. */
  readonly maxRecordSize: number = 15 * 1024 * 1024;
  /** @internal */
  readonly outbox: MongoOutbox;
  private readonly db: Db;
  private readonly keys: Keys;
  private readonly commits: Commits;
  private readonly listing: Listing;
  private readonly sessions: Sessions;
  private readonly schema: MongoSchema;

  /**
   * Takes the driver's `client.db()`, Mongoose's `connection.db` once it has connected, or MikroORM's
   * `em.getConnection().getDb()`. The client stays open at shutdown.
   */
  constructor(db: MongoDatabase | undefined, options: MongoStoreOptions = {}) {
    this.db = requireDatabase(db);
    checkFields(RULES, options, { parent: 'MongoStore' });
    const { collection = 'idempotency_records' } = options;
    const commits = `${collection}_commits`;
    const outbox = `${collection}_outbox`;
    this.commits = new Commits(this.db, commits);
    this.keys = new Keys(openCollection(this.db, collection), this.commits);
    this.listing = new Listing(this.keys, this.commits);
    this.sessions = new Sessions(this.db, this.commits, commits);
    this.schema = new MongoSchema(this.db, collection, commits, outbox);
    this.outbox = new MongoOutbox(this.db, outbox, this.schema);
    this.info = { type: 'MongoStore', shared: true, atomic: true, prefix: collection };
  }

  /**
   * Creates the collections and their indexes if they are missing. Many instances may run it at once. It
   * throws if the collection for keys or for commits holds something else. If it cannot set up the outbox,
   * only follow-ups fail.
   */
  migrate(): Promise<void> {
    return this.schema.migrate();
  }

  async claim(key: string, claim: Claim): Promise<ClaimResult> {
    let seen: FoundKey | undefined;
    // The first try takes the key to be absent, so that a new key costs one write.
    for (;;) {
      const takeover = seen?.entry !== undefined;
      const write = { key, fields: runningFields(claim, takeover) };
      if (await this.put(write, seen)) return { state: 'acquired', takeover };
      seen = await this.keys.read({ key });
      const answer = answerClaim(seen, claim);
      if (answer) return answer;
      if (await this.mayStillCommit(seen)) return inUse(claim);
    }
  }

  async renew(key: string, claim: Claim): Promise<boolean> {
    if (await this.keys.renew({ key, claim })) return true;
    // A transactional step has its key only once its transaction has committed.
    const seen = await this.keys.read({ key });
    return seen?.token === claim.token && seen.entry?.state === 'completed';
  }

  async complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const fields = completedFields(claim, record);
    let seen: FoundKey | undefined;
    while (!(await this.keys.amend({ key, claim, record, fields }))) {
      const whole = { ...runningFields(claim, false), ...fields };
      if (await this.put({ key, record, fields: whole }, seen)) break;
      seen = await this.keys.read({ key });
      const isAnothers = seen !== undefined && seen.token !== claim.token;
      if (isAnothers && (seen?.entry || (await this.mayStillCommit(seen)))) return false;
    }
    return true;
  }

  async release(key: string, claim: Claim): Promise<void> {
    while (!(await this.keys.removeClaim({ key, claim }))) {
      const seen = await this.keys.read({ key });
      if (seen?.token !== claim.token || !seen.entry || seen.entry.state === 'completed') return;
      if (await this.mayStillCommit(seen)) throw new KeyLockedError();
      const abandoned = runningFields({ ...claim, token: '', lease: 0 }, true);
      const isReleased = seen.takeover
        ? await this.keys.replace({ key, seen, fields: abandoned })
        : await this.keys.remove(seen);
      if (isReleased) return;
    }
  }

  async get(key: string): Promise<StoreEntry | undefined> {
    return (await this.keys.read({ key }))?.entry;
  }

  async delete(key: string): Promise<boolean> {
    for (;;) {
      const seen = await this.keys.read({ key });
      if (!seen) return false;
      if (!(await this.keys.remove(seen))) continue;
      await this.commits.remove(seen.commitId);
      return seen.entry !== undefined;
    }
  }

  async deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    for (;;) {
      const seen = await this.keys.read({ key });
      if (seen?.entry?.state !== state || (token ?? seen.token) !== seen.token) return false;
      if (await this.mayStillCommit(seen)) return false;
      if (!(await this.keys.remove(seen))) continue;
      if (state === 'completed') await this.commits.remove(seen.commitId);
      return true;
    }
  }

  async replaceRecord(key: string, old: Buffer, change: RecordChange): Promise<boolean> {
    for (;;) {
      const seen = await this.keys.read({ key });
      if (seen?.entry?.state !== 'completed' || !seen.entry.record.equals(old)) return false;
      if (await this.mayStillCommit(seen)) return false;
      const hasCommit = await this.commits.isCommitted({ key: seen.commitId });
      const outcome = hasCommit
        ? await this.replaceBothCopies(seen, change)
        : await this.keys.replaceRecord(seen, change);
      if (outcome) return outcome !== 'held';
    }
  }

  timeLeft(key: string): Promise<number | undefined> {
    return this.listing.timeLeft(key);
  }

  list(prefix: string): AsyncIterable<readonly StoredKey[]> {
    return this.listing.pages(prefix);
  }

  /** @internal */
  completeIn(
    session: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows: readonly OutboxRow[] = [],
  ): Promise<boolean> {
    return this.writeIn(session, key, claim, record, rows, () =>
      this.keys.amend({ key, claim, fields: joinedFields(claim) }),
    );
  }

  /** @internal */
  insertIn(
    session: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows: readonly OutboxRow[] = [],
  ): Promise<boolean> {
    const fields = { ...runningFields(claim, false), ...joinedFields(claim), claimed: false };
    return this.writeIn(session, key, claim, record, rows, async () => {
      for (;;) {
        const seen = await this.keys.read({ key });
        if (seen?.entry?.state === 'completed') return false;
        if (seen?.token !== claim.token && (await this.mayStillCommit(seen))) return false;
        if (await this.put({ key, fields }, seen)) return true;
      }
    });
  }

  /** @internal One command cannot write two collections, so it leaves the row. */
  startStep({ slot, key, claim }: StepStart): Promise<number> {
    const indexed = {
      ...runningFields(slot.claim, false),
      ...completedFields(slot.claim, slot.record),
    };
    const writes = [
      { key: slot.key, fields: indexed },
      { key, fields: runningFields(claim, false) },
    ];
    return this.keys.createInOrder({ key, writes });
  }

  /** @internal */
  async commitStatus(key: string, claim: Claim): Promise<CommitStatus> {
    const id = commitId(key, claim.token);
    if (await this.commits.isCommitted({ key: id })) return 'committed';
    if (!(await this.commits.isRolledBack(id))) return 'open';
    return (await this.keys.read({ key }))?.token === claim.token ? 'rolled back' : 'lost';
  }

  /** @internal */
  async checkTransaction(tx: unknown): Promise<void> {
    if (await speaksSql(tx)) throw new OtherDatabaseError();
    await this.sessions.verify(tx);
  }

  /** @internal */
  canJoin(session: unknown): Promise<boolean> {
    return succeeds(this.sessions.verify(session));
  }

  /** @internal */
  async abortTransaction(tx: unknown): Promise<void> {
    await this.commits.abort(findSession(tx) as ClientSession);
  }

  /**
   * Runs `work` with a session, by the driver's `withTransaction`. Pass `{ session }` to each operation.
   * After an election or a write conflict the driver calls `work` again, for up to two minutes. So, under
   * Mongoose too:
   *
   * - Put effects outside the database in a step with `transactional: false`, so that they are not repeated.
   * - Do not catch a database error, which aborts the transaction anyway. Use an upsert.
   *
   * MikroORM's `em.transactional()` does not try again, so its caller gets a 503. Do not add a loop, since a
   * rollback does not undo changes to entities. TypeORM has no transactions on MongoDB, so pass this session
   * to `insertOne()` or `updateOne()`. Its `save()` takes none, and writes outside the transaction.
   */
  async transaction<T>(work: (session: unknown) => Promise<T>): Promise<T> {
    await this.sessions.verifyServer(this.db);
    const session = this.db.client.startSession();
    try {
      const run = (): Promise<T> => work(session);
      return await session.withTransaction(run, TRANSACTION_OPTIONS);
    } finally {
      await session.endSession();
    }
  }

  /** Warns if the collections have not been set up, are someone else's, or may not be used. */
  async check(): Promise<StoreWarning[]> {
    return (await this.schema.findFaults()).map((message) => ({ message }));
  }

  /** Writes a whole document, unless the key has changed since `seen` was read. After false, read it again. */
  private put(write: FieldsWrite, seen: FoundKey | undefined): Promise<boolean> {
    return seen ? this.keys.replace({ ...write, seen }) : this.keys.create(write);
  }

  /**
   * The record is written first, and `join` then says so in the key's document, outside the transaction.
   * So whoever wants the key either gets it before `join`, which then fails, or finds the record held.
   */
  private async writeIn(
    tx: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows: readonly OutboxRow[],
    join: () => Promise<boolean>,
  ): Promise<boolean> {
    const session = await this.sessions.verify(tx);
    try {
      await this.commits.writeIn(session, commitId(key, claim.token), record, claim.ttl);
      noteRecord(claim, findSession(session)?.transaction);
      if (rows.length > 0) {
        await this.outbox.insertIn(session, this.commits.databaseFor(session), rows);
      }
    } catch (error) {
      // A network error leaves the transaction open. The session stays usable, for `withTransaction` to retry.
      const isAborted = await this.commits.abort(session);
      if (!isAborted && rows.length > 0) {
        // Otherwise an app that swallows the error could commit the record without its rows.
        await session.endSession();
        throw refuse.storeUnavailable(RETRY_AFTER, error);
      }
      // The app's own `withTransaction` may be around this, and would go on for two minutes.
      rerunsOf(session)?.countAbort(error);
      throw error;
    }
    let isJoined = false;
    try {
      return (isJoined = await join());
    } catch (error) {
      throw refuse.storeUnavailable(RETRY_AFTER, error);
    } finally {
      if (!isJoined) await this.sessions.refuse(session);
    }
  }

  /**
   * The commit is overwritten and not removed, since `commitStatus` looks for it, and so does a read that has
   * seen the key's old document. False if the key has changed, and `held` if another transaction has the commit.
   */
  private async replaceBothCopies(seen: FoundKey, change: RecordChange): Promise<boolean | 'held'> {
    let outcome: boolean | 'held' = false;
    await this.transaction(async (tx) => {
      const session = tx as ClientSession;
      outcome = await this.keys.replaceRecord(seen, change, session);
      if (!outcome) return;
      if (
        await this.commits.replaceIn(session, seen.commitId, seen.committedUntil, change.record)
      ) {
        return;
      }
      outcome = 'held';
      await session.abortTransaction();
    });
    return outcome;
  }

  private async mayStillCommit(seen: FoundKey | undefined): Promise<boolean> {
    return (
      seen?.awaitedCommit !== undefined && !(await this.commits.isRolledBack(seen.awaitedCommit))
    );
  }
}

function requireDatabase(db: MongoDatabase | undefined): Db {
  if (typeof db?.databaseName === 'string' && typeof db.command === 'function') return db as Db;
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'MongoStore.db',
    value: typeof db === 'string' ? HIDDEN : db,
    fix: "Pass the driver's client.db(), or Mongoose's connection.db once it has connected.",
  });
}

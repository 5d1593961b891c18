import type {
  Claim,
  ClaimResult,
  CommitStatus,
  StoredKey,
  StoreEntry,
  StoreInfo,
  StoreWarning,
  TransactionalStore,
} from '../../engine/store.js';
import { check, Rule } from '../../options/check.js';
import { HIDDEN, IdempotencyConfigError } from '../../options/config.error.js';
import { Batcher } from '../batcher.js';
import { commitId, Commits, TRANSACTION_OPTIONS } from './commits.js';
import { CODE, hasCode, isGeneral, openCollection, type ClientSession, type Db } from './driver.js';
import { completed, joined, Keys, running } from './keys.js';
import { answerTo, isHeldBy, stateOf, type KeyState } from './key-state.js';
import { Listing } from './listing.js';
import { Schema } from './schema.js';
import { Sessions } from './sessions.js';

/** A `Db` of the MongoDB driver, as Mongoose's `connection.db` is. It is told by these members. */
export interface MongoDatabase {
  readonly databaseName: string;
  collection(name: string): object;
  command(command: object): Promise<unknown>;
}

/** Options of `MongoStore`. */
export interface MongoStoreOptions {
  /**
   * The collection's name. Services that share a database each need their own.
   * @default 'idempotency_records'
   */
  collection?: string;
}

/** A namespace has at most 235 bytes, of which the database's name may take 64. */
const MAX_NAME_BYTES = 160;

class OptionsSchema {
  @Rule(
    (value) =>
      (typeof value !== 'string' ||
        !/^(?!system\.)[^$.\0\s]+(\.[^$.\0\s]+)*$/.test(value) ||
        Buffer.byteLength(value) > MAX_NAME_BYTES) &&
      `Write a name of at most ${MAX_NAME_BYTES} bytes, with no $ and no spaces, such as 'idempotency_records'.`,
  )
  collection: unknown;
}

interface Bid {
  readonly key: string;
  readonly claim: Claim;
}

/**
 * Keeps keys in MongoDB, and can record inside the app's transactions.
 *
 * @example
 * const store = new MongoStore(client.db('shop'));
 * await store.migrate();
 */
export class MongoStore implements TransactionalStore {
  readonly info: StoreInfo;
  /** A document holds 16 MiB. */
  readonly maxRecordSize: number = 15 * 1024 * 1024;
  private readonly db: Db;
  private readonly keys: Keys;
  private readonly commits: Commits;
  private readonly listing: Listing;
  private readonly sessions: Sessions;
  private readonly schema: Schema;
  private readonly claims = new Batcher<Bid, ClaimResult>({
    together: (bids) => this.claimTogether(bids),
    alone: (bid) => this.claimAlone(bid),
    isGeneral,
  });

  /** The app's client stays open at shutdown. */
  constructor(db: MongoDatabase | undefined, options: MongoStoreOptions = {}) {
    this.db = databaseOf(db);
    check(OptionsSchema, options, { parent: 'MongoStore' });
    const { collection = 'idempotency_records' } = options;
    const commits = `${collection}_commits`;
    this.keys = new Keys(openCollection(this.db, collection));
    this.commits = new Commits(this.db, commits);
    this.listing = new Listing(this.keys, this.commits);
    this.sessions = new Sessions(this.db, this.commits, commits);
    this.schema = new Schema(this.db, collection, commits);
    this.info = { type: 'MongoStore', shared: true, atomic: true, prefix: collection };
  }

  /** Creates the collections and their TTL indexes if they are missing. Many instances may run it at once. */
  migrate(): Promise<void> {
    return this.schema.migrate();
  }

  claim(key: string, claim: Claim): Promise<ClaimResult> {
    return this.claims.add({ key, claim });
  }

  renew(key: string, claim: Claim): Promise<boolean> {
    return this.keys.renew(key, claim);
  }

  async complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const fields = completed(claim, record);
    while (!(await this.keys.amend(key, claim, fields))) {
      const state = await this.read(key);
      if (state.entry || (await this.mayStillCommit(state))) return false;
      const whole = { ...running(claim, false), ...fields };
      if (await this.keys.replace(key, state.document, whole)) break;
    }
    return true;
  }

  async release(key: string, claim: Claim): Promise<void> {
    while (!(await this.keys.removeClaim(key, claim))) {
      const state = await this.read(key);
      const { document, entry } = state;
      if (!isHeldBy(document, claim) || !entry || entry.state === 'completed') return;
      // The engine tries again.
      if (await this.mayStillCommit(state)) throw new Error("The key's transaction is still open.");
      const abandoned = running({ ...claim, token: '', lease: 0 }, true);
      const isReleased = document.takeover
        ? await this.keys.replace(key, document, abandoned)
        : await this.keys.remove(document);
      if (isReleased) return;
    }
  }

  async get(key: string): Promise<StoreEntry | undefined> {
    return (await this.read(key)).entry;
  }

  async delete(key: string): Promise<boolean> {
    for (;;) {
      const { document, entry } = await this.read(key);
      if (!document) return false;
      if (!(await this.keys.remove(document))) continue;
      await this.commits.remove(commitId(key, document.token));
      return entry !== undefined;
    }
  }

  async deleteIf(key: string, state: StoredKey['state'], token?: string): Promise<boolean> {
    for (;;) {
      const found = await this.read(key);
      const { document, entry } = found;
      if (!document || entry?.state !== state) return false;
      if (token !== undefined && document.token.toString() !== token) return false;
      if (await this.mayStillCommit(found)) return false;
      if (!(await this.keys.remove(document))) continue;
      if (state === 'completed') await this.commits.remove(commitId(key, document.token));
      return true;
    }
  }

  timeLeft(key: string): Promise<number | undefined> {
    return this.listing.timeLeft(key);
  }

  list(prefix: string): AsyncIterable<readonly StoredKey[]> {
    return this.listing.pages(prefix);
  }

  completeIn(session: unknown, key: string, claim: Claim, record: Buffer): Promise<boolean> {
    return this.writeIn(session, key, claim, record, () =>
      this.keys.amend(key, claim, joined(claim)),
    );
  }

  insertIn(session: unknown, key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const fields = { ...running(claim, false), ...joined(claim), claimed: false };
    return this.writeIn(session, key, claim, record, async () => {
      for (;;) {
        const state = await this.read(key);
        if (state.entry?.state === 'completed') return false;
        if (!isHeldBy(state.document, claim) && (await this.mayStillCommit(state))) return false;
        if (await this.keys.replace(key, state.document, fields)) return true;
      }
    });
  }

  async commitStatus(key: string, claim: Claim): Promise<CommitStatus> {
    const id = commitId(key, claim.token);
    if ((await this.commits.read([id])).has(id)) return 'committed';
    if (!(await this.commits.isRolledBack(id))) return 'open';
    return isHeldBy((await this.read(key)).document, claim) ? 'rolled back' : 'lost';
  }

  async checkTransaction(session: unknown): Promise<void> {
    await this.sessions.verify(session);
  }

  canJoin(session: unknown): Promise<boolean> {
    return this.sessions.verify(session).then(
      () => true,
      () => false,
    );
  }

  async abortTransaction(session: unknown): Promise<void> {
    await this.commits.abort(session as ClientSession);
  }

  /** Runs `work` with a session, by the driver's `withTransaction`, which may call it more than once. */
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
    return (await this.schema.check()).map((message) => ({ message }));
  }

  /** New keys take one write, and duplicates one read more. */
  private async claimTogether(bids: Bid[]): Promise<(ClaimResult | undefined)[]> {
    const isNew = await this.keys.create(
      bids.map(({ key, claim }) => ({ key, fields: running(claim, false) })),
    );
    const known = bids.filter((_, index) => !isNew[index]).map(({ key }) => key);
    const states = known.length > 0 ? await this.readAll(known) : undefined;
    return bids.map(({ key, claim }, index) =>
      isNew[index]
        ? { state: 'acquired', takeover: false }
        : answerTo(claim, states?.get(key) ?? {}),
    );
  }

  private async claimAlone({ key, claim }: Bid): Promise<ClaimResult> {
    for (;;) {
      const state = await this.read(key);
      const answer = answerTo(claim, state);
      if (answer) return answer;
      if (await this.mayStillCommit(state)) {
        return { state: 'running', fingerprint: claim.fingerprint };
      }
      const takeover = state.entry !== undefined;
      if (await this.keys.replace(key, state.document, running(claim, takeover))) {
        return { state: 'acquired', takeover };
      }
    }
  }

  /**
   * The record is written first, and `join` then says so in the key's document, outside the transaction.
   * So whoever wants the key either gets it before `join`, which then fails, or finds the record held.
   */
  private async writeIn(
    tx: unknown,
    key: string,
    { token, ttl }: Claim,
    record: Buffer,
    join: () => Promise<boolean>,
  ): Promise<boolean> {
    const session = await this.sessions.verify(tx);
    try {
      await this.commits.writeIn(session, commitId(key, token), record, ttl);
    } catch (error) {
      // A network error leaves the transaction open. The session stays usable, for `withTransaction` to retry.
      await this.commits.abort(session);
      if (!hasCode(error, CODE.noSuchTransaction)) throw error;
      // Not the server's error, at which `withTransaction` would run the work again for two minutes.
      throw new Error(
        'The transaction had ended before its record was written, as it does when the work catches a database error.',
        { cause: error },
      );
    }
    let isJoined = false;
    try {
      return (isJoined = await join());
    } finally {
      if (!isJoined) await this.sessions.refuse(session);
    }
  }

  private async mayStillCommit({ awaitedCommit }: KeyState): Promise<boolean> {
    return awaitedCommit !== undefined && !(await this.commits.isRolledBack(awaitedCommit));
  }

  private async read(key: string): Promise<KeyState> {
    return (await this.readAll([key])).get(key) ?? {};
  }

  private async readAll(keys: string[]): Promise<Map<string, KeyState>> {
    const documents = [...(await this.keys.read(keys))];
    const commits = await this.commits.read(
      documents.flatMap(([key, { joined, token }]) => (joined ? [commitId(key, token)] : [])),
    );
    return new Map(
      documents.map(([key, document]) => [
        key,
        stateOf(document, commits.get(commitId(key, document.token))),
      ]),
    );
  }
}

function databaseOf(db: MongoDatabase | undefined): Db {
  if (typeof db?.databaseName === 'string' && typeof db.command === 'function') return db as Db;
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'MongoStore.db',
    value: typeof db === 'string' ? HIDDEN : db,
    fix: "Pass the driver's client.db(), or Mongoose's connection.db once it has connected.",
  });
}

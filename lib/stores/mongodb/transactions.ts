import { randomBytes } from 'node:crypto';
import { misuse } from '../../errors.js';
import { OtherDatabaseError } from '../../transactions/adapters/adapter.js';
import { findSession, refuseFakeTransaction } from '../../transactions/mongo-session.js';
import { batched, type BatchItem } from '../batcher.js';
import {
  CODE,
  hasCode,
  hasPassed,
  isOutage,
  later,
  openCollection,
  throwWithoutDocument,
  timeUntil,
  type BinaryIdDocument,
  type ClientSession,
  type Collection,
  type Db,
  type Document,
  type TransactionOptions,
} from './driver.js';
import { migrateAdvice } from './schema.js';

export const TRANSACTION_OPTIONS: TransactionOptions = {
  readPreference: 'primary',
  readConcern: { level: 'snapshot' },
  writeConcern: { w: 'majority' },
};

export interface Commit {
  readonly _id: Buffer;
  readonly record: Buffer;
  readonly expiresAt: Date;
  readonly expired: boolean;
}

export function commitId(key: Buffer | string, token: Buffer | string): string {
  return `${key.toString()} ${token.toString()}`;
}

/**
 * The records that transactions write, one for each key and token. In the key's own document they
 * would conflict with renewals, block duplicates, and fail in a transaction that is older than the claim.
 */
export class Commits {
  /** `key` is a commit's id. */
  readonly isCommitted = batched(
    async (items: BatchItem[]) => {
      const found = await this.timesLeft(items.map(({ key }) => key));
      return items.map(({ key }) => found.has(key));
    },
    { isOutage },
  );
  private readonly collection: Collection<BinaryIdDocument>;

  constructor(
    private readonly db: Db,
    private readonly name: string,
  ) {
    this.collection = openCollection(db, name);
  }

  async read(ids: string[]): Promise<Map<string, Commit>> {
    const projection = { record: 1, expiresAt: 1, expired: hasPassed('expiresAt') };
    const commits = await this.find<Commit>(ids, projection);
    return new Map(commits.map((commit) => [commit._id.toString(), commit]));
  }

  /** The milliseconds that each committed record has left. */
  async timesLeft(ids: string[]): Promise<Map<string, number>> {
    const commits = await this.find<BinaryIdDocument & { timeLeft: number }>(ids, {
      timeLeft: timeUntil('expiresAt'),
    });
    return new Map(commits.map(({ _id, timeLeft }) => [_id.toString(), timeLeft]));
  }

  async remove(id: string): Promise<void> {
    await this.collection.deleteOne({ _id: Buffer.from(id) });
  }

  async writeIn(session: ClientSession, id: string, record: Buffer, ttl: number): Promise<void> {
    const update = [{ $set: { record, expiresAt: later(ttl) } }];
    await this.collectionFor(session)
      .updateOne({ _id: Buffer.from(id) }, update, { upsert: true, session })
      .catch(throwWithoutDocument);
  }

  /** False if another transaction holds the commit, or has written it since it had that `expiresAt`. */
  async replaceIn(
    session: ClientSession,
    id: string,
    expiresAt: Date | undefined,
    record: Buffer,
  ): Promise<boolean> {
    try {
      const filter = { _id: Buffer.from(id), expiresAt };
      const result = await this.collection.updateOne(filter, { $set: { record } }, { session });
      return result.matchedCount === 1;
    } catch (error) {
      return hasCode(error, CODE.writeConflict) ? false : throwWithoutDocument(error);
    }
  }

  /**
   * Whether no transaction holds this record or has committed it. A plain write would wait for the
   * holder, whereas one in a transaction fails at once.
   */
  async isRolledBack(id: string): Promise<boolean> {
    const session = this.db.client.startSession();
    try {
      session.startTransaction(TRANSACTION_OPTIONS);
      await this.collection.insertOne({ _id: Buffer.from(id) }, { session });
      return true;
    } catch (error) {
      if (hasCode(error, CODE.writeConflict, CODE.duplicateKey)) return false;
      throw error;
    } finally {
      await session.endSession();
    }
  }

  /**
   * Makes the server abort the transaction, by a write that fails, and says whether it has. After the
   * driver's own `abortTransaction()`, the session's further writes would each commit by themselves.
   */
  async abort(session: ClientSession): Promise<boolean> {
    if (!session.inTransaction()) return true;
    // It expires, in case the transaction ends first and the write lands outside it.
    const document = { _id: randomBytes(16), expiresAt: new Date(0) };
    return this.collectionFor(session)
      .insertMany([document, document], { session })
      .then(
        () => false,
        (error) => hasCode(error, CODE.duplicateKey, CODE.noSuchTransaction),
      );
  }

  /** The driver takes a session only on the client that started it, which need not be the store's. */
  databaseFor(session: ClientSession): Db {
    return (session as ClientSession & Pick<Db, 'client'>).client.db(this.db.databaseName);
  }

  private async find<T extends BinaryIdDocument>(
    ids: string[],
    projection: Document,
  ): Promise<T[]> {
    if (ids.length === 0) return [];
    const filter = { _id: { $in: ids.map((id) => Buffer.from(id)) } };
    return this.collection.find<T>(filter, { projection, batchSize: ids.length + 1 }).toArray();
  }

  private collectionFor(session: ClientSession): Collection<BinaryIdDocument> {
    return openCollection(this.databaseFor(session), this.name);
  }
}

/** Decides which of the app's sessions the store may write in, and stops those that must not commit. */
export class Sessions {
  private readonly verifiedClients = new WeakSet<object>();
  private readonly refused = new WeakSet<ClientSession>();

  constructor(
    private readonly db: Db,
    private readonly commits: Commits,
    private readonly commitsName: string,
  ) {}

  async verify(tx: unknown): Promise<ClientSession> {
    refuseFakeTransaction(tx);
    const session = findSession(tx) as ClientSession | undefined;
    // Outside a transaction the record would commit by itself, whatever became of the work.
    if (!session?.inTransaction()) {
      throw misuse(
        'Saving the result needs an open transaction, and this is not one. Pass on what ' +
          "withTransaction(), Mongoose's connection.transaction() or MikroORM's em.transactional() " +
          'gives its callback, or a session that has run startTransaction().',
      );
    }
    await this.verifyServer(this.commits.databaseFor(session));
    return session;
  }

  /** Once for each client. */
  async verifyServer(theirs: Db): Promise<void> {
    if (!theirs.client) throw misuse('Transactions need the mongodb driver 5.6 or later.');
    if (this.verifiedClients.has(theirs.client)) return;
    const hello = await this.db.command({ hello: 1 });
    if (hello.setName === undefined && hello.msg !== 'isdbgrid') {
      throw misuse(
        'This MongoDB server is standalone, and so has no transactions. Run it as a replica set: one member is enough.',
      );
    }
    // If a transaction had to create the collection, no other could see that it holds a record there.
    const uuid = await this.readCollectionId(this.db);
    if (uuid === undefined) throw misuse(migrateAdvice(this.commitsName));
    if (uuid !== (await this.readCollectionId(theirs))) throw new OtherDatabaseError();
    this.verifiedClients.add(theirs.client);
  }

  /** Makes sure that the session's transaction cannot commit, even if the app swallows the error. */
  async refuse(session: ClientSession): Promise<void> {
    const isAborted = await this.commits.abort(session);
    // `withTransaction` answers a failed commit by calling its work again, for two minutes.
    if (!isAborted || this.refused.has(session)) await session.endSession();
    this.refused.add(session);
  }

  private async readCollectionId(db: Db): Promise<string | undefined> {
    const [found] = await db
      .listCollections(
        { name: this.commitsName },
        { nameOnly: false, readPreference: 'primary', raw: false, promoteBuffers: false },
      )
      .toArray();
    return found?.info?.uuid?.toString('hex');
  }
}

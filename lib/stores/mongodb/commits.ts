import { randomBytes } from 'node:crypto';
import {
  CODE,
  hasCode,
  hasPassed,
  later,
  openCollection,
  throwWithoutDocument,
  TIME_LEFT,
  type Identified,
  type ClientSession,
  type Collection,
  type Db,
  type Document,
  type TransactionOptions,
} from './driver.js';

export const TRANSACTION_OPTIONS: TransactionOptions = {
  readPreference: 'primary',
  readConcern: { level: 'snapshot' },
  writeConcern: { w: 'majority' },
};

export interface Commit {
  readonly _id: Buffer;
  readonly record: Buffer;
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
  private readonly collection: Collection<Identified>;

  constructor(
    private readonly db: Db,
    private readonly name: string,
  ) {
    this.collection = openCollection(db, name);
  }

  async read(ids: string[]): Promise<Map<string, Commit>> {
    const commits = await this.find<Commit>(ids, { record: 1, expired: hasPassed('expiresAt') });
    return new Map(commits.map((commit) => [commit._id.toString(), commit]));
  }

  /** The milliseconds that each committed record has left. */
  async timesLeft(ids: string[]): Promise<Map<string, number>> {
    const commits = await this.find<Identified & { timeLeft: number }>(ids, {
      timeLeft: TIME_LEFT,
    });
    return new Map(commits.map(({ _id, timeLeft }) => [_id.toString(), timeLeft]));
  }

  async remove(id: string): Promise<void> {
    await this.collection.deleteOne({ _id: Buffer.from(id) });
  }

  async writeIn(session: ClientSession, id: string, record: Buffer, ttl: number): Promise<void> {
    const update = [{ $set: { record, expiresAt: later(ttl) } }];
    await this.reachedBy(session)
      .updateOne({ _id: Buffer.from(id) }, update, { upsert: true, session })
      .catch(throwWithoutDocument);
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
    return this.reachedBy(session)
      .insertMany([document, document], { session })
      .then(
        () => false,
        (error) => hasCode(error, CODE.duplicateKey),
      );
  }

  /** The driver takes a session only on the client that started it, which need not be the store's. */
  databaseOf(session: ClientSession): Db {
    return (session as ClientSession & Pick<Db, 'client'>).client.db(this.db.databaseName);
  }

  private async find<T extends Identified>(ids: string[], projection: Document): Promise<T[]> {
    if (ids.length === 0) return [];
    const filter = { _id: { $in: ids.map((id) => Buffer.from(id)) } };
    return this.collection.find<T>(filter, { projection, batchSize: ids.length + 1 }).toArray();
  }

  private reachedBy(session: ClientSession): Collection<Identified> {
    return openCollection(this.databaseOf(session), this.name);
  }
}

import { misuse } from '../../errors.js';
import type { Commits } from './commits.js';
import type { ClientSession, Db } from './driver.js';
import { notMigrated } from './schema.js';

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
    const session = tx as ClientSession;
    // Outside a transaction the record would commit by itself, whatever became of the work.
    if (typeof session?.inTransaction !== 'function' || !session.inTransaction()) {
      throw misuse(
        'The record needs an open transaction. Pass on the session that withTransaction() or ' +
          "Mongoose's connection.transaction() gives its callback, or one that has run startTransaction().",
      );
    }
    await this.verifyServer(this.commits.databaseOf(session));
    return session;
  }

  /** Once for each client. */
  async verifyServer(theirs: Db): Promise<void> {
    if (this.verifiedClients.has(theirs.client)) return;
    const hello = await this.db.command({ hello: 1 });
    if (hello.setName === undefined && hello.msg !== 'isdbgrid') {
      throw misuse(
        'This MongoDB server is standalone, and so has no transactions. Run it as a replica set: one member is enough.',
      );
    }
    // If a transaction had to create the collection, no other could see that it holds a record there.
    const uuid = await this.uuidIn(this.db);
    if (uuid === undefined) throw misuse(notMigrated(this.commitsName));
    if (uuid !== (await this.uuidIn(theirs))) {
      throw misuse('The session is on another MongoDB deployment than the MongoStore is.');
    }
    this.verifiedClients.add(theirs.client);
  }

  /** Makes sure that the session's transaction cannot commit, even if the app swallows the error. */
  async refuse(session: ClientSession): Promise<void> {
    const isAborted = await this.commits.abort(session);
    // `withTransaction` answers a failed commit by calling its work again, for two minutes.
    if (!isAborted || this.refused.has(session)) await session.endSession();
    this.refused.add(session);
  }

  private async uuidIn(db: Db): Promise<string | undefined> {
    const [found] = await db
      .listCollections(
        { name: this.commitsName },
        { nameOnly: false, readPreference: 'primary', raw: false, promoteBuffers: false },
      )
      .toArray();
    return found?.info?.uuid?.toString('hex');
  }
}

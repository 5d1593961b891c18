import { ERRNO, hasErrno, redact } from './errors.js';
import type { Pools } from './pools.js';
import { untraced } from './untraced.js';

/** A row's columns in order, as the server sent them. */
export type Cells = (Buffer | null)[];

/** Overrides whatever the app's pool does to statements and rows. */
const AS_SENT = {
  values: [],
  namedPlaceholders: false,
  nestTables: false,
  rowsAsArray: true,
  // `false` would give way to a function in the pool's settings.
  typeCast: (field: { buffer(): Buffer | null }): Buffer | null => field.buffer(),
};

/** Flags that the server sends with each answer. */
export const IN_TRANSACTION = 1;
export const AUTOCOMMIT = 2;

const RETRIES = 10;

/** Runs statements that each commit by themselves, so that no lock outlasts a round trip. */
export class Connection {
  constructor(private readonly pools: Pools) {}

  async read(sql: string): Promise<Cells[]> {
    const pool = await this.pools.forStore();
    return (await pastDeadlocks(() => pool.query({ ...AS_SENT, sql }))) as Cells[];
  }

  /** For a read that locks. Under REPEATABLE READ, the search for an absent key would lock the row after it. */
  async readCommitted(sql: string): Promise<Cells[]> {
    const client = await (await this.pools.forStore()).getConnection();
    try {
      return (await pastDeadlocks(async () => {
        await client.query('SET TRANSACTION ISOLATION LEVEL READ COMMITTED');
        return client.query({ ...AS_SENT, sql });
      })) as Cells[];
    } finally {
      client.release();
    }
  }

  /** Counts rows. Each UPDATE here changes every row that it finds, so FOUND_ROWS makes no difference. */
  async write(sql: string, { hasRecord = false } = {}): Promise<number> {
    const pool = await this.pools.forStore();
    for (let retries = 0; retries <= RETRIES; retries++) {
      const client = await pool.getConnection();
      let isCommitted = true;
      try {
        const send = (): Promise<unknown[]> => client.query({ ...AS_SENT, sql });
        const header = (await pastDeadlocks(hasRecord ? () => untraced(send) : send)) as Header;
        isCommitted = commitsAlone(header);
        if (isCommitted) return header.affectedRows;
      } catch (error) {
        // In a transaction's old snapshot, the caller would never see the row that was in its way.
        if (hasErrno(error, ERRNO.duplicateKey)) {
          isCommitted = commitsAlone((await client.query({ sql: 'DO 0' }))[0] as Header);
        }
        throw error;
      } finally {
        // The app has left this connection in a transaction, or with autocommit off. Closing it undoes the write.
        if (isCommitted) client.release();
        else client.destroy();
      }
    }
    throw new Error('MysqlStore needs connections with autocommit on, and no open transaction.');
  }
}

interface Header {
  readonly affectedRows: number;
  readonly serverStatus: number;
}

function commitsAlone({ serverStatus }: Header): boolean {
  return (serverStatus & (AUTOCOMMIT | IN_TRANSACTION)) === AUTOCOMMIT;
}

async function pastDeadlocks(query: () => Promise<readonly unknown[]>): Promise<unknown> {
  for (let retries = 0; ; retries++) {
    try {
      return (await query())[0];
    } catch (error) {
      // The statement was undone, and the one that it met has gone ahead.
      const isPassing = hasErrno(error, ERRNO.deadlock, ERRNO.rowTooNew);
      if (!isPassing || retries === RETRIES) throw redact(error);
    }
  }
}

import { codesOf, layersOf } from '../../transactions/error-layers.js';
import { redact } from '../../transactions/redact.js';
import type { SqlPools } from '../sql/pools.js';
import type { MysqlConnection, MysqlPool } from './pools.js';

export const ERRNO = {
  /** MariaDB's `innodb_snapshot_isolation`: the row is newer than the transaction. */
  rowTooNew: [1020],
  denied: [1044, 1045, 1142, 1143],
  duplicateKey: [1062],
  noTable: [1046, 1049, 1146],
  /** The user may log in, but this one table is missing or denied. */
  unusableTable: [1142, 1143, 1146],
  /** A timeout, which is also MariaDB's answer to NOWAIT, and MySQL's answer to it. */
  locked: [1205, 3572],
  deadlock: [1213],
  readOnly: [1290, 1792, 1836],
  insideTransaction: [1568],
  outOfRange: [1690],
} as const;

export function hasErrno(error: unknown, ...kinds: (readonly number[])[]): boolean {
  return codesOf(error).some((code) => kinds.flat().includes(Number(code)));
}

/** Whether an error would strike every key alike. mysql2 calls a lost connection `fatal`. */
export function isOutage(error: unknown): boolean {
  return (
    hasErrno(error, ERRNO.noTable, ERRNO.denied, ERRNO.readOnly) ||
    layersOf(error).some(({ fatal }) => fatal)
  );
}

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
export class MysqlStoreConnection {
  constructor(private readonly pools: SqlPools<MysqlPool>) {}

  async read(sql: string): Promise<Cells[]> {
    const pool = await this.pools.forStore();
    return (await retryDeadlocks(() => pool.query({ ...AS_SENT, sql }))) as Cells[];
  }

  /** For a read that locks. Under REPEATABLE READ, the search for an absent key would lock the row after it. */
  readCommitted(sql: string): Promise<Cells[]> {
    return this.onPrimary(
      (client) =>
        retryDeadlocks(async () => {
          await client.query('SET TRANSACTION ISOLATION LEVEL READ COMMITTED');
          return client.query({ ...AS_SENT, sql });
        }) as Promise<Cells[]>,
    );
  }

  /** Counts rows. Each UPDATE here changes every row that it finds, so FOUND_ROWS makes no difference. */
  async write(sql: string, { hasRecord = false } = {}): Promise<number> {
    for (let retries = 0; retries <= RETRIES; retries++) {
      const header = await this.onPrimary(async (client, keepIfCommitted) => {
        const send = (): Promise<unknown[]> => client.query({ ...AS_SENT, sql });
        try {
          return keepIfCommitted(await retryDeadlocks(hasRecord ? () => untraced(send) : send));
        } catch (error) {
          // In a transaction's old snapshot, the caller would never see the row that was in its way.
          if (hasErrno(error, ERRNO.duplicateKey)) {
            keepIfCommitted((await client.query({ sql: 'DO 0' }))[0]);
          }
          throw error;
        }
      });
      if (hasCommitted(header)) return header.affectedRows;
    }
    throw new Error(
      'MysqlStore needs connections with autocommit on, and no open transaction. Your pool keeps ' +
        'giving it others, so pass the store a URL, or a pool of its own with the default settings.',
    );
  }

  /** A server that refuses writes may have been demoted, and then a new connection finds its successor. */
  private async onPrimary<T>(
    use: (client: MysqlConnection, keepIfCommitted: (header: unknown) => Header) => Promise<T>,
    isSecondTry = false,
  ): Promise<T> {
    const client = await (await this.pools.forStore()).getConnection();
    let isUsable = true;
    try {
      return await use(client, (header) => {
        // The app has left this connection in a transaction, or with autocommit off. Closing it undoes the write.
        isUsable = hasCommitted(header as Header);
        return header as Header;
      });
    } catch (error) {
      if (!hasErrno(error, ERRNO.readOnly)) throw error;
      isUsable = false;
      if (isSecondTry) throw error;
      this.pools.retire();
    } finally {
      if (isUsable) client.release();
      else client.destroy();
    }
    return this.onPrimary(use, true);
  }
}

interface Header {
  readonly affectedRows: number;
  readonly serverStatus: number;
}

function hasCommitted({ serverStatus }: Header): boolean {
  return (serverStatus & (AUTOCOMMIT | IN_TRANSACTION)) === AUTOCOMMIT;
}

async function retryDeadlocks(query: () => Promise<readonly unknown[]>): Promise<unknown> {
  for (let retries = 0; ; retries++) {
    try {
      return (await query())[0];
    } catch (error) {
      // The statement was undone, and the one that it met has gone ahead.
      const isTransient = hasErrno(error, ERRNO.deadlock, ERRNO.rowTooNew);
      if (!isTransient || retries === RETRIES) throw redact(error);
    }
  }
}

/** What is used of OpenTelemetry's context manager. */
interface ContextManager {
  active(): { setValue(key: symbol, value: unknown): unknown };
  with<T>(context: unknown, action: () => T): T;
}

/** Where every copy of @opentelemetry/api 1.x finds what the SDK has registered. So nothing need be imported. */
const API = Symbol.for('opentelemetry.js.api.1');
/** The key that `suppressTracing` of @opentelemetry/core sets. */
const SUPPRESS_TRACING = Symbol.for('OpenTelemetry SDK Context Key SUPPRESS_TRACING');

/**
 * Sends a statement that holds a record, with no span. The mysql2 instrumentation copies a statement's text
 * into its span, and can fill in bound values too. `send` must open no connection, since that connection's
 * later callbacks would be untraced as well.
 */
export function untraced<T>(send: () => T): T {
  const manager = (globalThis as { [API]?: { context?: ContextManager } })[API]?.context;
  return manager ? manager.with(manager.active().setValue(SUPPRESS_TRACING, true), send) : send();
}

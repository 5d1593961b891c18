import { isIP, type Socket } from 'node:net';
import { promisify } from 'node:util';
import { HIDDEN, IdempotencyConfigError } from '../../options/config.error.js';
import { openPools, sharePool, type SqlPools } from '../sql/pools.js';
import { readTls } from '../sql/tls.js';
import type { Borrowed } from '../sql/transaction.js';
import { Watchdog, type Dialect, type Wire } from '../sql/watchdog.js';

/** A connection of a `mysql2/promise` pool. These are the members that are used. */
export interface MysqlConnection {
  query(sql: string): Promise<unknown>;
  query(options: { sql: string }): Promise<unknown[]>;
  on(event: 'error', listener: () => void): unknown;
  off(event: 'error', listener: () => void): unknown;
  release(): void;
  destroy(): void;
}

/** A pool from `mysql2/promise`. These are the members that are used. */
export interface MysqlPool {
  query(options: { sql: string }): Promise<unknown[]>;
  getConnection(): Promise<MysqlConnection>;
}

/** A pool from `mysql2`, with the callback API. */
export interface MysqlCallbackPool {
  promise(): MysqlPool;
}

/** What a connection of mysql2's callback API has, and its types leave out. */
interface CoreConnection {
  readonly stream: Socket;
  readonly threadId: number;
  readonly _command?: object | null;
  on(event: 'error', listener: () => void): unknown;
  promise(): MysqlConnection;
  end(): void;
}

/** The driver's own ten seconds would be the whole time that a failover may take to notice. */
const CONNECT_TIMEOUT = 5000;

const DIALECT: Dialect = {
  // The upper bits are the server's id and the time at which it started.
  identity: 'SELECT CONNECTION_ID() AS session, HEX(UUID_SHORT() >> 24) AS server',
  async listSessions(wire) {
    // Unlike a SELECT, a proxy does not send this to a replica.
    const sql = 'SHOW PROCESSLIST';
    const rows = await wire.select<Record<'Id' | 'Command' | 'Time' | 'Info', unknown>>(sql);
    return rows.map(({ Id, Command, Time, Info }) => ({
      id: Number(Id),
      isWorking: Command !== 'Sleep' && Info !== sql,
      statementAge: (Number(Time) - 1) * 1000,
      transactionAge: Infinity,
    }));
  },
  endSession: (id) => `KILL ${id}`,
};

/** Whatever the URL says of rows. */
const AS_OBJECTS = { rowsAsArray: false, nestTables: false };

const READ_ONLY = `SHOW VARIABLES WHERE Value <> 'OFF'
  AND Variable_name IN ('read_only', 'innodb_read_only', 'transaction_read_only', 'tx_read_only')`;

/** A promise pool keeps its settings on the callback pool that it wraps. */
type PromisePool = MysqlPool & { pool?: { config?: { connectionLimit?: number } } };

/** The store does not mean to wait for a lock. If a race makes it, one second is the least that MySQL allows. */
const SESSIONS = {
  store: 'SET SESSION autocommit = 1, innodb_lock_wait_timeout = 1',
  transactions: 'SET SESSION autocommit = 1',
};

export function createPools(
  given: MysqlPool | MysqlCallbackPool | string | undefined,
): SqlPools<MysqlPool> {
  if (typeof given === 'string') {
    // A secret that is read from a file ends in a newline.
    const url = given.trim();
    if (/^(mysql|mariadb):\/\//i.test(url) && URL.canParse(url)) return openOwnPools(url);
  } else if (typeof given === 'object' && given !== null) {
    const pool: PromisePool = 'promise' in given ? given.promise() : given;
    // A single connection would put the store's statements inside the app's transactions.
    const size = pool.pool?.config?.connectionLimit;
    if (size !== undefined) return sharePool(pool, size || Infinity);
  }
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'MysqlStore.pool',
    // A connection and its options hold the password too.
    value: given ? HIDDEN : given,
    fix: 'Pass a mysql:// URL or a mysql2 pool first. If it comes from an environment variable, check that this is set.',
  });
}

export async function borrow(
  pool: MysqlPool,
  pools: SqlPools<MysqlPool>,
): Promise<Borrowed<MysqlConnection>> {
  const client = await pool.getConnection();
  return {
    client,
    giveBack: (isBroken) => (isBroken ? client.destroy() : client.release()),
    async isDemoted(): Promise<boolean> {
      const [[setting]] = (await client.query({ sql: READ_ONLY })) as [unknown[]];
      if (setting) pools.retire();
      return !!setting;
    },
  };
}

function openOwnPools(given: string): SqlPools<MysqlPool> {
  const { url: uri, ssl } = readTls(given, 'MysqlStore');
  if (ssl?.verifyIdentity && isIP(new URL(uri).hostname.replace(/^\[|\]$/g, ''))) {
    // It would compare the certificate with `localhost`.
    const fix =
      "mysql2 cannot check a certificate against an IP address. Use the server's host name, or ssl-mode=VERIFY_CA.";
    throw new IdempotencyConfigError('INVALID_OPTION', {
      option: 'MysqlStore.pool',
      value: HIDDEN,
      fix,
    });
  }
  // What is set here would override the URL.
  const connectTimeout = /[?&]connectTimeout=/.test(uri) ? undefined : CONNECT_TIMEOUT;
  const settings = { uri, ssl, connectTimeout };
  const watchdog = new Watchdog(DIALECT, async () => {
    const { default: mysql } = await import('mysql2');
    return wireOf(mysql.createConnection(settings));
  });

  return openPools(watchdog, async (connectionLimit, purpose) => {
    const { default: mysql } = await import('mysql2');
    const pool = mysql.createPool({
      ...settings,
      connectionLimit,
      trace: purpose === 'transactions',
    });
    pool.on('connection', (connection) => {
      watchdog.watch(connection, wireOf(connection));
      // If this fails, so does the statement that is queued behind it.
      connection.query(SESSIONS[purpose], () => undefined);
    });
    const take = promisify(pool.getConnection.bind(pool));
    const getConnection = async (): Promise<MysqlConnection> =>
      (await watchdog.take(take, (connection) => connection.destroy())).promise();
    return {
      getConnection,
      async query(options: { sql: string }): Promise<unknown[]> {
        const client = await getConnection();
        return client.query(options).finally(() => client.release());
      },
      end: () => pool.promise().end(),
    };
  });
}

function wireOf(given: object): Wire {
  const connection = given as CoreConnection;
  // With no listener, a lost connection would end the process. Its next statement reports the outage.
  connection.on('error', () => undefined);
  return {
    socket: () => connection.stream,
    id: () => connection.threadId,
    // Work that streams rows may pause with the whole answer in its buffer.
    isWaiting: () => !!connection._command && !connection.stream.isPaused(),
    select: async <Row>(sql: string) =>
      (await connection.promise().query({ sql, ...AS_OBJECTS }))[0] as Row[],
    end: () => (connection._command ? connection.stream.destroy() : connection.end()),
  };
}

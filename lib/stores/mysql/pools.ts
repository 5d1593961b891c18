import { HIDDEN, IdempotencyConfigError } from '../../options/config.error.js';
import { openPools, sharePool, type SqlPools } from '../sql/pools.js';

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

export type Pools = SqlPools<MysqlPool>;

/** A promise pool keeps its settings on the callback pool that it wraps. */
type Wrapper = MysqlPool & { pool?: { config?: { connectionLimit?: number } } };

/** The store does not mean to wait for a lock. If a race makes it, one second is the least that MySQL allows. */
const SESSIONS = {
  store: 'SET SESSION autocommit = 1, innodb_lock_wait_timeout = 1',
  transactions: 'SET SESSION autocommit = 1',
};

export function poolsOf(given: MysqlPool | MysqlCallbackPool | string | undefined): Pools {
  if (typeof given === 'string') {
    // A secret that is read from a file ends in a newline.
    const url = given.trim();
    if (/^(mysql|mariadb):\/\//i.test(url) && URL.canParse(url)) return ownPools(url);
  } else if (typeof given === 'object' && given !== null) {
    const pool: Wrapper = 'promise' in given ? given.promise() : given;
    // A single connection would put the store's statements inside the app's transactions.
    const size = pool.pool?.config?.connectionLimit;
    if (size !== undefined) return sharePool(pool, size || Infinity);
  }
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'MysqlStore.pool',
    // A connection and its options hold the password too.
    value: given ? HIDDEN : given,
    fix: 'Pass a mysql:// URL or a mysql2 pool first, as in new MysqlStore(process.env.DATABASE_URL).',
  });
}

function ownPools(uri: string): Pools {
  return openPools(async (connectionLimit, purpose) => {
    const { default: mysql } = await import('mysql2');
    const pool = mysql.createPool({ uri, connectionLimit, trace: purpose === 'transactions' });
    // If this fails, so does the statement that is queued behind it.
    pool.on('connection', (connection) => connection.query(SESSIONS[purpose], () => undefined));
    return pool.promise();
  });
}

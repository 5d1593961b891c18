import { settlesWithin } from '../../core/engine/timers.js';
import { Turns } from '../../transactions/turns.js';

/** What a statement gives back. */
export interface PostgresResult {
  readonly rows: unknown[];
  readonly rowCount: number | null;
}

/** A `pg` pool. These are the members that are used. */
export interface PostgresPool {
  readonly totalCount: number;
  query(sql: string, parameters?: unknown[]): Promise<PostgresResult>;
  connect(): Promise<{
    query(sql: string, parameters?: unknown[]): Promise<PostgresResult>;
    on(event: 'error', listener: () => void): unknown;
    off(event: 'error', listener: () => void): unknown;
    release(destroy?: boolean): void;
  }>;
}

/** Where connections come from. Transactions must never take those that claims and renewals need. */
export interface Pools {
  forStore(): PostgresPool | Promise<PostgresPool>;
  forTransaction<T>(use: (pool: PostgresPool) => Promise<T>): Promise<T>;
  close(): void | Promise<void>;
}

const STORE_CONNECTIONS = 5;
const TRANSACTION_CONNECTIONS = 10;
const PG_DEFAULT_MAX = 10;
const CLOSE_WAIT = 1000;

/** The app's pool stays open, and transactions leave one of its connections free. */
export function borrowedPools(pool: PostgresPool & { options?: { max?: number } }): Pools {
  const turns = new Turns(Math.max(1, (pool.options?.max ?? PG_DEFAULT_MAX) - 1));
  return {
    forStore: () => pool,
    forTransaction: (use) => turns.take(() => use(pool)),
    close: () => undefined,
  };
}

/** Two pools, each opened when it is first needed. */
export function ownPools(connectionString: string): Pools {
  type OwnPool = Promise<PostgresPool & { end(): Promise<void> }>;
  const open = async (max: number): OwnPool => {
    const { default: pg } = await import('pg');
    // An idle connection's error would end the process. The next statement reports the outage.
    return new pg.Pool({ connectionString, max, allowExitOnIdle: true }).on(
      'error',
      () => undefined,
    );
  };
  let pools: { store?: OwnPool; transactions?: OwnPool } = {};
  return {
    forStore: () => (pools.store ??= open(STORE_CONNECTIONS)),
    forTransaction: async (use) =>
      use(await (pools.transactions ??= open(TRANSACTION_CONNECTIONS))),
    async close(): Promise<void> {
      const ended = Object.values(pools).map(async (pool) => (await pool).end());
      pools = {};
      // `end()` waits for every connection that is in use, and a hung one must not hold up the shutdown.
      await settlesWithin(Promise.all(ended), CLOSE_WAIT);
    },
  };
}

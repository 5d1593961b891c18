import { openPools, sharePool, type SqlPools } from '../sql/pools.js';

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

export type Pools = SqlPools<PostgresPool>;

const PG_DEFAULT_MAX = 10;

export function borrowedPools(pool: PostgresPool & { options?: { max?: number } }): Pools {
  return sharePool(pool, pool.options?.max ?? PG_DEFAULT_MAX);
}

export function ownPools(connectionString: string): Pools {
  return openPools(async (max) => {
    const { default: pg } = await import('pg');
    // An idle connection's error would end the process. The next statement reports the outage.
    return new pg.Pool({ connectionString, max, allowExitOnIdle: true }).on(
      'error',
      () => undefined,
    );
  });
}

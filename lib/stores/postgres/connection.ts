import { hasState, SQL_STATE } from './sql-state.js';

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

/** Runs one statement at a time on the pool, with no session state, so that PgBouncer may sit between. */
export class Connection {
  /** Learnt from the first serialization failure, which only a stricter default can cause. */
  private hasStrictDefault = false;

  constructor(
    private readonly pool: PostgresPool,
    private readonly table: string,
  ) {}

  async query(sql: string, parameters?: unknown[]): Promise<PostgresResult> {
    const isExplicit = this.hasStrictDefault;
    try {
      return await (isExplicit
        ? this.queryReadCommitted(sql, parameters)
        : this.pool.query(sql, parameters));
    } catch (error) {
      if (isExplicit || !hasState(error, SQL_STATE.serializationFailure)) throw this.explain(error);
      this.hasStrictDefault = true;
      return this.query(sql, parameters);
    }
  }

  private async queryReadCommitted(sql: string, parameters?: unknown[]): Promise<PostgresResult> {
    const client = await this.pool.connect();
    // A lost connection rejects the query too, and without a listener it would end the process.
    const ignore = (): void => undefined;
    client.on('error', ignore);
    let isBroken = true;
    try {
      await client.query('BEGIN ISOLATION LEVEL READ COMMITTED');
      const result = await client.query(sql, parameters);
      await client.query('COMMIT');
      isBroken = false;
      return result;
    } finally {
      client.release(isBroken);
      client.off('error', ignore);
    }
  }

  private explain(error: unknown): unknown {
    // It can quote a whole row.
    Reflect.deleteProperty(Object(error) as object, 'detail');
    if (!hasState(error, SQL_STATE.undefinedTable)) return error;
    return new Error(
      `The table ${JSON.stringify(this.table)} does not exist. Call await store.migrate() at start-up, ` +
        'or run nestjs-idempotency/postgres.sql with your migrations.',
      { cause: error },
    );
  }
}

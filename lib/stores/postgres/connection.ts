import type { Pools, PostgresResult } from './pools.js';
import { hasState, SQL_STATE } from './sql-state.js';
import { inTransaction } from './transaction.js';

/** Runs one statement at a time on the pool, with no session state, so that PgBouncer may sit between. */
export class Connection {
  /** Learnt from the first serialization failure, which only a stricter default can cause. */
  private hasStrictDefault = false;

  constructor(
    private readonly pools: Pools,
    private readonly table: string,
  ) {}

  async query(sql: string, parameters?: unknown[]): Promise<PostgresResult> {
    const isExplicit = this.hasStrictDefault;
    try {
      const pool = await this.pools.forStore();
      return await (isExplicit
        ? inTransaction(pool, 'BEGIN ISOLATION LEVEL READ COMMITTED', (client) =>
            client.query(sql, parameters),
          )
        : pool.query(sql, parameters));
    } catch (error) {
      if (isExplicit || !hasState(error, SQL_STATE.serializationFailure)) throw this.explain(error);
      this.hasStrictDefault = true;
      return this.query(sql, parameters);
    }
  }

  get missingTableAdvice(): string {
    return (
      `The table ${JSON.stringify(this.table)} does not exist. Call await store.migrate() at start-up, ` +
      'or run nestjs-idempotency/postgres.sql with your migrations.'
    );
  }

  private explain(error: unknown): unknown {
    // It can quote a whole row.
    Reflect.deleteProperty(Object(error) as object, 'detail');
    if (!hasState(error, SQL_STATE.undefinedTable)) return error;
    return new Error(this.missingTableAdvice, { cause: error });
  }
}

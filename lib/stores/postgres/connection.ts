import { hash } from 'node:crypto';
import type { Pools, PostgresPool, PostgresResult } from './pools.js';
import { hasState, SQL_STATE } from './sql-state.js';
import { inTransaction } from './transaction.js';

const PREPARED_STATES = [SQL_STATE.unknownStatement, SQL_STATE.duplicateStatement];

interface PgPool {
  query(config: { name: string; text: string; values: unknown[] }): Promise<PostgresResult>;
}

function isPgPool(pool: PostgresPool): pool is PostgresPool & PgPool {
  return 'options' in pool;
}

/** Runs one statement at a time on the pool, and relies on no session, so that PgBouncer may sit between. */
export class Connection {
  /** Learnt from the first serialization failure, which only a stricter default can cause. */
  private hasStrictDefault = false;
  private readonly names = new Map<string, string>();

  constructor(
    private readonly pools: Pools,
    private readonly table: string,
    private mayPrepare: boolean,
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

  /** For a statement whose planning costs more than its work. */
  async queryPrepared(sql: string, values: unknown[]): Promise<PostgresResult> {
    const pool = await this.pools.forStore();
    // A pool of the app's own making is promised only text and parameters.
    if (!this.mayPrepare || this.hasStrictDefault || !isPgPool(pool)) {
      return this.query(sql, values);
    }
    try {
      return await pool.query({ name: this.nameOf(sql), text: sql, values });
    } catch (error) {
      // A pooler has moved us to another session. The statement has not run.
      if (PREPARED_STATES.some((state) => hasState(error, state))) this.mayPrepare = false;
      else if (hasState(error, SQL_STATE.serializationFailure)) this.hasStrictDefault = true;
      else throw this.explain(error);
      return this.query(sql, values);
    }
  }

  get missingTableAdvice(): string {
    return (
      `The table ${JSON.stringify(this.table)} does not exist. Call await store.migrate() at start-up, ` +
      'or run nestjs-idempotency/postgres.sql with your migrations.'
    );
  }

  /** From the text, so that one name never means two statements, even in a session that processes share. */
  private nameOf(sql: string): string {
    if (!this.names.has(sql)) {
      this.names.set(sql, `idempotency_${hash('sha256', sql).slice(0, 24)}`);
    }
    return this.names.get(sql) as string;
  }

  private explain(error: unknown): unknown {
    // It can quote a whole row.
    Reflect.deleteProperty(Object(error) as object, 'detail');
    if (!hasState(error, SQL_STATE.undefinedTable)) return error;
    return new Error(this.missingTableAdvice, { cause: error });
  }
}

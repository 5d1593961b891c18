import { hash } from 'node:crypto';
import { scheduler } from 'node:timers/promises';
import { settlesWithin } from '../../time.js';
import { codesOf, layersOf } from '../../transactions/error-layers.js';
import { redact } from '../../transactions/redact.js';
import type { SqlPools } from '../sql/pools.js';
import { transactOn } from '../sql/transaction.js';
import {
  borrow,
  isPgPool,
  withClient,
  type PostgresClient,
  type PostgresPool,
  type PostgresResult,
} from './pools.js';

export const SQL_STATE = {
  divisionByZero: '22012',
  readOnly: '25006',
  noTransaction: '25P01',
  unknownStatement: '26000',
  duplicateStatement: '42P05',
  serializationFailure: '40001',
  insufficientPrivilege: '42501',
  undefinedTable: '42P01',
  undefinedColumn: '42703',
} as const;

/** The statements that are under way may be waiting for a lock. */
const PING_DELAY = 100;

export function hasState(error: unknown, ...states: string[]): boolean {
  return codesOf(error).some((code) => states.includes(code));
}

/** Any error but bad data, a constraint, a deadlock, a size limit, a lock or a trigger, which one key can cause. */
export function isOutage(error: unknown): boolean {
  return !layersOf(error).some(({ code }) => /^(22|23|40|54|55P03|P0)/.test(String(code)));
}

/** Runs the store's own statements. It relies on no session, so PgBouncer may sit in between. */
export class PostgresStoreConnection {
  /** Set by the first serialization failure, which only a default above READ COMMITTED can cause. */
  private hasStrictDefault = false;
  private unanswered = 0;
  private readonly onAnswer = new Set<() => void>();
  private readonly preparedNames = new Map<string, string>();

  constructor(
    private readonly pools: SqlPools<PostgresPool>,
    private readonly table: string,
    private mayPrepare: boolean,
  ) {}

  get missingTableAdvice(): string {
    return (
      `The table ${JSON.stringify(this.table)} does not exist. Call await store.migrate() at start-up, ` +
      'or run nestjs-idempotency/postgres.sql with your migrations.'
    );
  }

  async query(
    sql: string,
    values?: unknown[],
    { prepare = false, isSecondTry = false } = {},
  ): Promise<PostgresResult> {
    const pool = await this.pools.forStore();
    const isStrict = this.hasStrictDefault;
    const isPrepared = prepare && this.mayPrepare && isPgPool(pool);
    this.unanswered++;
    try {
      if (isStrict) return await this.readCommitted((client) => client.query(sql, values));
      if (!isPrepared) return await pool.query(sql, values);
      return await pool.query({ name: this.nameFor(sql), text: sql, values: values ?? [] });
    } catch (error) {
      if (isPrepared && hasState(error, SQL_STATE.unknownStatement, SQL_STATE.duplicateStatement)) {
        // A pooler has moved us to another session. The statement has not run.
        this.mayPrepare = false;
      } else if (!isStrict && hasState(error, SQL_STATE.serializationFailure)) {
        this.hasStrictDefault = true;
      } else if (!isSecondTry && hasState(error, SQL_STATE.readOnly)) {
        // The server may have been demoted, and then a new connection finds its successor.
        this.pools.retire();
      } else throw this.explain(error);
      return this.query(sql, values, { isSecondTry: true });
    } finally {
      this.unanswered--;
      for (const listener of this.onAnswer) listener();
      this.onAnswer.clear();
    }
  }

  /** Select only text, which reads the same under a pool's own type parsers and in binary mode. */
  async select<Column extends string>(
    ...query: Parameters<PostgresStoreConnection['query']>
  ): Promise<Record<Column, string>[]> {
    return (await this.query(...query)).rows as Record<Column, string>[];
  }

  /** `toSql` is given a table `c` that has a row for each item, and a column for each field. */
  queryBatch<Column extends string>(
    items: Record<string, string | number | boolean | Buffer>[],
    toSql: (c: string) => string,
    { prepare = false } = {},
  ): Promise<Record<Column, string>[]> {
    const [first = {}] = items;
    const names = Object.keys(first);
    const parameters = names.map((name, index) => `$${index + 1}::${sqlType(first[name])}`);
    if (items.length === 1) {
      // Plain values get a plan for one row, and a record is then sent as bytes and not as text.
      const row = `(VALUES (${parameters.join()})) c (${names.join()})`;
      return this.select(toSql(row), Object.values(first), { prepare });
    }
    // A subquery hides an array's length. Knowing it, the server would plan a small batch afresh each time.
    const arrays = parameters.map((each) => (prepare ? `(SELECT ${each}[])` : `${each}[]`));
    const rows = `unnest(${arrays.join()}) c (${names.join()})`;
    const columns = names.map((name) => items.map((item) => item[name]));
    return this.select(toSql(rows), columns, { prepare });
  }

  async readCommitted<T>(work: (client: PostgresClient) => Promise<T>): Promise<T> {
    const borrowed = await borrow(await this.pools.forStore(), this.pools);
    return transactOn(borrowed, 'BEGIN ISOLATION LEVEL READ COMMITTED', work);
  }

  /** Resolves at the next answer to any statement. A busy pooler is sent no more for this than it must be. */
  async ping(): Promise<void> {
    // An answer that has already arrived says nothing of the present.
    await scheduler.yield();
    const answer = new Promise<void>((resolve) => this.onAnswer.add(resolve));
    if (this.unanswered > 0 && (await settlesWithin(answer, PING_DELAY))) return;
    await Promise.race([answer, this.query('SELECT 1')]);
  }

  /** A pooler makes up the id that a client is given. A pool of the app's own making may have none. */
  async isBehindPooler(): Promise<boolean> {
    return withClient(await this.pools.forStore(), async (client) => {
      const { rows } = await client.query('SELECT pg_backend_pid()::text AS id');
      const { processID } = client as { processID?: number };
      return processID !== undefined && processID !== Number((rows[0] as { id: string }).id);
    });
  }

  /** Made from the text, so that one name never means two statements, even in a session that processes share. */
  private nameFor(sql: string): string {
    const name = this.preparedNames.get(sql) ?? `idempotency_${hash('sha256', sql).slice(0, 24)}`;
    this.preparedNames.set(sql, name);
    return name;
  }

  private explain(error: unknown): unknown {
    redact(error);
    if (!hasState(error, SQL_STATE.undefinedTable)) return error;
    return new Error(this.missingTableAdvice, { cause: error });
  }
}

function sqlType(value: unknown): string {
  if (typeof value === 'string') return 'text';
  if (typeof value === 'number') return 'float8';
  return typeof value === 'boolean' ? 'boolean' : 'bytea';
}

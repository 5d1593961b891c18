import {
  NoOutboxError,
  type ListedRow,
  type Outbox,
  type OutboxRow,
  type RowChange,
  type RowVersion,
} from '../../follow-ups/outbox.js';
import { batched, firstPerKey, type BatchItem } from '../batcher.js';
import { PAGE_ROWS } from '../sql/listing.js';
import { isOutage, type PostgresStoreConnection } from './connection.js';
import type { OutboxTable } from './outbox-table.js';
import { later, NOW } from './rows.js';
import type { PostgresSteps } from './steps.js';

/** The columns that `toListed` reads, of a row `o`. */
const LISTED = `o.key, o.id, o.version, o.name, o.state, floor(extract(epoch FROM o.due_at - ${NOW}) * 1000)::text AS due_in`;

type ListedColumn = 'key' | 'id' | 'version' | 'name' | 'state' | 'due_in';

const IS_UNCHANGED = 'key = $1 AND id = $2 AND version = $3';

/** The follow-ups' table. No statement is prepared, since a plan that was made for an empty table would scan a full one. */
export class PostgresOutbox implements Outbox {
  private readonly readBatched = batched((items: BatchItem[]) => this.readAll(items), {
    isOutage: (error) => error instanceof NoOutboxError || isOutage(error),
  });

  constructor(
    private readonly connection: PostgresStoreConnection,
    private readonly table: OutboxTable,
    private readonly steps: PostgresSteps,
  ) {}

  insert({ key, id, version, name, dueIn, state, data }: OutboxRow): Promise<boolean> {
    return this.write(
      (table) => `
        INSERT INTO ${table} (key, id, version, name, due_at, state, data)
        VALUES ($1, $2, $3, $4, ${later('$5::float8')}, $6, $7) ON CONFLICT DO NOTHING`,
      [key, id, version, name, dueIn, state, data],
    );
  }

  async update(seen: RowVersion, change: RowChange): Promise<boolean> {
    if (await this.steps.saveValue(seen, change)) return true;
    const { version, name, state, dueIn, data } = change;
    return this.write(
      (table) => `
        UPDATE ${table} SET version = $4, name = $5, state = $6,
          due_at = coalesce(${later('$7::float8')}, due_at), data = coalesce($8::bytea, data)
        WHERE ${IS_UNCHANGED}`,
      [seen.key, seen.id, seen.version, version, name, state, dueIn ?? null, data ?? null],
    );
  }

  remove({ key, id, version }: RowVersion): Promise<boolean> {
    return this.write((table) => `DELETE FROM ${table} WHERE ${IS_UNCHANGED}`, [key, id, version]);
  }

  read(key: string): Promise<OutboxRow[]> {
    return this.readBatched({ key });
  }

  /**
   * The inner limit is hidden from the planner, which then walks the index in order. Otherwise, if it expected
   * fewer rows than that, it would fetch and sort a whole backlog. The outer one keeps its estimate below that for JIT.
   */
  due(names: readonly string[], limit: number): Promise<ListedRow[]> {
    return this.list(
      (table) => `
        SELECT ${LISTED} FROM unnest($1::text[]) wanted (name), LATERAL (
          SELECT * FROM (
            SELECT key, id, version, name, state, due_at FROM ${table}
            WHERE name = wanted.name AND due_at <= ${NOW} ORDER BY due_at LIMIT (SELECT $2::int)) oldest
          ORDER BY due_at LIMIT $2::int) o
        ORDER BY o.due_at`,
      [[...new Set(names)], limit],
    );
  }

  /** It hops from name to name. DISTINCT would read every row. */
  names(): Promise<string[]> {
    return this.table.use(async (table) => {
      const rows = await this.connection.select<'name'>(`
        WITH RECURSIVE found (name) AS (
          (SELECT name FROM ${table} ORDER BY name LIMIT 1)
          UNION ALL
          SELECT next.name FROM found, LATERAL (SELECT name FROM ${table} WHERE name > found.name ORDER BY name LIMIT 1) next)
        SELECT name FROM found`);
      return rows.map(({ name }) => name);
    });
  }

  page({ key, id }: Pick<RowVersion, 'key' | 'id'> = { key: '', id: '' }): Promise<ListedRow[]> {
    return this.list(
      (table) =>
        `SELECT ${LISTED} FROM ${table} o WHERE (key, id) > ($1, $2) ORDER BY key, id LIMIT ${PAGE_ROWS}`,
      [key, id],
    );
  }

  /** OFFSET keeps the subquery a look-up of each key. For a join, the planner might read the whole table. */
  private readAll(items: BatchItem[]): Promise<OutboxRow[][]> {
    return this.table.use(async (table) => {
      const found = await this.connection.queryBatch<ListedColumn | 'data'>(
        firstPerKey(items).map(({ key }) => ({ key })),
        (c) => `
          SELECT ${LISTED}, encode(o.data, 'base64') AS data
          FROM ${c}, LATERAL (SELECT * FROM ${table} WHERE key = c.key OFFSET 0) o`,
      );
      const rows = found.map((row) => ({
        ...toListed(row),
        data: Buffer.from(row.data, 'base64'),
      }));
      return items.map(({ key }) => rows.filter((row) => row.key === key));
    });
  }

  private list(toSql: (table: string) => string, values: unknown[]): Promise<ListedRow[]> {
    return this.table.use(async (table) =>
      (await this.connection.select<ListedColumn>(toSql(table), values)).map(toListed),
    );
  }

  private write(toSql: (table: string) => string, values: unknown[]): Promise<boolean> {
    return this.table.use(
      async (table) => (await this.connection.query(toSql(table), values)).rowCount === 1,
    );
  }
}

function toListed({
  due_in,
  key,
  id,
  version,
  name,
  state,
}: Record<ListedColumn, string>): ListedRow {
  return { key, id, version, name, state, dueIn: Number(due_in) };
}

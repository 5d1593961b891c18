import {
  NoOutboxError,
  type ListedRow,
  type Outbox,
  type OutboxRow,
  type RowChange,
  type RowVersion,
} from '../../follow-ups/outbox.js';
import { writeRecordIn } from '../../transactions/adapters/index.js';
import type { Statement } from '../../transactions/statement.js';
import { batched, type BatchItem } from '../batcher.js';
import { lazy } from '../sql/lazy.js';
import { PAGE_ROWS } from '../sql/listing.js';
import { sql, type SqlPiece } from './app-transaction.js';
import {
  ERRNO,
  hasErrno,
  isOutage,
  untraced,
  type Cells,
  type MysqlStoreConnection,
} from './connection.js';
import { bytes, encode, keyList, later, microseconds, NOW, text } from './literals.js';
import type { LocatedOutbox, MysqlSchema } from './schema.js';

const COLUMNS = 'store_key, id, version, name, state, data, due_at';
const LISTED = `store_key, id, version, name, state, FLOOR(TIMESTAMPDIFF(MICROSECOND, ${NOW}, due_at) / 1000)`;

/** Bytes of SQL around the values of one row, and around all the rows. */
const ROW_ROOM = 128;
const STATEMENT_ROOM = 2048;

/**
 * The follow-ups' table. The app's transactions only insert there, and their locks stay implicit as long as
 * nothing passes over their rows with a lock. An explicit lock could spread to a gap, and hold up other keys.
 * So no read here locks, and a write goes by its primary key to a row that it has just seen.
 */
export class MysqlOutbox implements Outbox {
  private readonly locate = lazy(() => this.schema.locateOutbox());
  private readonly readBatched = batched((items: BatchItem[]) => this.readAll(items), {
    isOutage: (error) => error instanceof NoOutboxError || isOutage(error),
  });

  constructor(
    private readonly connection: MysqlStoreConnection,
    private readonly schema: MysqlSchema,
  ) {}

  insert(row: OutboxRow): Promise<boolean> {
    return this.withTable(async ({ table, maxPacket }) => {
      const values = toValues(row);
      requireFit([values], maxPacket);
      try {
        await this.connection.write(
          `INSERT INTO ${table} (${COLUMNS}) VALUES (${values.map(bytes).join(', ')}, ${later(row.dueIn)})`,
          { hasRecord: true },
        );
        return true;
      } catch (error) {
        if (hasErrno(error, ERRNO.duplicateKey)) return false;
        throw error;
      }
    });
  }

  /**
   * Inserts in the app's transaction, in one statement, which fails unless `guard` holds. Every value is
   * bound, since a library that prepares its statements keeps one on the server for each text.
   */
  insertIn(tx: unknown, rows: readonly OutboxRow[], guard: SqlPiece[]): Promise<unknown> {
    return this.withTable(({ table, maxPacket }) => {
      requireFit(rows.map(toValues), maxPacket);
      const secrets = rows.map(({ data }) => data);
      const toStatement = (...concealed: Buffer[]): Statement => {
        const tuples = rows.flatMap((row, index) => [
          index === 0 ? '(' : ', (',
          ...toValues({ ...row, data: concealed[index] as Buffer }).flatMap((each) => [each, ', ']),
          ...(index === 0 ? ['IF(', ...guard, `, ${NOW}, NULL)`] : [NOW]),
          ' + INTERVAL ',
          microseconds(row.dueIn),
          ' MICROSECOND)',
        ]);
        return sql`INSERT ${table} (${COLUMNS}) VALUES ${tuples} ON DUPLICATE KEY UPDATE id = id`;
      };
      return untraced(() => writeRecordIn(tx, secrets, toStatement));
    });
  }

  update(seen: RowVersion, { version, name, state, dueIn, data }: RowChange): Promise<boolean> {
    return this.withTable(({ table, maxPacket }) => {
      const values = {
        version: encode(version),
        name: Buffer.from(name),
        state: Buffer.from(state),
        ...(data && { data }),
      };
      requireFit([Object.values(values)], maxPacket);
      const changes = Object.entries(values).map(
        ([column, value]) => `${column} = ${bytes(value)}`,
      );
      if (dueIn !== undefined) changes.push(`due_at = ${later(dueIn)}`);
      const update = `UPDATE ${table} FORCE INDEX (PRIMARY) SET ${changes.join(', ')}`;
      return this.writeIfUnchanged(table, seen, update, { hasRecord: !!data });
    });
  }

  remove(seen: RowVersion): Promise<boolean> {
    return this.withTable(({ table }) =>
      this.writeIfUnchanged(table, seen, `DELETE ${table} FROM ${table} FORCE INDEX (PRIMARY)`),
    );
  }

  read(key: string): Promise<OutboxRow[]> {
    return this.readBatched({ key });
  }

  due(names: readonly string[], limit: number): Promise<ListedRow[]> {
    return this.withTable(async ({ table }) => {
      if (names.length === 0) return [];
      const selects = [...new Set(names)].map(
        (name) => `(SELECT ${LISTED} FROM ${table} FORCE INDEX (due)
          WHERE name = ${bytes(Buffer.from(name))} AND due_at <= ${NOW} ORDER BY due_at LIMIT ${limit})`,
      );
      const rows = await this.connection.read(selects.join(' UNION ALL '));
      return rows.map(toListed).sort((a, b) => a.dueIn - b.dueIn);
    });
  }

  /** It hops from name to name. GROUP BY would read the whole index whenever the table's statistics are stale. */
  names(): Promise<string[]> {
    return this.withTable(async ({ table }) => {
      const names: string[] = [];
      for (let condition = 'TRUE'; ;) {
        const [[name] = []] = await this.connection.read(
          `SELECT name FROM ${table} FORCE INDEX (due) WHERE ${condition} ORDER BY name LIMIT 1`,
        );
        if (!name) return names;
        names.push(String(name));
        condition = `name > ${bytes(name)}`;
      }
    });
  }

  page(after?: Pick<RowVersion, 'key' | 'id'>): Promise<ListedRow[]> {
    return this.withTable(async ({ table }) => {
      const condition = after
        ? `store_key > ${text(after.key)} OR store_key = ${text(after.key)} AND id > ${text(after.id)}`
        : 'TRUE';
      const rows = await this.connection.read(
        `SELECT ${LISTED} FROM ${table} FORCE INDEX (PRIMARY) WHERE ${condition} ORDER BY store_key, id LIMIT ${PAGE_ROWS}`,
      );
      return rows.map(toListed);
    });
  }

  private readAll(items: BatchItem[]): Promise<OutboxRow[][]> {
    return this.withTable(async ({ table }) => {
      const found = await this.connection.read(
        `SELECT data, ${LISTED} FROM ${table} FORCE INDEX (PRIMARY) WHERE store_key IN ${keyList(items)}`,
      );
      const rows = found.map(([data, ...cells]) => ({ ...toListed(cells), data: data as Buffer }));
      return items.map(({ key }) => rows.filter((row) => row.key === key));
    });
  }

  /** It looks first, since a write that finds no row locks the next one. */
  private async writeIfUnchanged(
    table: string,
    { key, id, version }: RowVersion,
    write: string,
    options?: { hasRecord: boolean },
  ): Promise<boolean> {
    const where = `WHERE store_key = ${text(key)} AND id = ${text(id)} AND version = ${text(version)}`;
    const found = await this.connection.read(`SELECT 1 FROM ${table} ${where}`);
    return found.length > 0 && (await this.connection.write(`${write} ${where}`, options)) === 1;
  }

  private async withTable<T>(use: (outbox: LocatedOutbox) => Promise<T>): Promise<T> {
    try {
      return await use(await this.locate());
    } catch (error) {
      throw hasErrno(error, ERRNO.unusableTable) ? this.schema.noOutbox() : error;
    }
  }
}

/** In the order of `COLUMNS`, up to the time. */
function toValues({ key, id, version, name, state, data }: OutboxRow): Buffer[] {
  return [encode(key), encode(id), encode(version), Buffer.from(name), Buffer.from(state), data];
}

function toListed(cells: Cells): ListedRow {
  const [key = '', id = '', version = '', name = '', state = '', dueIn] = cells.map(String);
  return { key, id, version, name, state, dueIn: Number(dueIn) };
}

/** The server would just close the connection. A byte is sent as two hexadecimal digits. */
function requireFit(rows: Buffer[][], maxPacket: number): void {
  const around = STATEMENT_ROOM + rows.length * ROW_ROOM;
  const size = rows.flat().reduce((sum, value) => sum + 2 * value.length, around);
  if (size <= maxPacket) return;
  throw new RangeError(
    `These follow-ups need a statement of ${size} bytes, and the server's max_allowed_packet is ${maxPacket}. ` +
      'Give them less data, such as an id, or raise that setting.',
  );
}

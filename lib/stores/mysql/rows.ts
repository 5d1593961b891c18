import type { Claim, StoreEntry } from '../../engine/store.js';
import { PAGE_ROWS, type ListedRow } from '../sql/listing.js';
import type { Connection } from './connection.js';
import { ERRNO, hasErrno } from './errors.js';
import { bytes, later, list, NOW, text } from './literals.js';
import type { Tables } from './schema.js';
import { IS_SPACER } from './spacer.js';

/** A key's row as it was read, with its renewals counted in. */
export interface Row {
  readonly token: string;
  readonly takeover: boolean;
  /** Absent once the row has expired. */
  readonly entry?: StoreEntry;
  /** A condition that holds until the row is next written. */
  readonly unchanged: string;
}

/** A claim to write, or with `record` its result. */
export interface Write {
  readonly key: string;
  readonly claim: Claim;
  readonly takeover?: boolean;
  readonly record?: Buffer;
}

const PRUNE_BATCH = 500;

/** Only MariaDB reads this. Its safe-update mode takes the read of a one-row subquery for a table scan. */
const NO_SAFE_UPDATES = '/*M! SET STATEMENT sql_safe_updates = 0 FOR */';

/**
 * The store's own statements. MySQL cannot tell a write not to wait, and under REPEATABLE READ a read inside
 * a write takes locks. So rows are read apart, with no lock, and a write names its rows by primary key.
 */
export class Rows {
  private readonly byKey: string;

  constructor(
    private readonly connection: Connection,
    private readonly tables: Tables,
  ) {
    // A small table would otherwise be scanned, which locks every row and gap.
    this.byKey = `${tables.records} FORCE INDEX (PRIMARY)`;
  }

  async read(keys: string[]): Promise<Map<string, Row>> {
    const passed = (column: string): string => `${renewed(column)} <= ${NOW}`;
    const rows = await this.connection.read(`
      SELECT r.record, r.id, r.token, r.fingerprint, r.takeover, r.expires_at, ${passed('expires_at')}, ${passed('lease_end')}
      FROM ${this.tables.records} r
      LEFT JOIN ${this.tables.leases} l ON l.id = r.id AND l.token = r.token AND r.record IS NULL
      WHERE r.id IN ${list(keys)}`);
    return new Map(
      rows.map(([record, ...cells]) => {
        const [key = '', token = '', fingerprint = '', takeover, expiresAt, expired, lapsed] =
          cells.map(String);
        const entry: StoreEntry = record
          ? { state: 'completed', fingerprint, record }
          : { state: lapsed === '1' ? 'abandoned' : 'running', fingerprint };
        const row: Row = {
          token,
          takeover: takeover === '1',
          entry: expired === '1' ? undefined : entry,
          unchanged: `token = ${text(token)} AND expires_at = '${expiresAt}' AND record IS ${record ? 'NOT NULL' : 'NULL'}`,
        };
        return [key, row];
      }),
    );
  }

  async readOne(key: string): Promise<Row | undefined> {
    return (await this.read([key])).get(key);
  }

  /** A page of keys without their records. It is cut before the join, so that no plan can sort the whole table. */
  async summaries(comparison: '=' | '>=' | '>', key: string): Promise<ListedRow[]> {
    const rows = await this.connection.read(`
      SELECT r.id, r.done, ${renewed('lease_end')} <= ${NOW},
        CEILING(TIMESTAMPDIFF(MICROSECOND, ${NOW}, ${renewed('expires_at')}) / 1000)
      FROM (SELECT id, token, lease_end, expires_at, record IS NOT NULL AS done FROM ${this.byKey}
            WHERE id ${comparison} ${bytes(Buffer.from(key))} ORDER BY id LIMIT ${PAGE_ROWS}) r
      LEFT JOIN ${this.tables.leases} l FORCE INDEX (PRIMARY) ON l.id = r.id AND l.token = r.token AND r.done = 0
      ORDER BY r.id`);
    return rows.map((cells) => {
      const [id = '', done, lapsed, timeLeft = ''] = cells.map(String);
      return [id, done === '1' ? 'completed' : lapsed === '1' ? 'abandoned' : 'running', timeLeft];
    });
  }

  /** The rows as they are now. There are none if a transaction has locked one of them. */
  async unlocked(keys: string[]): Promise<Map<string, { token: string; isDone: boolean }>> {
    const sql = lockingRead(this.tables.records, keys, 'token, record IS NOT NULL');
    const rows = await unlessLocked(this.connection.read(sql));
    return new Map(
      rows?.map(([key, token, isDone]) => [
        String(key),
        { token: String(token), isDone: String(isDone) === '1' },
      ]),
    );
  }

  async isUnlocked(key: string): Promise<boolean> {
    return (await this.unlocked([key])).has(key);
  }

  /** Unlike a read, this also finds a row that a transaction has inserted and not committed. */
  async areAbsent(keys: string[]): Promise<boolean> {
    const sql = lockingRead(this.tables.records, keys);
    return (await unlessLocked(this.connection.readCommitted(sql)))?.length === 0;
  }

  /** Inserts all, or none if one of the keys is taken. */
  async insert(writes: Write[]): Promise<boolean> {
    const rows = writes.map((write) => `(${text(write.key)}, ${valuesOf(write).join(', ')})`);
    try {
      await this.connection.write(
        `INSERT INTO ${this.tables.records} (id, ${COLUMNS.join(', ')}) VALUES ${rows.join(', ')}`,
        { hasRecord: writes.some(({ record }) => record) },
      );
      return true;
    } catch (error) {
      if (hasErrno(error, ERRNO.duplicateKey)) return false;
      throw error;
    }
  }

  async replace(row: Row, write: Write): Promise<boolean> {
    const changes = valuesOf(write).map((value, index) => `${COLUMNS[index]} = ${value}`);
    const sql = `UPDATE ${this.byKey} SET ${changes.join(', ')} WHERE id = ${text(write.key)} AND ${row.unchanged}`;
    return (await this.connection.write(sql, { hasRecord: write.record !== undefined })) === 1;
  }

  /** Stores each record whose key has its claim's token, and counts them. The keys must differ. */
  complete(writes: (Write & { record: Buffer })[]): Promise<number> {
    const each = (valueOf: (write: (typeof writes)[number]) => string): string =>
      `CASE id ${writes.map((write) => `WHEN ${text(write.key)} THEN ${valueOf(write)}`).join(' ')} END`;
    const sql = `
      UPDATE ${this.byKey}
      SET record = ${each(({ record }) => bytes(record))}, expires_at = ${each(({ claim }) => later(claim.ttl))}
      WHERE id IN ${list(writes.map(({ key }) => key))} AND token = ${each(({ claim }) => text(claim.token))}`;
    return this.connection.write(sql, { hasRecord: true });
  }

  async renew(key: string, { token, lease, ttl }: Claim): Promise<void> {
    const times = `lease_end = ${later(lease)}, expires_at = ${later(lease + ttl)}`;
    await this.connection.write(
      `INSERT INTO ${this.tables.leases} SET id = ${text(key)}, token = ${text(token)}, ${times} ON DUPLICATE KEY UPDATE ${times}`,
    );
  }

  async release(key: string, { token, ttl }: Claim, isAbandoned: boolean): Promise<void> {
    const ours = `WHERE id = ${text(key)} AND token = ${text(token)} AND record IS NULL`;
    await this.connection.write(
      isAbandoned
        ? `UPDATE ${this.byKey} SET token = x'', lease_end = ${NOW}, expires_at = ${later(ttl)} ${ours}`
        : `DELETE FROM ${this.tables.records} ${ours}`,
    );
  }

  async delete(key: string): Promise<boolean> {
    const sql = `DELETE FROM ${this.tables.records} WHERE id = ${text(key)}`;
    return (await this.connection.write(sql)) === 1;
  }

  /** Deletes a row unless it has changed since it was read. A DELETE takes no NOWAIT, so a subquery locks the row. */
  async deleteUnchanged(key: string, row: Row): Promise<'deleted' | 'changed' | 'locked'> {
    const { records } = this.tables;
    const count = await unlessLocked(
      this.connection.write(`
        ${NO_SAFE_UPDATES} DELETE ${records}
        FROM (SELECT id FROM ${this.byKey} WHERE id = ${text(key)} AND ${row.unchanged} LIMIT 1 FOR UPDATE NOWAIT) free
        STRAIGHT_JOIN ${this.byKey} ON ${records}.id = free.id`),
    );
    if (count === undefined) return 'locked';
    return count === 1 ? 'deleted' : 'changed';
  }

  /** Counts the records that went. A DELETE by `expires_at` would lock gaps in that index, and hold up claims. */
  async prune(): Promise<number> {
    const { records, leases } = this.tables;
    const isRenewed = `EXISTS (SELECT 1 FROM ${leases} l WHERE l.id = r.id AND l.token = r.token AND l.expires_at > ${NOW})`;
    await this.pruneFrom(records, `AND ${IS_SPACER}`);
    const isOver = `AND NOT ${IS_SPACER} AND (record IS NOT NULL OR NOT ${isRenewed})`;
    const count = await this.pruneFrom(records, isOver);
    await this.pruneFrom(leases);
    return count;
  }

  private async pruneFrom(table: string, condition = ''): Promise<number> {
    for (let total = 0; ;) {
      const due = await this.connection.read(
        `SELECT id FROM ${table} r WHERE expires_at <= ${NOW} ${condition} LIMIT ${PRUNE_BATCH}`,
      );
      const keys = due.map(([key]) => String(key));
      const count = keys.length > 0 ? await this.deleteExpired(table, keys) : 0;
      total += count;
      if (due.length < PRUNE_BATCH || count === 0) return total;
    }
  }

  /** Leaves the rows that a transaction has locked, which it finds by halving. */
  private async deleteExpired(table: string, keys: string[]): Promise<number> {
    if (await unlessLocked(this.connection.read(lockingRead(table, keys)))) {
      // Only this form of DELETE takes an index hint.
      return this.connection.write(
        `DELETE ${table} FROM ${table} FORCE INDEX (PRIMARY) WHERE id IN ${list(keys)} AND expires_at <= ${NOW}`,
      );
    }
    if (keys.length === 1) return 0;
    const half = Math.ceil(keys.length / 2);
    const count = await this.deleteExpired(table, keys.slice(0, half));
    return count + (await this.deleteExpired(table, keys.slice(half)));
  }
}

/**
 * It must pass over no spacer. SKIP LOCKED would go on to the row after a locked one, and for key columns
 * alone MariaDB would scan a small table.
 */
function lockingRead(table: string, keys: string[], columns = 'expires_at'): string {
  return `SELECT id, ${columns} FROM ${table} FORCE INDEX (PRIMARY) WHERE id IN ${list(keys)} FOR UPDATE NOWAIT`;
}

/** A time of the row `r`, or of its renewal `l` if that is later. */
function renewed(column: string): string {
  return `GREATEST(r.${column}, COALESCE(l.${column}, r.${column}))`;
}

function unlessLocked<T>(statement: Promise<T>): Promise<T | undefined> {
  return statement.catch((error: unknown) => {
    if (hasErrno(error, ERRNO.locked)) return undefined;
    throw error;
  });
}

const COLUMNS = ['token', 'fingerprint', 'takeover', 'lease_end', 'expires_at', 'record'];

function valuesOf({ claim, takeover, record }: Write): string[] {
  const lease = record ? 0 : claim.lease;
  return [
    text(claim.token),
    text(claim.fingerprint),
    takeover ? '1' : '0',
    later(lease),
    later(lease + claim.ttl),
    record ? bytes(record) : 'NULL',
  ];
}

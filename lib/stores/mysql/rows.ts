import { createHash } from 'node:crypto';
import type { CommitStatus, RecordChange, StoreEntry } from '../../engine/store.js';
import { batched, firstPerKey, sortByKey, type BatchItem, type RunBatch } from '../batcher.js';
import { KeyLockedError, type HeldKey, type KeyClaim } from '../claim-rule.js';
import { PAGE_ROWS, type ListedRow } from '../sql/listing.js';
import type { PrunedPage } from '../sql/pruner.js';
import { IS_SPACER } from './app-transaction.js';
import { ERRNO, hasErrno, isOutage, type MysqlStoreConnection } from './connection.js';
import { bytes, caseByKey, keyList, later, NO_SAFE_UPDATES, NOW, text } from './literals.js';
import type { LocatedTables } from './schema.js';

/** A key's row as it was read, with its renewal counted in. */
export interface KeyRow extends HeldKey {
  /** A condition that holds until the row is next written. */
  readonly unchanged: string;
}

/** A claim to write, or with `record` its result. */
interface RowWrite extends KeyClaim {
  readonly takeover?: boolean;
  readonly record?: Buffer;
  /** A step's slot of the index. It is inserted with the claim, or neither is. */
  readonly slot?: RowWrite;
}

interface Replacement extends RowWrite {
  readonly seen: KeyRow;
}

interface OwnResult extends KeyClaim {
  readonly record: Buffer;
  /** The claim has written before, so a transaction may be holding its row. */
  readonly mayBeLocked: boolean;
}

const COLUMNS = ['token', 'fingerprint', 'takeover', 'lease_end', 'expires_at', 'record'] as const;
type Values = Record<(typeof COLUMNS)[number], string>;

const PRUNE_ROWS = 500;

/**
 * The statements that the store runs on its own connections. Those that a request needs are batched.
 *
 * MySQL cannot tell a write not to wait, so a write first checks its rows with a locking read, and throws
 * `KeyLockedError` if one is held. It also counts the rows that it wrote, and does not name them. So a
 * write that answers false may have happened, and its caller reads the row again.
 */
export class MysqlRows {
  readonly read = this.batch((items: BatchItem[]) => this.readAll(items));
  readonly insert = this.batch((items: RowWrite[]) => this.insertAll(items));
  readonly replace = this.batch((items: Replacement[]) => this.replaceAll(items));
  readonly completeOwn = this.batch((items: OwnResult[]) => this.completeOwnAll(items));
  readonly renew = this.batch((items: KeyClaim[]) => this.renewAll(items));
  readonly release = this.batch((items: KeyClaim[]) => this.releaseAll(items));
  readonly abandon = this.batch((items: KeyClaim[]) => this.abandonAll(items));
  readonly commitStatus = this.batch((items: KeyClaim[]) => this.commitStatusAll(items));

  private readonly byKey: string;

  constructor(
    private readonly connection: MysqlStoreConnection,
    readonly tables: LocatedTables,
  ) {
    // A small table would otherwise be scanned, which locks every row and gap.
    this.byKey = `${tables.records} FORCE INDEX (PRIMARY)`;
  }

  /** It takes no lock. Under REPEATABLE READ, a read inside a write would. */
  private async readAll(items: BatchItem[]): Promise<(KeyRow | undefined)[]> {
    const rows = await this.connection.read(`
      SELECT r.record, r.id, r.token, r.fingerprint, r.takeover, r.expires_at,
        ${renewed('expires_at')} <= ${NOW}, ${renewed('lease_end')} <= ${NOW}
      FROM ${this.tables.records} r
      LEFT JOIN ${this.tables.leases} l ON l.id = r.id AND l.token = r.token AND r.record IS NULL
      WHERE r.id IN ${keyList(items)}`);
    const found = new Map<string, KeyRow>();
    for (const [record, ...cells] of rows) {
      const [key = '', token = '', fingerprint = '', takeover, expiresAt, expired, lapsed] =
        cells.map(String);
      const entry: StoreEntry = record
        ? { state: 'completed', fingerprint, record }
        : { state: lapsed === '1' ? 'abandoned' : 'running', fingerprint };
      found.set(key, {
        token,
        takeover: takeover === '1',
        entry: expired === '1' ? undefined : entry,
        unchanged: `token = ${text(token)} AND expires_at = '${expiresAt}' AND record IS ${record ? 'NOT NULL' : 'NULL'}`,
      });
    }
    return items.map(({ key }) => found.get(key));
  }

  /** One key by itself skips the check for locks, since it can hold up no other. */
  private async insertAll(items: RowWrite[]): Promise<boolean[]> {
    let sent = sortByKey(firstPerKey(items));
    if (items.length > 1) {
      const sql = lockingRead(this.tables.records, sent.flatMap(withSlot));
      const taken = await this.connection.readCommitted(sql).catch(explainLock);
      const takenKeys = new Set(taken.map(([key]) => String(key)));
      sent = sent.filter((item) => !withSlot(item).some(({ key }) => takenKeys.has(key)));
    }
    if (sent.length === 0) return mark(items, []);
    const writes = sent.flatMap(withSlot);
    const rows = writes.map((write) => {
      const values = toValues(write);
      return `(${text(write.key)}, ${COLUMNS.map((column) => values[column]).join(', ')})`;
    });
    try {
      await this.connection.write(
        `INSERT INTO ${this.tables.records} (id, ${COLUMNS.join(', ')}) VALUES ${rows.join(', ')}`,
        { hasRecord: writes.some(({ record }) => record) },
      );
      return mark(items, sent);
    } catch (error) {
      if (hasErrno(error, ERRNO.duplicateKey)) return mark(items, []);
      throw error;
    }
  }

  /** Writes each row anew, unless it has changed since it was read. */
  private async replaceAll(items: Replacement[]): Promise<boolean[]> {
    const sent = firstPerKey(items);
    await this.readUnlocked(sent);
    return mark(items, await this.update(sent, toValues, ({ seen }) => seen.unchanged));
  }

  /** The common case: stores a record if the key is still its claim's. */
  private async completeOwnAll(items: OwnResult[]): Promise<boolean[]> {
    let sent = firstPerKey(items);
    // A first write that is by itself can hold up no other, and saves the round trip.
    if (items.length > 1 || items[0]?.mayBeLocked) sent = await this.keepOwn(sent);
    const stored = await this.update(
      sent,
      ({ claim, record }) => ({ record: bytes(record), expires_at: later(claim.ttl) }),
      ({ claim }) => `token = ${text(claim.token)}`,
    );
    return mark(items, stored);
  }

  private async renewAll(items: KeyClaim[]): Promise<void[]> {
    const sent = sortByKey(items);
    const rows = sent.map(({ key, claim: { token, lease, ttl } }) =>
      [text(key), text(token), later(lease), later(lease + ttl)].join(', '),
    );
    await this.connection.write(`
      INSERT INTO ${this.tables.leases} (id, token, lease_end, expires_at) VALUES (${rows.join('), (')})
      ON DUPLICATE KEY UPDATE lease_end = ${caseByKey(sent, ({ claim }) => later(claim.lease))},
        expires_at = ${caseByKey(sent, ({ claim }) => later(claim.lease + claim.ttl))}`);
    return items.map(() => undefined);
  }

  private async releaseAll(items: KeyClaim[]): Promise<void[]> {
    const sent = await this.keepOwn(items);
    if (sent.length > 0) {
      await this.deleteWhere(this.tables.records, sent, caseByKey(sent, isUnfinished));
    }
    return items.map(() => undefined);
  }

  private async abandonAll(items: KeyClaim[]): Promise<void[]> {
    await this.update(
      await this.keepOwn(items),
      ({ claim }) => ({ token: text(''), lease_end: NOW, expires_at: later(claim.ttl) }),
      isUnfinished,
    );
    return items.map(() => undefined);
  }

  private async commitStatusAll(items: KeyClaim[]): Promise<CommitStatus[]> {
    const rows = await this.readUnlocked(items);
    return items.map(({ key, claim }) => {
      const row = rows.get(key);
      if (row?.token !== claim.token) return 'lost';
      return row.isDone ? 'committed' : 'rolled back';
    });
  }

  /** It waits for a transaction that has locked the row. */
  async delete(key: string): Promise<boolean> {
    return (await this.deleteWhere(this.tables.records, [{ key }], 'TRUE')) === 1;
  }

  /** Deletes a row unless it has changed since it was read. */
  async deleteUnchanged(key: string, row: KeyRow): Promise<boolean> {
    const sql = `${NO_SAFE_UPDATES} DELETE ${this.tables.records} FROM ${this.unlockedRow(key, row.unchanged)}`;
    return (await this.connection.write(sql).catch(explainLock)) === 1;
  }

  /** The old record is sent as its hash, since a packet may have room for only one. */
  async replaceRecord(
    key: string,
    old: Buffer,
    { record, token, ttl }: RecordChange,
  ): Promise<boolean> {
    const hash = createHash('sha256').update(old).digest();
    const condition = `expires_at > ${NOW} AND UNHEX(SHA2(record, 256)) = ${bytes(hash)}`;
    // A completed key has no use for `lease_end`. With it the row changes, and so counts, even if its record does not.
    const changes = [`record = ${bytes(record)}`, `lease_end = ${NOW}`];
    if (token !== undefined) changes.push(`token = ${text(token)}`);
    if (ttl !== undefined) changes.push(`expires_at = ${later(ttl)}`);
    const sql = `${NO_SAFE_UPDATES} UPDATE ${this.unlockedRow(key, condition)} SET ${changes.join(', ')}`;
    return (await this.connection.write(sql, { hasRecord: true }).catch(explainLock)) === 1;
  }

  /** The tables of a write to one row, which fails if that is locked. A write takes no NOWAIT, but a subquery does. */
  private unlockedRow(key: string, condition: string): string {
    return `(SELECT id FROM ${this.byKey} WHERE id = ${text(key)} AND ${condition} LIMIT 1 FOR UPDATE NOWAIT) free
      STRAIGHT_JOIN ${this.byKey} ON ${this.tables.records}.id = free.id`;
  }

  sortsAsBytes(): boolean {
    return true;
  }

  /** A page of keys without their records. It is cut before the join, so that no plan can sort the whole table. */
  async readPage(comparison: '=' | '>=' | '>', key: string): Promise<ListedRow[]> {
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

  async prunePage(signal?: AbortSignal): Promise<PrunedPage> {
    const { records, leases } = this.tables;
    const isRenewed = `EXISTS (SELECT 1 FROM ${leases} l WHERE l.id = r.id AND l.token = r.token AND l.expires_at > ${NOW})`;
    let hasMore = false;
    // A DELETE by `expires_at` would lock gaps in that index, and hold up claims. So the keys are read first.
    const pruneFrom = async (table: string, condition: string): Promise<number> => {
      signal?.throwIfAborted();
      const due = await this.connection.read(
        `SELECT id FROM ${table} r WHERE expires_at <= ${NOW} AND ${condition} LIMIT ${PRUNE_ROWS}`,
      );
      const keys = due.map(([key]) => ({ key: String(key) }));
      const count = keys.length > 0 ? await this.deleteExpired(table, keys, signal) : 0;
      hasMore ||= keys.length === PRUNE_ROWS && count > 0;
      return count;
    };
    const count = await pruneFrom(
      records,
      `NOT ${IS_SPACER} AND (record IS NOT NULL OR NOT ${isRenewed})`,
    );
    await pruneFrom(records, IS_SPACER);
    await pruneFrom(leases, 'TRUE');
    return { records: count, hasMore };
  }

  /** Leaves the rows that a transaction has locked, which it finds by halving. */
  private async deleteExpired(
    table: string,
    keys: BatchItem[],
    signal?: AbortSignal,
  ): Promise<number> {
    try {
      signal?.throwIfAborted();
      await this.connection.read(lockingRead(table, keys));
      signal?.throwIfAborted();
      return await this.deleteWhere(table, keys, `expires_at <= ${NOW}`);
    } catch (error) {
      if (!hasErrno(error, ERRNO.locked)) throw error;
    }
    if (keys.length === 1) return 0;
    const half = Math.ceil(keys.length / 2);
    const count = await this.deleteExpired(table, keys.slice(0, half), signal);
    return count + (await this.deleteExpired(table, keys.slice(half), signal));
  }

  /** The rows as they are now. Throws if a transaction has locked one of them. */
  private async readUnlocked(
    items: BatchItem[],
  ): Promise<Map<string, { token: string; isDone: boolean }>> {
    const sql = lockingRead(this.tables.records, items, 'token, record IS NOT NULL');
    const rows = await this.connection.read(sql).catch(explainLock);
    return new Map(
      rows.map(([key, token, isDone]) => [
        String(key),
        { token: String(token), isDone: String(isDone) === '1' },
      ]),
    );
  }

  /** The items whose key is still their claim's. Throws if a transaction has locked a row. */
  private async keepOwn<Item extends KeyClaim>(items: Item[]): Promise<Item[]> {
    const rows = await this.readUnlocked(items);
    return items.filter(({ key, claim }) => rows.get(key)?.token === claim.token);
  }

  /** Gives the items back if all were written, and none if some were not. */
  private async update<Item extends BatchItem>(
    items: Item[],
    toChanges: (item: Item) => Partial<Values>,
    toCondition: (item: Item) => string,
  ): Promise<Item[]> {
    if (items.length === 0) return [];
    const rows = items.map((item) => ({ key: item.key, changes: toChanges(item) }));
    const assignments = COLUMNS.filter((column) => rows[0]?.changes[column]).map(
      (column) => `${column} = ${caseByKey(rows, ({ changes }) => String(changes[column]))}`,
    );
    const count = await this.connection.write(
      `UPDATE ${this.byKey} SET ${assignments.join(', ')} WHERE id IN ${keyList(items)} AND ${caseByKey(items, toCondition)}`,
      { hasRecord: items.some(({ record }) => record) },
    );
    return count === items.length ? items : [];
  }

  /** Only this form of DELETE takes an index hint. */
  private deleteWhere(table: string, items: BatchItem[], condition: string): Promise<number> {
    return this.connection.write(
      `DELETE ${table} FROM ${table} FORCE INDEX (PRIMARY) WHERE id IN ${keyList(items)} AND ${condition}`,
    );
  }

  /** Half of what a packet holds, since a statement names each key several times. */
  private batch<Item extends BatchItem, Result>(
    run: RunBatch<Item, Result>,
  ): (item: Item) => Promise<Result> {
    return batched(run, { isOutage, maxBytes: this.tables.maxRecordSize / 2 });
  }
}

/**
 * It must pass over no spacer. SKIP LOCKED would go on to the row after a locked one, and for key columns
 * alone MariaDB would scan a small table.
 */
function lockingRead(table: string, items: BatchItem[], columns = 'expires_at'): string {
  return `SELECT id, ${columns} FROM ${table} FORCE INDEX (PRIMARY) WHERE id IN ${keyList(items)} FOR UPDATE NOWAIT`;
}

function withSlot(write: RowWrite): RowWrite[] {
  return write.slot ? [write.slot, write] : [write];
}

function explainLock(error: unknown): never {
  throw hasErrno(error, ERRNO.locked) ? new KeyLockedError() : error;
}

/** Says of each item whether it is one of `written`. */
function mark<Item>(items: Item[], written: Item[]): boolean[] {
  const isWritten = new Set(written);
  return items.map((item) => isWritten.has(item));
}

/** A time of the row `r`, or of its renewal `l` if that is later. */
function renewed(column: string): string {
  return `GREATEST(r.${column}, COALESCE(l.${column}, r.${column}))`;
}

function isUnfinished({ claim }: KeyClaim): string {
  return `token = ${text(claim.token)} AND record IS NULL`;
}

function toValues({ claim, takeover, record }: RowWrite): Values {
  const lease = record ? 0 : claim.lease;
  return {
    token: text(claim.token),
    fingerprint: text(claim.fingerprint),
    takeover: takeover ? '1' : '0',
    lease_end: later(lease),
    expires_at: later(lease + claim.ttl),
    record: record ? bytes(record) : 'NULL',
  };
}

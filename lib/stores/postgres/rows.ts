import type {
  ClaimResult,
  CommitStatus,
  KeyState,
  RecordChange,
  StoreEntry,
} from '../../engine/store.js';
import { batched, firstPerKey, sortByKey, type BatchItem, type RunBatch } from '../batcher.js';
import { answerClaim, inUse, type HeldKey, type KeyClaim } from '../claim-rule.js';
import { PAGE_ROWS, type ListedRow } from '../sql/listing.js';
import type { PrunedPage } from '../sql/pruner.js';
import { isOutage, type PostgresStoreConnection } from './connection.js';
import type { Tables } from './schema.js';

export interface Completion extends KeyClaim {
  readonly record: Buffer;
  /** A transaction has written this claim's row, and may still hold it. */
  readonly mayBeLocked: boolean;
}

/** `now()` stands still for a whole transaction, and the app's may be long. */
export const NOW = 'statement_timestamp()';

/** Of a row of `seen`. */
const STATE = `CASE WHEN expired THEN 'expired' WHEN record IS NOT NULL THEN 'completed'
                    WHEN lapsed THEN 'abandoned' ELSE 'running' END`;

/** The columns that `toEntry` reads. */
const ENTRY = `${STATE} AS state, fingerprint, CASE WHEN NOT expired THEN encode(record, 'base64') END AS record`;

/**
 * A claim sees the outbox as it was when its statement began, and a whole attempt could come and go before the claim
 * wins. So that view counts only if it is under this many milliseconds old, and no such claim is released sooner.
 */
export const SHORTEST_HOLD = 5;

const PRUNE_ROWS = 1000;

/** Bytes past which the planner looks a key up, and does not scan for it. */
const LARGE_TABLE = 1024 * 1024;
const SIZE_CHECK_INTERVAL = 1000;

/**
 * The statements that the store runs on its own connections. Those that a request needs are batched, and
 * read their items from the table `c`. They look each key up in a LATERAL subquery, since for a join the
 * planner might read the whole table.
 */
export class PostgresRows {
  readonly claimNew = batch((items: KeyClaim[]) => this.claimNewAll(items));
  readonly claimExisting = batch((items: KeyClaim[]) => this.claimExistingAll(items));
  readonly renew = batch((items: KeyClaim[]) => this.renewAll(items));
  readonly completeOwn = batch((items: Completion[]) => this.completeOwnAll(items));
  readonly upsert = batch((items: Completion[]) => this.upsertAll(items));
  readonly release = batch((items: KeyClaim[]) => this.releaseAll(items, false));
  readonly abandon = batch((items: KeyClaim[]) => this.releaseAll(items, true));
  readonly get = batch((items: BatchItem[]) => this.getAll(items));
  readonly commitStatus = batch((items: KeyClaim[]) => this.commitStatusAll(items));

  private readonly records: string;
  private readonly leases: string;
  /** The row of `c.key` with its renewal counted in. It takes no lock, so it never waits for a transaction. */
  private readonly seen: string;
  private sizeCheckedAt = -Infinity;
  private seenLargeAt = -Infinity;

  constructor(
    private readonly connection: PostgresStoreConnection,
    { records, leases }: Tables,
  ) {
    this.records = records;
    this.leases = leases;
    this.seen = `LATERAL (
      SELECT r.token, r.fingerprint, r.takeover, r.record, r.expires_at,
             greatest(r.expires_at, l.expires_at) <= ${NOW} AS expired,
             greatest(r.lease_end, l.lease_end) <= ${NOW} AS lapsed
      FROM ${records} r LEFT JOIN ${leases} l ON l.key = r.key AND l.token = r.token AND r.record IS NULL
      WHERE r.key = c.key LIMIT 1) seen`;
  }

  /**
   * The two common cases: wins an absent key, and reads a completed one. Undefined for any other. With an `outbox`, it
   * says if the key has no rows there, and is not prepared, since a plan for an empty outbox would scan a full one.
   */
  async claimNewAll(items: KeyClaim[], outbox?: string): Promise<(ClaimResult | undefined)[]> {
    const hasNoRows = outbox
      ? `clock_timestamp() < now() + interval '${SHORTEST_HOLD} ms'
         AND NOT EXISTS (SELECT FROM ${outbox} o WHERE o.key = r.key OFFSET 0)`
      : 'false';
    const rows = await this.connection.queryBatch<
      'key' | 'token' | 'fingerprint' | 'record' | 'has_no_rows'
    >(
      sortByKey(firstPerKey(items)).map(toClaimColumns),
      (c) => `
        WITH asked AS (
          SELECT c.*, r.fingerprint AS held, r.record, r.expires_at FROM ${c}
          LEFT JOIN LATERAL (SELECT fingerprint, record, expires_at FROM ${this.records} WHERE key = c.key LIMIT 1) r ON true),
        won AS (
          INSERT INTO ${this.records} AS r (key, token, fingerprint, takeover, lease_end, expires_at)
          SELECT key, token, fingerprint, false, ${later('lease')}, ${later('lease + ttl')} FROM asked
          WHERE held IS NULL ${limitLockWait(items)} ON CONFLICT DO NOTHING
          RETURNING key, token, (${hasNoRows})::text AS has_no_rows)
        SELECT *, NULL AS fingerprint, NULL AS record FROM won
        UNION ALL SELECT key, NULL, NULL, held, encode(record, 'base64') FROM asked
        WHERE record IS NOT NULL AND expires_at > ${NOW}`,
      { prepare: !outbox && this.shouldPrepare(items) },
    );
    const found = byKey(rows);
    return items.map(({ key, claim }) => {
      const row = found.get(key);
      if (row?.token === claim.token) {
        return {
          state: 'acquired',
          takeover: false,
          ...(row.has_no_rows === 'true' && { hasNoRows: true }),
        };
      }
      return row?.token === null ? toEntry({ ...row, state: 'completed' }) : undefined;
    });
  }

  /** Reads a key, and takes it if it has expired or may be taken over. Undefined if it has no row. */
  private async claimExistingAll(items: KeyClaim[]): Promise<(ClaimResult | undefined)[]> {
    const rows = await this.connection.queryBatch<EntryColumn | 'token' | 'takeover' | 'winner'>(
      items.map((item) => ({ ...toClaimColumns(item), may_take_over: item.claim.mayTakeOver })),
      (c) => `
        WITH asked AS MATERIALIZED (
          SELECT DISTINCT ON (c.key) c.key, c.token AS new_token, c.fingerprint AS new_fingerprint, c.lease, c.ttl, seen.*,
            expired OR (record IS NULL AND lapsed AND c.may_take_over
                        AND seen.token <> c.token AND seen.fingerprint = c.fingerprint) AS is_free
          FROM ${c}, ${this.seen} ORDER BY c.key, is_free DESC),
        locked AS MATERIALIZED (
          SELECT a.* FROM asked a, LATERAL (
            SELECT FROM ${this.records} WHERE a.is_free AND key = a.key AND token = a.token AND expires_at = a.expires_at
            FOR UPDATE SKIP LOCKED) r),
        taken AS (
          UPDATE ${this.records} r SET token = new_token, fingerprint = new_fingerprint, takeover = NOT expired,
            record = NULL, lease_end = ${later('lease')}, expires_at = ${later('lease + ttl')}
          FROM locked WHERE r.key = locked.key RETURNING r.key, r.token AS winner)
        SELECT key, token, takeover::text, winner, ${ENTRY} FROM asked LEFT JOIN taken USING (key)`,
    );
    const found = byKey(rows);
    return items.map(({ key, claim }) => {
      const row = found.get(key);
      if (!row) return undefined;
      const entry = toEntry(row);
      if (row.winner === claim.token) return { state: 'acquired', takeover: entry !== undefined };
      if (row.winner !== null) return inUse(claim);
      const held: HeldKey = { token: row.token, takeover: row.takeover === 'true', entry };
      return answerClaim(held, claim) ?? inUse(claim);
    });
  }

  /**
   * Renewals go to a table of their own. In the record's row they would wait for the app's
   * transaction once `completeIn` has locked it, and before that break one under REPEATABLE READ.
   */
  private async renewAll(items: KeyClaim[]): Promise<boolean[]> {
    const rows = await this.connection.queryBatch<'key' | 'token'>(
      items.map(toClaimColumns),
      (c) => `
        WITH ours AS MATERIALIZED (
          SELECT DISTINCT ON (c.key) c.*, record IS NULL AS unfinished FROM ${c}, ${this.seen}
          WHERE seen.token = c.token AND NOT expired ORDER BY c.key),
        renewed AS (
          INSERT INTO ${this.leases} (key, token, lease_end, expires_at)
          SELECT key, token, ${later('lease')}, ${later('lease + ttl')} FROM ours WHERE unfinished
          ON CONFLICT (key, token) DO UPDATE SET lease_end = excluded.lease_end, expires_at = excluded.expires_at)
        SELECT key, token FROM ours`,
    );
    const renewed = byKey(rows);
    return items.map(({ key, claim }) => renewed.get(key)?.token === claim.token);
  }

  /** The common case: stores a record if the key is still its claim's, and nothing has locked it. */
  private async completeOwnAll(items: Completion[]): Promise<boolean[]> {
    const sent = firstPerKey(items);
    const rows = await this.connection.queryBatch<'key'>(
      sent.map(({ key, claim: { token, ttl }, record }) => ({ key, token, ttl, record })),
      (c) => `
        WITH ours AS MATERIALIZED (
          SELECT c.*, r.ctid AS id FROM ${c},
          LATERAL (SELECT ctid FROM ${this.records} WHERE key = c.key AND token = c.token FOR UPDATE SKIP LOCKED) r)
        UPDATE ${this.records} r SET record = ours.record, expires_at = ${later('ours.ttl')} FROM ours
        WHERE r.key = ours.key AND r.ctid = ours.id AND r.ctid = ANY (ARRAY(SELECT id FROM ours)) RETURNING r.key`,
      { prepare: this.shouldPrepare(items) },
    );
    const updated = byKey(rows);
    const stored = new Set(sent.filter(({ key }) => updated.has(key)));
    return items.map((item) => stored.has(item));
  }

  /**
   * Stores a record unless the key is another claim's. Undefined if the key changed meanwhile. NOWAIT fails
   * while the claim's own transaction is open, since a write that waited could land after a rollback.
   */
  private async upsertAll(items: Completion[]): Promise<(boolean | undefined)[]> {
    const sent = new Set(sortByKey(firstPerKey(items)));
    const rows = await this.connection.queryBatch<'key' | 'token' | 'written'>(
      [...sent].map((item) => ({
        ...toClaimColumns(item),
        record: item.record,
        may_be_locked: item.mayBeLocked,
      })),
      (c) => `
        WITH asked AS MATERIALIZED (
          SELECT c.*, seen.token AS holder, seen.expired, (
            SELECT true FROM ${this.records} WHERE c.may_be_locked AND key = c.key AND token = c.token FOR UPDATE NOWAIT)
          FROM ${c} LEFT JOIN ${this.seen} ON true),
        written AS (
          INSERT INTO ${this.records} AS r (key, token, fingerprint, takeover, lease_end, expires_at, record)
          SELECT key, token, fingerprint, false, ${NOW}, ${later('ttl')}, record FROM asked
          WHERE (holder IS NULL OR holder = token OR expired) ${limitLockWait(items)}
          ON CONFLICT (key) DO UPDATE SET token = excluded.token, fingerprint = excluded.fingerprint,
            expires_at = excluded.expires_at, record = excluded.record
          WHERE r.token = excluded.token
            OR (r.expires_at <= ${NOW} AND (r.key, r.token) IN (SELECT key, holder FROM asked WHERE expired))
          RETURNING key, token)
        SELECT key, token, 'true' AS written FROM written
        UNION ALL SELECT key, holder, 'false' FROM asked WHERE holder <> token AND NOT expired`,
    );
    const holders = byKey(rows);
    return items.map((item) => {
      const holder = holders.get(item.key);
      if (holder && holder.token !== item.claim.token) return false;
      return holder?.written === 'true' && sent.has(item) ? true : undefined;
    });
  }

  /** Removes a claim's unfinished row, or leaves it abandoned. False if a transaction has locked it. */
  private async releaseAll(items: KeyClaim[], abandon: boolean): Promise<boolean[]> {
    const unfinished = `FROM ${this.records} WHERE key = c.key AND token = c.token AND record IS NULL`;
    const rows = await this.connection.queryBatch<'key' | 'token'>(
      items.map(toClaimColumns),
      (c) => `
        WITH ours AS MATERIALIZED (
          SELECT c.*, free.stays FROM ${c} CROSS JOIN LATERAL (SELECT ${unfinished} LIMIT 1) seen
          LEFT JOIN LATERAL (SELECT takeover OR ${abandon} AS stays ${unfinished} FOR UPDATE SKIP LOCKED) free ON true),
        removed AS (DELETE FROM ${this.records} WHERE key = ANY (ARRAY(SELECT key FROM ours WHERE NOT stays))),
        abandoned AS (
          UPDATE ${this.records} r SET token = '', lease_end = ${NOW}, expires_at = ${later('ttl')}
          FROM ours WHERE r.key = ours.key AND stays)
        SELECT key, token FROM ours WHERE stays IS NULL`,
    );
    const locked = byKey(rows);
    return items.map(({ key, claim }) => locked.get(key)?.token !== claim.token);
  }

  private async getAll(items: BatchItem[]): Promise<(StoreEntry | undefined)[]> {
    const rows = await this.connection.queryBatch<EntryColumn>(
      firstPerKey(items).map(({ key }) => ({ key })),
      (c) => `SELECT key, ${ENTRY} FROM ${c}, ${this.seen}`,
    );
    const entries = new Map(rows.map((row) => [row.key, toEntry(row)]));
    return items.map(({ key }) => entries.get(key));
  }

  /** A row that cannot be locked is still in the hands of its transaction. */
  private async commitStatusAll(items: KeyClaim[]): Promise<CommitStatus[]> {
    const ours = `SELECT record IS NOT NULL AS done FROM ${this.records} WHERE key = c.key AND token = c.token`;
    const rows = await this.connection.queryBatch<'key' | 'token' | 'status'>(
      items.map(toClaimColumns),
      (c) => `
        SELECT key, token, CASE WHEN seen.done OR free.done THEN 'committed'
                                WHEN free.done IS NULL THEN 'open' ELSE 'rolled back' END AS status
        FROM ${c} CROSS JOIN LATERAL (${ours} LIMIT 1) seen
        LEFT JOIN LATERAL (${ours} AND NOT seen.done FOR UPDATE SKIP LOCKED) free ON true`,
    );
    const found = byKey(rows);
    return items.map(({ key, claim }) => {
      const row = found.get(key);
      return row?.token === claim.token ? (row.status as CommitStatus) : 'lost';
    });
  }

  /** Says whether the row was live. It waits for a transaction that has locked it. */
  async delete(key: string): Promise<boolean> {
    const { rowCount } = await this.connection.query(
      `WITH removed AS (DELETE FROM ${this.records} WHERE key = $1)
       SELECT FROM (VALUES ($1::text)) c (key), ${this.seen} WHERE NOT expired`,
      [key],
    );
    return rowCount === 1;
  }

  /** Leaves a locked row, since the transaction that has written its result may still commit. */
  async deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    const { rowCount } = await this.connection.query(
      `WITH matching AS (
         SELECT token, expires_at, record IS NULL AS unfinished FROM (VALUES ($1::text)) c (key), ${this.seen}
         WHERE ${STATE} = $2 AND token = coalesce($3::text, token)),
       locked AS (
         SELECT r.key FROM ${this.records} r, matching m
         WHERE r.key = $1 AND r.token = m.token AND r.expires_at = m.expires_at AND (r.record IS NULL) = m.unfinished
         FOR UPDATE OF r SKIP LOCKED)
       DELETE FROM ${this.records} WHERE key = $1 AND EXISTS (SELECT FROM locked)`,
      [key, state, token ?? null],
    );
    return rowCount === 1;
  }

  /** Leaves a locked row, as `deleteIf` does. */
  async replaceRecord(key: string, old: Buffer, change: RecordChange): Promise<boolean> {
    const { rowCount } = await this.connection.query(
      `UPDATE ${this.records}
       SET record = $3, token = coalesce($4::text, token), expires_at = coalesce(${later('$5::float8')}, expires_at)
       WHERE key = $1 AND EXISTS (
         SELECT FROM ${this.records} WHERE key = $1 AND record = $2 AND expires_at > ${NOW} FOR UPDATE SKIP LOCKED)`,
      [key, old, change.record, change.token ?? null, change.ttl ?? null],
    );
    return rowCount === 1;
  }

  /** A page of keys without their records. */
  async readPage(comparison: '=' | '>=' | '>', key: string): Promise<ListedRow[]> {
    const rows = await this.connection.select<'key' | 'state' | 'time_left'>(
      `SELECT r.key, CASE WHEN r.done THEN 'completed' WHEN greatest(r.lease_end, l.lease_end) <= ${NOW}
                          THEN 'abandoned' ELSE 'running' END AS state,
              ceil(extract(epoch FROM greatest(r.expires_at, l.expires_at) - ${NOW}) * 1000)::text AS time_left
       FROM (SELECT key, token, lease_end, expires_at, record IS NOT NULL AS done FROM ${this.records}
             WHERE key ${comparison} $1 ORDER BY key LIMIT ${PAGE_ROWS}) r
       LEFT JOIN LATERAL (
         SELECT lease_end, expires_at FROM ${this.leases} WHERE key = r.key AND token = r.token AND NOT r.done LIMIT 1) l ON true
       ORDER BY r.key`,
      [key],
    );
    return rows.map((row) => [row.key, row.state, row.time_left]);
  }

  /** A migration tool may have left out the column's COLLATE "C". */
  async sortsAsBytes(): Promise<boolean> {
    const [collation] = await this.connection.select<'name'>(
      `SELECT pg_collation_for((SELECT key FROM ${this.records} LIMIT 0)) AS name`,
    );
    return collation?.name === '"C"';
  }

  async prunePage(signal?: AbortSignal): Promise<PrunedPage> {
    const isRenewed = `EXISTS (
      SELECT FROM ${this.leases} l WHERE l.key = r.key AND l.token = r.token AND l.expires_at > ${NOW})`;
    const records = await this.deleteExpired(
      this.records,
      `AND (record IS NOT NULL OR NOT ${isRenewed})`,
    );
    signal?.throwIfAborted();
    const leases = await this.deleteExpired(this.leases);
    return { records, hasMore: Math.max(records, leases) >= PRUNE_ROWS };
  }

  /**
   * Planning is about half the cost of the common statements. But a plan that was made for a small table goes
   * on scanning it as it grows, once for each key. So a batch is prepared only if the table was just seen large.
   */
  private shouldPrepare(items: unknown[]): boolean {
    if (items.length === 1) return true;
    const now = performance.now();
    if (now - this.sizeCheckedAt > SIZE_CHECK_INTERVAL) {
      this.sizeCheckedAt = now;
      const sql = `SELECT WHERE pg_relation_size($1::text::regclass) > ${LARGE_TABLE}`;
      this.connection.query(sql, [this.records]).then(
        ({ rowCount }) => (this.seenLargeAt = rowCount ? now : -Infinity),
        () => undefined,
      );
    }
    return now - this.seenLargeAt < 2 * SIZE_CHECK_INTERVAL;
  }

  /** The conditions are repeated, because two partitions of a table may each have a row with that ctid. */
  private async deleteExpired(table: string, condition = ''): Promise<number> {
    const expired = `FROM ${table} r WHERE expires_at <= ${NOW} ${condition}`;
    const { rowCount } = await this.connection.query(
      `DELETE ${expired} AND ctid = ANY (ARRAY(SELECT ctid ${expired} LIMIT ${PRUNE_ROWS} FOR UPDATE SKIP LOCKED))`,
    );
    return rowCount ?? 0;
  }
}

function batch<Item extends BatchItem, Result>(
  run: RunBatch<Item, Result>,
): (item: Item) => Promise<Result> {
  return batched(run, { isOutage });
}

/** An INSERT cannot skip a row that an open transaction holds. So a batch soon fails, and is split up. */
export function limitLockWait(items: unknown[]): string {
  return items.length > 1
    ? `AND (SELECT set_config('lock_timeout', '50ms', true)) IS NOT NULL`
    : '';
}

export function later(milliseconds: string): string {
  return `${NOW} + (${milliseconds}) * interval '1 millisecond'`;
}

function toClaimColumns({ key, claim }: KeyClaim): Record<string, string | number> {
  const { token, fingerprint, lease, ttl } = claim;
  return { key, token, fingerprint, lease, ttl };
}

function byKey<Row extends { key: string }>(rows: Row[]): Map<string, Row> {
  return new Map(rows.map((row) => [row.key, row]));
}

type EntryColumn = 'key' | 'state' | 'fingerprint' | 'record';

function toEntry(row: Record<EntryColumn, string>): StoreEntry | undefined {
  const { state, fingerprint, record } = row;
  if (state === 'completed') return { state, fingerprint, record: Buffer.from(record, 'base64') };
  return state === 'running' || state === 'abandoned' ? { state, fingerprint } : undefined;
}

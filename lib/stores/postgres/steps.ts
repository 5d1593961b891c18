import type { StepStart } from '../../engine/store.js';
import type { RowChange, RowVersion } from '../../follow-ups/outbox.js';
import { batched, sortByKey, type BatchItem } from '../batcher.js';
import { isOutage, type PostgresStoreConnection } from './connection.js';
import type { OutboxTable } from './outbox-table.js';
import { later, limitLockWait, NOW, type Completion } from './rows.js';

/** One of two writes, which share their columns: a step's record, or the row of its undo with the step's value as `record`. */
interface StepEnd extends Required<BatchItem> {
  /** The claim's token, or the row's version as it was seen. */
  readonly token: string;
  readonly ttl: number;
  /** These are empty for a record. */
  readonly id: string;
  readonly version: string;
  readonly name: string;
  readonly state: string;
}

/**
 * The statements by which a step takes two commits, one to start and one to end. They cover the common case.
 * What they leave undone is done by the statements of the records and of the outbox, which also explain a fault.
 */
export class PostgresSteps {
  private readonly startPlain = batched((items: StepStart[]) => this.startAll(items), { isOutage });
  private readonly startWithRow: (item: StepStart) => Promise<number | undefined>;
  private readonly end: (item: StepEnd) => Promise<boolean | undefined>;

  constructor(
    private readonly connection: PostgresStoreConnection,
    private readonly records: string,
    table: OutboxTable,
  ) {
    this.startWithRow = table.batchedIfUsable((items, outbox) => this.startAll(items, outbox));
    this.end = table.batchedIfUsable((items, outbox) => this.endAll(items, outbox));
  }

  async start(start: StepStart): Promise<number> {
    return (await (start.row ? this.startWithRow(start) : this.startPlain(start))) ?? 0;
  }

  /** Stores a record if the key is still its claim's. It shares a commit with a `saveValue` of the same moment. */
  complete({ key, claim: { token, ttl }, record }: Completion): Promise<boolean | undefined> {
    return this.end({ key, token, ttl, record, id: '', version: '', name: '', state: '' });
  }

  async saveValue(seen: RowVersion, change: RowChange): Promise<boolean | undefined> {
    const { version, name, state, dueIn, data: record } = change;
    if (!record || dueIn !== undefined) return false;
    const { key, id, version: token } = seen;
    return this.end({ key, token, ttl: 0, record, id, version, name, state });
  }

  /** It only inserts, so no plan of it scans a table, and it is always prepared. */
  private async startAll(items: StepStart[], outbox?: string): Promise<number[]> {
    const columns = 'key, token, fingerprint, takeover, lease_end, expires_at';
    const queued = `, queued AS (
      INSERT INTO ${outbox} (key, id, version, name, due_at, state, data)
      SELECT parent, id, version, name, ${later('due_in')}, state, data FROM asked JOIN claimed USING (token)
      ON CONFLICT DO NOTHING RETURNING version)`;
    const rows = await this.connection.queryBatch<'token'>(
      sortByKey(items).map(toStartColumns),
      (c) => `
        WITH asked AS (SELECT * FROM ${c}),
        indexed AS (
          INSERT INTO ${this.records} (${columns}, record)
          SELECT slot, slot_token, fingerprint, false, ${NOW}, ${later('ttl')}, slot_record FROM asked
          WHERE true ${limitLockWait(items)} ON CONFLICT DO NOTHING RETURNING token AS slot_token),
        claimed AS (
          INSERT INTO ${this.records} (${columns})
          SELECT key, token, fingerprint, false, ${later('lease')}, ${later('lease + ttl')}
          FROM asked JOIN indexed USING (slot_token) ON CONFLICT DO NOTHING RETURNING token)${outbox ? queued : ''}
        SELECT token FROM claimed UNION ALL SELECT * FROM indexed ${outbox ? 'UNION ALL SELECT * FROM queued' : ''}`,
      { prepare: true },
    );
    const written = new Set<string | undefined>(rows.map(({ token }) => token));
    return items.map(
      ({ slot, claim, row }) =>
        [slot.claim.token, claim.token, row?.version].filter((token) => written.has(token)).length,
    );
  }

  private async endAll(items: StepEnd[], outbox: string): Promise<boolean[]> {
    const update = (name: string, table: string, condition: string, changes: string): string => `
      free_${name} AS MATERIALIZED (
        SELECT a.*, t.ctid AS place FROM asked a,
        LATERAL (SELECT ctid FROM ${table} WHERE key = a.key AND ${condition} FOR UPDATE SKIP LOCKED) t),
      ${name} AS (
        UPDATE ${table} t SET ${changes} FROM free_${name} f
        WHERE t.key = f.key AND t.ctid = f.place AND t.ctid = ANY (ARRAY(SELECT place FROM free_${name}))
        RETURNING f.item::text)`;
    const record = `record = f.record, expires_at = ${later('f.ttl')}`;
    const value = 'version = f.version, name = f.name, state = f.state, data = f.record';
    const rows = await this.connection.queryBatch<'item'>(
      items.map((each, item) => ({ ...each, item })),
      (c) => `
        WITH asked AS (SELECT * FROM ${c}),
        ${update('stored', this.records, `a.id = '' AND token = a.token`, record)},
        ${update('saved', outbox, 'id = a.id AND version = a.token', value)}
        SELECT * FROM stored UNION ALL SELECT * FROM saved`,
    );
    const written = new Set(rows.map(({ item }) => Number(item)));
    return items.map((_, item) => written.has(item));
  }
}

function toStartColumns({
  key,
  claim: { token, fingerprint, lease, ttl },
  slot,
  row,
}: StepStart): Record<string, string | number | Buffer> {
  return {
    ...{ key, token, fingerprint, lease, ttl },
    ...{ slot: slot.key, slot_token: slot.claim.token, slot_record: slot.record },
    ...(row && { parent: row.key, id: row.id, version: row.version, name: row.name }),
    ...(row && { due_in: row.dueIn, state: row.state, data: row.data }),
  };
}

import type { Claim } from '../../engine/store.js';
import type { OutboxRow } from '../../follow-ups/outbox.js';
import { notATransaction } from '../../transactions/adapters/adapter.js';
import { adapterFor, executeIn, hasRow, writeRecordIn } from '../../transactions/adapters/index.js';
import { noteRecord } from '../../transactions/commit-status.js';
import { layersOf } from '../../transactions/error-layers.js';
import { Statement } from '../../transactions/statement.js';
import { listenForCommit } from './commit-listener.js';
import { hasState, SQL_STATE, type PostgresStoreConnection } from './connection.js';
import { explainOutbox } from './schema.js';

/** Tells one database from every other, and from a copy or a replica of itself. */
const DATABASE_ID = `(extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint || '/' ||
  (SELECT oid FROM pg_database WHERE datname = current_database())`;

/** Only an earlier statement can have given the transaction an id, so it is one that is open. */
const HAS_WRITTEN = 'txid_current_if_assigned() IS NOT NULL';

export interface RecordWrite {
  readonly key: string;
  readonly claim: Claim;
  readonly record: Buffer;
  /** They commit with the record. */
  readonly rows: readonly OutboxRow[];
  /** Whether the key must be the claim's. Otherwise it must not be completed. */
  readonly isClaimed: boolean;
}

/** For a key with no claim. A row that is not free loses its token, which fails the statement. */
const TAKE_IF_FREE = `, fingerprint = excluded.fingerprint,
  token = CASE WHEN r.record IS NULL OR r.expires_at <= statement_timestamp() THEN excluded.token ELSE '' END`;

/**
 * The statements that run inside the app's transaction. Not every database library gives rows back,
 * so a statement says "no" by failing.
 */
export class AppTransaction {
  /** Finds the table's schema, since a tenant's transaction may have another `search_path`. */
  static async locate(
    connection: PostgresStoreConnection,
    records: string,
  ): Promise<AppTransaction> {
    const [table] = await connection.select<'name' | 'outbox'>(`
      SELECT format('%s.%I', relnamespace::regnamespace, relname) AS name,
             format('%s.%I', relnamespace::regnamespace, relname || '_outbox') AS outbox FROM pg_class
      WHERE reltype = pg_typeof((SELECT r FROM ${records} r LIMIT 0))::oid`);
    return new AppTransaction(connection, String(table?.name), String(table?.outbox));
  }

  private constructor(
    private readonly connection: PostgresStoreConnection,
    private readonly table: string,
    private readonly outbox: string,
  ) {}

  /** LOCK fails outside a transaction. It takes no snapshot, and only the lock that the write takes anyway. */
  async requireOpen(tx: unknown): Promise<void> {
    try {
      await executeIn(tx, statement(`LOCK TABLE ${this.table} IN ROW EXCLUSIVE MODE`));
    } catch (error) {
      throw hasState(error, SQL_STATE.noTransaction) ? notATransaction() : error;
    }
  }

  /** An error makes PostgreSQL drop a transaction's locks and refuse its further statements. */
  async abort(tx: unknown): Promise<void> {
    await executeIn(tx, statement('SELECT 1 / 0 AS idempotency_lease_lost')).catch(() => undefined);
  }

  /** Writes a record. False if the key is not as it must be, and then the transaction cannot commit. */
  async record(tx: unknown, write: RecordWrite): Promise<boolean> {
    const { claim, record, rows, isClaimed } = write;
    const secrets =
      rows.length > 0 ? [record, Buffer.concat(rows.map(({ data }) => data))] : [record];
    const writeIf = (condition: string): Promise<unknown> =>
      writeRecordIn(tx, secrets, (bytes, data?: Buffer) => {
        const upsert = this.upsert({ ...write, record: bytes }, condition);
        return data ? this.withRows(upsert, rows, data) : upsert;
      });
    const currentTransaction = await listenForCommit(tx);
    const transaction = currentTransaction();
    try {
      // Outside a transaction the record would commit by itself, whatever became of the work. An answer of
      // an unknown shape may hide that the first try has written, and only a claim's write can be repeated.
      if (!isClaimed || !hasRow(await writeIf(HAS_WRITTEN))) {
        await this.requireOpen(tx);
        await writeIf('true');
      }
      if (transaction === currentTransaction()) noteRecord(claim, transaction);
      return true;
    } catch (error) {
      if (hasState(error, SQL_STATE.divisionByZero) || isRowTooNew(error)) return false;
      throw rows.length > 0 ? explainOutbox(error, this.outbox) : error;
    }
  }

  /**
   * A failed statement would abort the app's transaction, and a savepoint could undo its concurrent writes.
   * So the query names only the catalogue, and cannot fail. Nor does it read the claim's row, which under
   * SERIALIZABLE would make unrelated transactions conflict: a snapshot that sees a later commit sees the claim.
   */
  async canJoin(tx: unknown, hasClaim: boolean): Promise<boolean> {
    if (!adapterFor(tx)) return false;
    // Each is digits and slashes, and so safe to put in the next statement.
    const [ours] = await this.connection.select<'database' | 'relation' | 'commit'>(
      `SELECT ${DATABASE_ID} AS database, $1::text::regclass::oid::text AS relation, txid_current()::text AS commit`,
      [this.table],
    );
    if (!ours) return false;
    const conditions = [
      `oid = ${ours.relation}`,
      `${DATABASE_ID} = '${ours.database}'`,
      `current_setting('transaction_read_only') = 'off'`,
      `has_schema_privilege(relnamespace, 'USAGE')`,
      ...['SELECT', 'INSERT', 'UPDATE'].map((right) => `has_table_privilege(oid, '${right}')`),
      ...(hasClaim ? [`txid_visible_in_snapshot(${ours.commit}, txid_current_snapshot())`] : []),
    ];
    const query = `SELECT 1 AS found FROM pg_class WHERE ${conditions.join(' AND ')}`;
    return hasRow(await executeIn(tx, statement(query)));
  }

  /**
   * An UPDATE would read the table, and under SERIALIZABLE that read would make transactions on unrelated keys
   * fail. ON CONFLICT finds the row without one. Unless the row then has the claim's token, the statement divides
   * by zero. That aborts the transaction, which cannot commit without its record even if the app catches the error.
   */
  private upsert({ key, claim, record, isClaimed }: RecordWrite, condition: string): Statement {
    const { token, fingerprint, ttl } = claim;
    const values = sql`SELECT ${key}::text, ${isClaimed ? '' : token}::text, ${fingerprint}::text, false, now(),
      statement_timestamp() + ${ttl}::float8 * interval '1 millisecond', ${record}::bytea`;
    return values
      .between(
        `INSERT INTO ${this.table} AS r (key, token, fingerprint, takeover, lease_end, expires_at, record) `,
        ` WHERE ${condition} ON CONFLICT (key) DO UPDATE
          SET record = excluded.record, expires_at = excluded.expires_at${isClaimed ? '' : TAKE_IF_FREE}`,
      )
      .concat(sql` RETURNING 1 / (token = ${token})::int AS found`);
  }

  /**
   * However many rows there are, they add two parameters, of types that every library can send: `data` has
   * the bytes of all the rows, and a JSON text has the rest, with each row's place in `data`.
   */
  private withRows(upsert: Statement, rows: readonly OutboxRow[], data: Buffer): Statement {
    let end = 0;
    const fields = rows.map(({ key, id, version, name, dueIn, state, data: { length } }) => {
      end += length;
      return { key, id, version, name, due_in: dueIn, state, skip: end - length, length };
    });
    const queued = sql`
      SELECT key, id, version, name, statement_timestamp() + due_in * interval '1 millisecond', state,
             substr(${data}::bytea, skip + 1, length)
      FROM written, json_to_recordset(${JSON.stringify(fields)}::text::json)
        AS f (key text, id text, version text, name text, due_in float8, state text, skip int, length int)`;
    return upsert
      .between(
        'WITH written AS (',
        `), queued AS (INSERT INTO ${this.outbox} (key, id, version, name, due_at, state, data)`,
      )
      .concat(queued.between('', ' ON CONFLICT DO NOTHING) SELECT found FROM written'));
  }
}

/** A serialization failure because the row is newer than the transaction, and not because of the app's own reads. */
function isRowTooNew(error: unknown): boolean {
  return (
    hasState(error, SQL_STATE.serializationFailure) &&
    layersOf(error).some(({ message, originalMessage }) =>
      /concurrent update/.test(String(originalMessage ?? message)),
    )
  );
}

function sql(parts: readonly string[], ...values: unknown[]): Statement {
  return new Statement(parts, values, (position) => `$${position}`);
}

function statement(text: string): Statement {
  return sql([text]);
}

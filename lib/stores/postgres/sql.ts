import { hash } from 'node:crypto';
import { PAGE_ROWS } from '../sql/listing.js';

export type Statements = Record<
  | 'migrate'
  | 'describe'
  | 'stampVersion'
  | 'claimOne'
  | 'claimMany'
  | 'completeOne'
  | 'completeMany'
  | 'claim'
  | 'renew'
  | 'complete'
  | 'release'
  | 'get'
  | 'delete'
  | 'deleteIf'
  | 'timeLeft'
  | 'listFrom'
  | 'listAfter'
  | 'keyCollation'
  | 'pruneRecords'
  | 'pruneLeases'
  | 'fates'
  | 'qualifiedName',
  string
> & { readonly tableNames: unknown[] };

export const PRUNE_BATCH = 1000;
export const SCHEMA_VERSION = 1;
/** Bytes past which the planner looks a key up, and does not scan for it. */
const LARGE_TABLE = 1024 * 1024;

/** `now()` stands still for a whole transaction, and the app's may be long. */
const NOW = 'statement_timestamp()';

/** Of a row of `seen`. */
const STATE = `CASE WHEN record IS NOT NULL THEN 'completed' WHEN lapsed THEN 'abandoned' ELSE 'running' END`;

function quote(identifier: string): string {
  return `"${identifier.replaceAll('"', '""')}"`;
}

function later(milliseconds: string): string {
  return `${NOW} + (${milliseconds}) * interval '1 millisecond'`;
}

/**
 * Renewals go to a table of their own. In the record's row they would wait for the app's
 * transaction once `completeIn` has locked it, and before that break one under REPEATABLE READ.
 */
export function statementsFor(schema: string | undefined, table: string): Statements {
  const [records, leases] = [table, `${table}_leases`].map((name) =>
    schema ? `${quote(schema)}.${quote(name)}` : quote(name),
  );
  const migrationLock = BigInt(`0x${hash('sha256', table).slice(0, 15)}`);

  /** The key's row, read without a lock, so that a duplicate never waits for a transaction. */
  const seen = `
    SELECT r.token, r.fingerprint, r.takeover, r.record, r.expires_at,
           greatest(r.expires_at, l.expires_at) <= ${NOW} AS expired,
           greatest(r.lease_end, l.lease_end) <= ${NOW} AS lapsed
    FROM ${records} r LEFT JOIN ${leases} l ON l.key = r.key AND l.token = r.token AND r.record IS NULL
    WHERE r.key = $1`;

  /** A page of keys without their records. The second LIMIT keeps the planner from reading every renewal for a join. */
  const summaries = (comparison: string): string => `
    SELECT r.key, CASE WHEN r.done THEN 'completed' WHEN greatest(r.lease_end, l.lease_end) <= ${NOW}
                       THEN 'abandoned' ELSE 'running' END AS state,
           ceil(extract(epoch FROM greatest(r.expires_at, l.expires_at) - ${NOW}) * 1000)::text AS time_left
    FROM (SELECT key, token, lease_end, expires_at, record IS NOT NULL AS done FROM ${records}
          WHERE key ${comparison} $1 ORDER BY key LIMIT ${PAGE_ROWS}) r
    LEFT JOIN LATERAL (
      SELECT lease_end, expires_at FROM ${leases} WHERE key = r.key AND token = r.token AND NOT r.done LIMIT 1) l ON true
    ORDER BY r.key`;

  /** The conditions are repeated, because two partitions of a table may each have a row with that ctid. */
  const prune = (from: string, condition = ''): string => `
    DELETE FROM ${from} r WHERE expires_at <= ${NOW} ${condition} AND ctid = ANY (ARRAY(
      SELECT ctid FROM ${from} r WHERE expires_at <= ${NOW} ${condition} LIMIT ${PRUNE_BATCH} FOR UPDATE SKIP LOCKED))`;

  return {
    tableNames: [records, leases],

    // One query string is one transaction, which holds the lock to its end.
    migrate: `SELECT pg_advisory_xact_lock(${migrationLock});

CREATE TABLE IF NOT EXISTS ${records} (
  key text COLLATE "C" PRIMARY KEY,
  token text NOT NULL,
  fingerprint text NOT NULL,
  takeover boolean NOT NULL,
  lease_end timestamptz NOT NULL,
  expires_at timestamptz NOT NULL,
  record bytea
);
CREATE INDEX IF NOT EXISTS ${quote(`${table}_expiry`)} ON ${records} (expires_at);

CREATE TABLE IF NOT EXISTS ${leases} (
  key text COLLATE "C" NOT NULL,
  token text NOT NULL,
  lease_end timestamptz NOT NULL,
  expires_at timestamptz NOT NULL,
  PRIMARY KEY (key, token)
);
`,

    // The two tables' names. It needs no privilege on them, and takes no lock.
    describe: `
      SELECT json_build_object(
        'name', name, 'exists', id IS NOT NULL, 'comment', obj_description(id, 'pg_class'),
        'columns', ARRAY(SELECT attname || ' ' || format_type(atttypid, NULL) FROM pg_attribute WHERE attrelid = id),
        'denied', ARRAY(SELECT privilege FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
                        WHERE NOT has_table_privilege(id, privilege)))::text AS json
      FROM (VALUES (1, $1::text), (2, $2::text)) t (position, name), to_regclass(name) id ORDER BY position`,

    stampVersion: `COMMENT ON TABLE ${records} IS 'nestjs-idempotency schema ${SCHEMA_VERSION}'`,

    // The next four are for the common cases, and are short because planning is much of their cost.
    // key, token, fingerprint, lease, ttl
    claimOne: `
      WITH seen AS (SELECT fingerprint, record, expires_at FROM ${records} WHERE key = $1),
      won AS (
        INSERT INTO ${records} (key, token, fingerprint, takeover, lease_end, expires_at)
        SELECT $1, $2, $3, false, ${later('$4::float8')}, ${later('$4::float8 + $5::float8')}
        WHERE NOT EXISTS (SELECT FROM seen) ON CONFLICT DO NOTHING RETURNING 1)
      SELECT $1 AS key, $2 AS token, 'acquired' AS state, NULL AS fingerprint, NULL AS record FROM won
      UNION ALL SELECT $1, NULL, 'completed', fingerprint, encode(record, 'base64') FROM seen
      WHERE record IS NOT NULL AND expires_at > ${NOW}`,

    // The same as arrays, then the table's name. Keys are inserted in order, so that two batches cannot deadlock.
    // Only a row that an open transaction has inserted can make it wait, and lock_timeout then breaks the batch up.
    claimMany: `
      WITH asked AS (
        SELECT c.*, r.fingerprint AS held, r.record, r.expires_at
        FROM unnest($1::text[], $2::text[], $3::text[], $4::float8[], $5::float8[]) c (key, token, fingerprint, lease, ttl)
        LEFT JOIN LATERAL (SELECT fingerprint, record, expires_at FROM ${records} WHERE key = c.key LIMIT 1) r ON true),
      won AS (
        INSERT INTO ${records} (key, token, fingerprint, takeover, lease_end, expires_at)
        SELECT key, token, fingerprint, false, ${later('lease')}, ${later('lease + ttl')} FROM asked
        WHERE held IS NULL AND (SELECT set_config('lock_timeout', '50ms', true)) IS NOT NULL
        ORDER BY key COLLATE "C" ON CONFLICT DO NOTHING RETURNING key, token)
      SELECT key, token, 'acquired' AS state, NULL AS fingerprint, NULL AS record FROM won
      UNION ALL SELECT key, NULL, 'completed', held, encode(record, 'base64') FROM asked
      WHERE record IS NOT NULL AND expires_at > ${NOW}
      UNION ALL SELECT NULL, NULL, 'large table', NULL, NULL WHERE pg_relation_size($6::text::regclass) > ${LARGE_TABLE}`,

    // key, token, ttl, record
    completeOne: `
      UPDATE ${records} SET record = $4, expires_at = ${later('$3::float8')} WHERE key = $1 AND token = $2`,

    // The same as arrays.
    completeMany: `
      WITH ours AS MATERIALIZED (
        SELECT c.*, r.ctid AS id
        FROM unnest($1::text[], $2::text[], $3::float8[], $4::bytea[]) WITH ORDINALITY c (key, token, ttl, record, position),
        LATERAL (SELECT ctid FROM ${records} WHERE key = c.key AND token = c.token FOR UPDATE SKIP LOCKED) r)
      UPDATE ${records} r SET record = ours.record, expires_at = ${later('ours.ttl')}
      FROM ours WHERE r.key = ours.key AND r.ctid = ours.id AND r.ctid = ANY (ARRAY(SELECT id FROM ours)) RETURNING position::text`,

    // key, token, fingerprint, lease, ttl, may take over. No row means that another claim won the insert.
    claim: `
      WITH seen AS (${seen}),
      inserted AS (
        INSERT INTO ${records} (key, token, fingerprint, takeover, lease_end, expires_at)
        SELECT $1, $2, $3, false, ${later('$4::float8')}, ${later('$4::float8 + $5::float8')}
        WHERE NOT EXISTS (SELECT FROM seen)
        ON CONFLICT (key) DO NOTHING RETURNING takeover),
      open AS (
        SELECT expired FROM seen
        WHERE expired OR (record IS NULL AND token <> $2 AND lapsed AND fingerprint = $3 AND $6::boolean)),
      locked AS (
        SELECT r.key FROM ${records} r, seen, open
        WHERE r.key = $1 AND r.token = seen.token AND r.expires_at = seen.expires_at
        FOR UPDATE OF r SKIP LOCKED),
      taken AS (
        UPDATE ${records} r SET token = $2, fingerprint = $3, takeover = NOT open.expired, record = NULL,
          lease_end = ${later('$4::float8')}, expires_at = ${later('$4::float8 + $5::float8')}
        FROM locked, open WHERE r.key = locked.key RETURNING r.takeover),
      won AS (
        SELECT takeover FROM inserted UNION ALL SELECT takeover FROM taken
        UNION ALL SELECT takeover FROM seen WHERE token = $2 AND record IS NULL AND NOT expired)
      SELECT CASE WHEN takeover THEN 'taken over' ELSE 'acquired' END AS state, NULL AS fingerprint, NULL AS record FROM won
      UNION ALL
      SELECT CASE WHEN EXISTS (SELECT FROM open) THEN 'running' WHEN record IS NOT NULL THEN 'completed'
                  WHEN lapsed THEN 'abandoned' ELSE 'running' END,
             CASE WHEN expired THEN $3 ELSE fingerprint END, encode(record, 'base64')
      FROM seen WHERE NOT EXISTS (SELECT FROM won)`,

    // key, token, lease, ttl
    renew: `
      WITH ours AS (SELECT record FROM (${seen}) seen WHERE token = $2 AND NOT expired),
      renewed AS (
        INSERT INTO ${leases} (key, token, lease_end, expires_at)
        SELECT $1, $2, ${later('$3::float8')}, ${later('$3::float8 + $4::float8')} FROM ours WHERE record IS NULL
        ON CONFLICT (key, token) DO UPDATE SET lease_end = excluded.lease_end, expires_at = excluded.expires_at)
      SELECT FROM ours`,

    // key, token, fingerprint, ttl, record, whether completeIn has run. If it has, and its transaction
    // is still open, NOWAIT fails: a write that waited would land after a rollback.
    complete: `
      WITH seen AS (${seen}),
      unlocked AS (SELECT FROM ${records} WHERE key = $1 AND token = $2 AND $6::boolean FOR UPDATE NOWAIT)
      INSERT INTO ${records} AS r (key, token, fingerprint, takeover, lease_end, expires_at, record)
      SELECT $1, $2, $3, false, ${NOW}, ${later('$4::float8')}, $5 FROM (SELECT count(*) FROM unlocked) checked
      WHERE NOT EXISTS (SELECT FROM seen WHERE token <> $2 AND NOT expired)
      ON CONFLICT (key) DO UPDATE
      SET token = $2, fingerprint = $3, expires_at = excluded.expires_at, record = excluded.record
      WHERE r.token = $2 OR (r.expires_at <= ${NOW} AND (SELECT expired FROM seen))`,

    // key, token, ttl, whether to abandon it. NOWAIT fails while the attempt's own transaction is open, and is retried.
    release: `
      WITH ours AS (
        SELECT key, takeover OR $4::boolean AS stays FROM ${records}
        WHERE key = $1 AND token = $2 AND record IS NULL FOR UPDATE NOWAIT),
      removed AS (DELETE FROM ${records} r USING ours WHERE r.key = ours.key AND NOT ours.stays)
      UPDATE ${records} r SET token = '', lease_end = ${NOW}, expires_at = ${later('$3::float8')}
      FROM ours WHERE r.key = ours.key AND ours.stays`,

    get: `
      SELECT ${STATE} AS state, fingerprint, encode(record, 'base64') AS record
      FROM (${seen}) seen WHERE NOT expired`,

    delete: `
      WITH seen AS (${seen}), removed AS (DELETE FROM ${records} WHERE key = $1)
      SELECT FROM seen WHERE NOT expired`,

    // key, state, token or null. A transaction that has written its result holds the row's lock, and may still commit.
    deleteIf: `
      WITH matching AS (
        SELECT token, expires_at, record IS NULL AS unfinished FROM (${seen}) seen
        WHERE NOT expired AND ${STATE} = $2 AND token = coalesce($3::text, token)),
      locked AS (
        SELECT r.key FROM ${records} r, matching m
        WHERE r.key = $1 AND r.token = m.token AND r.expires_at = m.expires_at AND (r.record IS NULL) = m.unfinished
        FOR UPDATE OF r SKIP LOCKED)
      DELETE FROM ${records} WHERE key = $1 AND EXISTS (SELECT FROM locked)`,

    timeLeft: summaries('='),
    listFrom: summaries('>='),
    listAfter: summaries('>'),

    // A migration tool may have left out the column's COLLATE "C".
    keyCollation: `SELECT pg_collation_for((SELECT key FROM ${records} LIMIT 0)) AS name`,

    pruneRecords: prune(
      `${records}`,
      `AND (record IS NOT NULL OR NOT EXISTS (
        SELECT FROM ${leases} l WHERE l.key = r.key AND l.token = r.token AND l.expires_at > ${NOW}))`,
    ),
    pruneLeases: prune(`${leases}`),

    // Arrays of keys and tokens. A row that cannot be locked is still in the hands of its transaction.
    fates: `
      SELECT CASE WHEN seen.done IS NULL THEN 'lost' WHEN seen.done OR unlocked.done THEN 'committed'
                  WHEN unlocked.done IS NULL THEN 'open' ELSE 'rolled back' END AS fate
      FROM unnest($1::text[], $2::text[]) WITH ORDINALITY c (key, token, position)
      LEFT JOIN LATERAL (
        SELECT record IS NOT NULL AS done FROM ${records} WHERE key = c.key AND token = c.token LIMIT 1) seen ON true
      LEFT JOIN LATERAL (
        SELECT record IS NOT NULL AS done FROM ${records}
        WHERE key = c.key AND token = c.token AND NOT seen.done FOR UPDATE SKIP LOCKED) unlocked ON true
      ORDER BY position`,

    qualifiedName: `
      SELECT format('%s.%I', relnamespace::regnamespace, relname) AS name FROM pg_class
      WHERE reltype = pg_typeof((SELECT r FROM ${records} r LIMIT 0))::oid`,
  };
}

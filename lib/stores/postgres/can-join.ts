import { adapterFor, findsRowIn } from '../../transactions/adapters/index.js';
import { Statement } from '../../transactions/statement.js';
import type { Connection } from './connection.js';

/** Tells one database from every other, and from a copy or a replica of itself. */
const DATABASE = `(extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint || '/' ||
  (SELECT oid FROM pg_database WHERE datname = current_database())`;

/** Each is digits and slashes. */
type Landmarks = Record<'database' | 'relation' | 'transaction', string>;

/**
 * A failed statement would abort the app's transaction, and a savepoint could undo its concurrent writes.
 * So the query names only the catalogue, and cannot fail. Nor does it read the claim's row, which under
 * SERIALIZABLE would make unrelated transactions conflict: a snapshot that sees a later commit sees the claim.
 */
export async function canJoin(
  connection: Connection,
  table: string,
  tx: unknown,
  hasClaim: boolean,
): Promise<boolean> {
  if (!adapterFor(tx)) return false;
  const { rows } = await connection.query(
    `SELECT ${DATABASE} AS database, $1::text::regclass::oid::text AS relation, txid_current()::text AS transaction`,
    [table],
  );
  const { database, relation, transaction } = rows[0] as Landmarks;
  const conditions = [
    `oid = ${relation}`,
    `${DATABASE} = '${database}'`,
    `current_setting('transaction_read_only') = 'off'`,
    `has_schema_privilege(relnamespace, 'USAGE')`,
    ...['SELECT', 'INSERT', 'UPDATE'].map((right) => `has_table_privilege(oid, '${right}')`),
    ...(hasClaim ? [`txid_visible_in_snapshot(${transaction}, txid_current_snapshot())`] : []),
  ];
  const query = `SELECT 1 AS found FROM pg_class WHERE ${conditions.join(' AND ')}`;
  return findsRowIn(tx, new Statement([query], [], String));
}

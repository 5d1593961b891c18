import { compareAndSetStore, type IdempotencyStore } from 'nestjs-idempotency';
import type { Pool } from 'pg';

export const CREATE_TABLE = `CREATE TABLE records (
  key text PRIMARY KEY, value text NOT NULL, version text NOT NULL, expires_at timestamptz NOT NULL
)`;

type Row = { key: string; value: string };

/** The store does not clean up, so a job of yours must delete the rows that are past `expires_at`. */
export function sqlStore(pool: Pool): IdempotencyStore {
  const changesRow = async (sql: string, parameters: unknown[]) =>
    (await pool.query(sql, parameters)).rowCount === 1;

  return compareAndSetStore<string>({
    read: async (key) => {
      const sql = 'SELECT value, version FROM records WHERE key = $1';
      return (await pool.query<{ value: string; version: string }>(sql, [key])).rows[0];
    },
    write: (key, value, version, ttl) => {
      const row = [key, value, crypto.randomUUID(), new Date(Date.now() + ttl)];
      return version === undefined
        ? changesRow('INSERT INTO records VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING', row)
        : changesRow(
            'UPDATE records SET value = $2, version = $3, expires_at = $4 WHERE key = $1 AND version = $5',
            [...row, version],
          );
    },
    remove: (key, version) =>
      changesRow('DELETE FROM records WHERE key = $1 AND version = $2', [key, version]),
    // Optional. Without it, the store cannot list keys.
    async *list(prefix) {
      const sql = 'SELECT key, value FROM records WHERE key > $1 ORDER BY key LIMIT 200';
      for (let last: string | undefined = ''; last !== undefined;) {
        const rows: Row[] = (await pool.query<Row>(sql, [last])).rows;
        yield rows.filter(({ key }) => key.startsWith(prefix));
        last = rows.at(-1)?.key;
      }
    },
  });
}

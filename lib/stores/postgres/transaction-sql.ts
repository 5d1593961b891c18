import type { Claim } from '../../engine/store.js';
import { Statement } from '../../transactions/statement.js';

/** The statements that run inside the app's transactions. Libraries give back no rows, so each speaks by failing. */
export class TransactionSql {
  /** `table` names its schema, since a tenant's transaction may have another `search_path`. */
  constructor(readonly table: string) {}

  /** Fails outside a transaction. It takes no snapshot, and only the lock that the write takes anyway. */
  requireTransaction(): Statement {
    return this.sql`LOCK TABLE ${TABLE} IN ROW EXCLUSIVE MODE`;
  }

  /** An error makes PostgreSQL drop a transaction's locks and refuse its further statements. */
  abort(): Statement {
    return this.sql`SELECT 1 / 0 AS idempotency_lease_lost`;
  }

  /**
   * Completes the claim's row. A lost claim divides by zero, so that the transaction cannot commit even if
   * the app catches the error. An UPDATE would read the table, and under SERIALIZABLE that read would make
   * transactions on unrelated keys fail. ON CONFLICT finds the row without one.
   */
  complete(key: string, { token, ttl }: Claim, record: Buffer): Statement {
    return this.sql`
      WITH written AS (
        INSERT INTO ${TABLE} AS r (key, token, fingerprint, takeover, lease_end, expires_at, record)
        VALUES (${key}, '', '', false, statement_timestamp(),
                statement_timestamp() + ${ttl}::float8 * interval '1 millisecond', ${record})
        ON CONFLICT (key) DO UPDATE SET record = excluded.record, expires_at = excluded.expires_at
        WHERE r.token = ${token} RETURNING r.token)
      SELECT (1 / count(*))::int AS recorded FROM written WHERE token <> ''`;
  }

  /** Writes a key that has no claim, and divides by zero if another transaction has completed it. */
  insert(key: string, { token, fingerprint, ttl }: Claim, record: Buffer): Statement {
    return this.sql`
      WITH written AS (
        INSERT INTO ${TABLE} AS r (key, token, fingerprint, takeover, lease_end, expires_at, record)
        VALUES (${key}, ${token}, ${fingerprint}, false, statement_timestamp(),
                statement_timestamp() + ${ttl}::float8 * interval '1 millisecond', ${record})
        ON CONFLICT (key) DO UPDATE SET token = excluded.token, fingerprint = excluded.fingerprint,
          record = excluded.record, expires_at = excluded.expires_at
        WHERE r.record IS NULL OR r.expires_at <= statement_timestamp() RETURNING 1)
      SELECT (1 / count(*))::int AS recorded FROM written`;
  }

  /** The first thing in each template is the table, and all others are values. */
  private sql([first = '', ...rest]: TemplateStringsArray, ...values: unknown[]): Statement {
    const parts = values[0] === TABLE ? [first + this.table + rest.shift(), ...rest] : [first];
    return new Statement(parts, values.slice(1), (position) => `$${position}`);
  }
}

const TABLE = Symbol('table');

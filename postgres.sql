-- The tables of PostgresStore. This is what migrate() runs for the default table name.
-- For another name, replace idempotency_records throughout.

SELECT pg_advisory_xact_lock(927905909762948354);

CREATE TABLE IF NOT EXISTS "idempotency_records" (
  key text COLLATE "C" PRIMARY KEY,
  token text NOT NULL,
  fingerprint text NOT NULL,
  takeover boolean NOT NULL,
  lease_end timestamptz NOT NULL,
  expires_at timestamptz NOT NULL,
  record bytea
);
CREATE INDEX IF NOT EXISTS "idempotency_records_expiry" ON "idempotency_records" (expires_at);

CREATE TABLE IF NOT EXISTS "idempotency_records_leases" (
  key text COLLATE "C" NOT NULL,
  token text NOT NULL,
  lease_end timestamptz NOT NULL,
  expires_at timestamptz NOT NULL,
  PRIMARY KEY (key, token)
);

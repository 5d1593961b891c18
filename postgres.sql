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

CREATE TABLE IF NOT EXISTS "idempotency_records_outbox" (
  key text COLLATE "C" NOT NULL,
  id text COLLATE "C" NOT NULL,
  version text NOT NULL,
  name text COLLATE "C" NOT NULL,
  due_at timestamptz NOT NULL,
  state text NOT NULL,
  data bytea NOT NULL,
  PRIMARY KEY (key, id)
);
CREATE INDEX IF NOT EXISTS "idempotency_records_due" ON "idempotency_records_outbox" (name, due_at);

-- Closes the tables to the roles of an HTTP API, such as Supabase's anon, if they are open to any.
DO $$
DECLARE
  tables regclass[] := ARRAY[E'"idempotency_records"', E'"idempotency_records_leases"', E'"idempotency_records_outbox"'];
  target regclass;
  acl aclitem[];
  revoked text;
  holder name;
  privilege text;
BEGIN
  FOR target, acl, revoked IN
    SELECT t.oid, relacl, string_agg(quote_ident(rolname), ', ')
    FROM pg_class t, (
      SELECT oid, rolname FROM pg_roles
      WHERE NOT (rolsuper OR rolbypassrls OR rolname = current_user)
        AND (rolname IN ('anon', 'anonymous', 'authenticated', 'web_anon')
          OR NOT rolcanlogin AND pg_has_role(
            (SELECT oid FROM pg_roles WHERE rolname = 'authenticator' AND NOT rolsuper), oid, 'MEMBER'))) api
    WHERE coalesce(pg_partition_root(t.oid), t.oid) = ANY (tables) AND api.oid <> relowner
      AND has_schema_privilege(api.oid, relnamespace, 'USAGE')
      AND (has_any_column_privilege(api.oid, t.oid, 'SELECT, INSERT, UPDATE')
        OR has_table_privilege(api.oid, t.oid, 'DELETE'))
      AND (NOT relrowsecurity OR EXISTS (
        SELECT FROM pg_policy, unnest(polroles) subject
        WHERE polrelid = t.oid AND polpermissive AND (subject = 0 OR pg_has_role(api.oid, subject, 'USAGE'))))
      AND pg_has_role(relowner, 'USAGE')
    GROUP BY t.oid, relacl
  LOOP
    IF EXISTS (SELECT FROM pg_roles WHERE rolname = 'authenticator') THEN
      revoked := revoked || ', PUBLIC';
    END IF;
    EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', target, revoked);
    -- Any other role in use may be the app's, so it gets back what it has just lost.
    -- Groups come first, since their members then need no grant.
    FOR holder, privilege IN
      SELECT rolname, privilege_type FROM aclexplode(acl), pg_roles r
      WHERE privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
        AND (grantee = 0 OR pg_has_role(r.oid, grantee, 'USAGE'))
        AND (rolcanlogin OR r.oid IN (SELECT roleid FROM pg_auth_members))
        AND rolname !~ '^(pg_|authenticator$)'
        AND NOT EXISTS (SELECT FROM (
      SELECT oid, rolname FROM pg_roles
      WHERE NOT (rolsuper OR rolbypassrls OR rolname = current_user)
        AND (rolname IN ('anon', 'anonymous', 'authenticated', 'web_anon')
          OR NOT rolcanlogin AND pg_has_role(
            (SELECT oid FROM pg_roles WHERE rolname = 'authenticator' AND NOT rolsuper), oid, 'MEMBER'))) api
          WHERE pg_has_role(api.oid, r.oid, 'MEMBER'))
      ORDER BY rolcanlogin
    LOOP
      CONTINUE WHEN has_table_privilege(holder, target, privilege);
      EXECUTE format('GRANT %s ON %s TO %I', privilege, target, holder);
    END LOOP;
  END LOOP;
END $$;

import { hash } from 'node:crypto';
import type { StoreWarning } from '../../engine/store.js';
import { misuse } from '../../errors.js';
import { NoOutboxError } from '../../follow-ups/outbox.js';
import { closeToApiRoles, fromOpenTables, HAS_AUTHENTICATOR } from './api-roles.js';
import { hasState, SQL_STATE, type PostgresStoreConnection } from './connection.js';

/** Quoted, and with the schema if the app has named one. */
export interface Tables {
  readonly records: string;
  readonly leases: string;
}

/**
 * Entry n takes the schema from version n - 1 to n. To change the schema, append an entry here and its SQL
 * to postgres.sql, and never edit one that was released. Each must be safe to repeat, since a migration
 * tool may have run it without writing the version. `name` is the records table's bare name.
 */
export const MIGRATIONS: ((tables: Tables, name: string) => string)[] = [
  ({ records, leases }, name) => `
CREATE TABLE IF NOT EXISTS ${records} (
  key text COLLATE "C" PRIMARY KEY,
  token text NOT NULL,
  fingerprint text NOT NULL,
  takeover boolean NOT NULL,
  lease_end timestamptz NOT NULL,
  expires_at timestamptz NOT NULL,
  record bytea
);
CREATE INDEX IF NOT EXISTS ${quote(`${name}_expiry`)} ON ${records} (expires_at);

CREATE TABLE IF NOT EXISTS ${leases} (
  key text COLLATE "C" NOT NULL,
  token text NOT NULL,
  lease_end timestamptz NOT NULL,
  expires_at timestamptz NOT NULL,
  PRIMARY KEY (key, token)
);
`,
];

/** This is no migration: earlier releases refuse a higher version, and only follow-ups need the table. */
export function createOutbox(outbox: string, name: string): string {
  return `
CREATE TABLE IF NOT EXISTS ${outbox} (
  key text COLLATE "C" NOT NULL,
  id text COLLATE "C" NOT NULL,
  version text NOT NULL,
  name text COLLATE "C" NOT NULL,
  due_at timestamptz NOT NULL,
  state text NOT NULL,
  data bytea NOT NULL,
  PRIMARY KEY (key, id)
);
CREATE INDEX IF NOT EXISTS ${quote(`${name}_due`)} ON ${outbox} (name, due_at);
`;
}

/** A table that lacks one of these columns is another library's. */
const TIME = 'timestamp with time zone';
const LEASE_COLUMNS = ['key text', 'token text', `lease_end ${TIME}`, `expires_at ${TIME}`];
const RECORD_COLUMNS = [...LEASE_COLUMNS, 'fingerprint text', 'takeover boolean', 'record bytea'];
const OUTBOX_COLUMNS = [
  'key text',
  'id text',
  'version text',
  'name text',
  `due_at ${TIME}`,
  'state text',
  'data bytea',
];

/**
 * Takes the tables' names. It needs no privilege on them, and takes no lock. `to_regclass` also sees a
 * table that is newer than the statement's snapshot, which would seem to have no columns. So `pg_class` decides.
 * The outbox is in the schema of the records, so that instances which share those share it, whatever their path.
 */
const DESCRIBE = `
  SELECT json_build_object(
    'name', name, 'exists', EXISTS (SELECT FROM pg_class WHERE oid = id),
    'comment', obj_description(id, 'pg_class'),
    'columns', ARRAY(SELECT attname || ' ' || format_type(atttypid, NULL) FROM pg_attribute WHERE attrelid = id),
    'denied', ARRAY(SELECT privilege FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
                    WHERE NOT has_table_privilege(id, privilege)),
    'hasAuthenticator', ${HAS_AUTHENTICATOR},
    'openTo', ARRAY(SELECT rolname ${fromOpenTables('ARRAY[id]')} ORDER BY rolname))::text AS json
  FROM (VALUES (1, $1::text), (2, $2::text),
               (3, (SELECT relnamespace::regnamespace::text FROM pg_class WHERE oid = to_regclass($1::text)) || '.' || $3::text)
       ) t (position, name), to_regclass(name) id ORDER BY position`;

interface TableDescription {
  readonly name: string;
  readonly exists: boolean;
  readonly comment: string | null;
  readonly columns: string[];
  /** The privileges that the role lacks. */
  readonly denied: string[];
  /** Whether the API's own login exists. Without it, a role's name proves nothing. */
  readonly hasAuthenticator: boolean;
  /** The API roles that can reach its rows. */
  readonly openTo: string[];
}

interface Description {
  /** The records and the leases. */
  readonly found: TableDescription[];
  /** It has no name until the records table exists. */
  readonly outbox: TableDescription;
}

type Client = Pick<PostgresStoreConnection, 'query'>;

/** Creates, upgrades and checks the store's tables. A comment on the records table holds the version. */
export class PostgresSchema {
  readonly tables: Tables;
  /** Quoted, and without its schema. */
  readonly outboxName: string;
  private readonly name: string;

  constructor(
    private readonly connection: PostgresStoreConnection,
    table: string,
  ) {
    const [name = '', schema] = table.split('.').reverse();
    const prefix = schema ? `${quote(schema)}.` : '';
    this.name = name;
    this.outboxName = quote(`${name}_outbox`);
    this.tables = { records: prefix + quote(name), leases: prefix + quote(`${name}_leases`) };
  }

  async migrate(): Promise<void> {
    const { found, outbox } = await this.describe();
    await this.migrateKeys(found);
    if (outbox.exists && !(isOurs(outbox) && outbox.openTo.length > 0)) return;
    await this.setUpOutbox().catch((error: unknown) => {
      // Only follow-ups need the table, and they say so if it is missing.
      if (!hasState(error, SQL_STATE.insufficientPrivilege, SQL_STATE.readOnly)) throw error;
    });
  }

  /** The outbox's name, if the role has every right there. A row that it could not remove would run for ever. */
  async locateOutbox(): Promise<string> {
    const { outbox } = await this.describe();
    if (!outbox.exists) throw missingOutbox(this.outboxName);
    if (!isOurs(outbox)) throw foreignOutbox(outbox.name);
    if (outbox.denied.length > 0) throw deniedOutbox(outbox.name);
    return outbox.name;
  }

  private async migrateKeys(found: TableDescription[]): Promise<void> {
    const isCurrent = findVersion(found) === MIGRATIONS.length;
    const isClosed = found.every(({ openTo }) => openTo.length === 0);
    if (isCurrent && isClosed && found[0]?.comment !== null) return;
    await this.applyMigrations().catch((error: unknown) => {
      // Only the owner may write the version and close the tables. The check at boot finds those that are open.
      if (!isCurrent || !hasState(error, SQL_STATE.insufficientPrivilege)) throw error;
    });
  }

  /** What would make every call fail, or expose the keys. In an outage it rejects, and is asked again. */
  async findFaults(): Promise<StoreWarning[]> {
    const warn = (message: string): StoreWarning => ({ message });
    try {
      const { found, outbox } = await this.describe();
      const conflicts = found.flatMap(findConflict);
      if (conflicts.length > 0) return conflicts.map(warn);
      const version = findVersion(found);
      if (version === 0) return [warn(this.connection.missingTableAdvice)];
      if (version < MIGRATIONS.length) {
        return [
          warn(
            `The table ${this.tables.records} has schema ${version}, from an earlier release. Call await store.migrate().`,
          ),
        ];
      }
      const exposure = findExposure(isOurs(outbox) ? [...found, outbox] : found);
      return [...exposure, ...found.flatMap(findMissingPrivileges).map(warn)];
    } catch (error) {
      if (!hasState(error, SQL_STATE.insufficientPrivilege)) throw error;
      return [
        warn(
          `The database role may not use the store's tables: ${(error as Error).message}. ` +
            'Grant it USAGE on their schema, and SELECT, INSERT, UPDATE and DELETE on each.',
        ),
      ];
    }
  }

  /** Runs only those that are due: CREATE INDEX waits for open transactions even if the index exists. */
  private applyMigrations(): Promise<void> {
    const { tables, name } = this;
    return this.underLock(async (client, { found }) => {
      for (const migration of MIGRATIONS.slice(findVersion(found))) {
        await client.query(migration(tables, name));
      }
      await client.query(
        `COMMENT ON TABLE ${tables.records} IS 'nestjs-idempotency schema ${MIGRATIONS.length}'`,
      );
      // This is no migration, since roles and grants come at any time.
      await client.query(closeToApiRoles([tables.records, tables.leases]));
    });
  }

  /** In a transaction of its own, since it takes other rights than a migration, and locks no other table. */
  private setUpOutbox(): Promise<void> {
    return this.underLock(async (client, { outbox }) => {
      if (!outbox.exists) await client.query(createOutbox(outbox.name, this.name));
      if (!outbox.exists || isOurs(outbox)) await client.query(closeToApiRoles([outbox.name]));
    });
  }

  private underLock(change: (client: Client, now: Description) => Promise<void>): Promise<void> {
    const lock = BigInt(`0x${hash('sha256', this.name).slice(0, 15)}`);
    return this.connection.readCommitted(async (client) => {
      await client.query(`SELECT pg_advisory_xact_lock(${lock});`);
      // Read again, since another instance may have migrated while this one waited for the lock.
      await change(client, await this.describe(client));
    });
  }

  private async describe(client: Client = this.connection): Promise<Description> {
    const { records, leases } = this.tables;
    const { rows } = await client.query(DESCRIBE, [records, leases, this.outboxName]);
    const tables = (rows as { json: string }[]).map(
      ({ json }) => JSON.parse(String(json)) as TableDescription,
    );
    return { found: tables.slice(0, 2), outbox: tables[2] as TableDescription };
  }
}

/** Turns the error of a statement that could not use the outbox into advice. */
export function explainOutbox(error: unknown, table: string): unknown {
  if (hasState(error, SQL_STATE.undefinedTable)) return missingOutbox(table);
  if (hasState(error, SQL_STATE.undefinedColumn)) return foreignOutbox(table);
  return hasState(error, SQL_STATE.insufficientPrivilege) ? deniedOutbox(table) : error;
}

function missingOutbox(table: string): NoOutboxError {
  return new NoOutboxError(
    `Follow-ups need the table ${table}, which does not exist. As a role that may create tables, ` +
      'call await store.migrate(), or run nestjs-idempotency/postgres.sql again.',
  );
}

function foreignOutbox(table: string): NoOutboxError {
  return new NoOutboxError(
    `Follow-ups need the table ${table}, but the one of that name is not this library's. ` +
      'Rename it, and call await store.migrate().',
  );
}

function deniedOutbox(table: string): NoOutboxError {
  return new NoOutboxError(
    `Follow-ups need the table ${table}, which the database role may not use. ` +
      `As its owner, run: GRANT SELECT, INSERT, UPDATE, DELETE ON ${table} TO <the app's role>;`,
  );
}

function isOurs({ columns }: TableDescription): boolean {
  return OUTBOX_COLUMNS.every((column) => columns.includes(column));
}

/** 0 if a table is missing. Throws if the tables are not this release's to change. */
function findVersion(tables: TableDescription[]): number {
  const [conflict] = tables.flatMap(findConflict);
  if (conflict) throw misuse(conflict);
  return tables.every(({ exists }) => exists) ? parseVersion(tables[0]?.comment) : 0;
}

/** A table that has no version in its comment, as postgres.sql leaves it, is version 1. */
function parseVersion(comment?: string | null): number {
  return Number(/^nestjs-idempotency schema (\d+)$/.exec(comment ?? '')?.[1] ?? 1);
}

function findConflict(table: TableDescription, index: number): string[] {
  const { name, exists, comment, columns } = table;
  const version = parseVersion(comment);
  if (version > MIGRATIONS.length) {
    return [
      `The table ${name} has schema ${version}, from a later release. Upgrade nestjs-idempotency.`,
    ];
  }
  const lacking = (index === 0 ? RECORD_COLUMNS : LEASE_COLUMNS).filter(
    (column) => !columns.includes(column),
  );
  if (!exists || lacking.length === 0) return [];
  return [
    `The table ${name} is not this library's, since it lacks the columns ${lacking.join(', ')}. ` +
      'Give PostgresStore another name with its table option.',
  ];
}

function findMissingPrivileges({ name, denied }: TableDescription): string[] {
  if (denied.length === 0) return [];
  return [`The database role may not use the table ${name}. Grant it ${denied.join(', ')} there.`];
}

function findExposure(tables: TableDescription[]): StoreWarning[] {
  const roles = [...new Set(tables.flatMap(({ openTo }) => openTo))];
  if (roles.length === 0) return [];
  const message =
    `The roles ${roles.join(', ')} can use the store's tables, so clients of the database's HTTP API could ` +
    "read responses and delete keys. As the tables' owner, call await store.migrate(). " +
    "If they stay open, grant the app's role its own rights on them, and run: " +
    `REVOKE ALL ON ${tables.map(({ name }) => name).join(', ')} FROM PUBLIC, ${roles.map(quote).join(', ')};`;
  return [{ message, mayRunTwice: tables.some(({ hasAuthenticator }) => hasAuthenticator) }];
}

function quote(identifier: string): string {
  return `"${identifier.replaceAll('"', '""')}"`;
}

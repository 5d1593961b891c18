import { NoOutboxError } from '../../follow-ups/outbox.js';
import { ERRNO, hasErrno, type MysqlStoreConnection } from './connection.js';
import { MAX_TEXT_BYTES, NO_SAFE_UPDATES, quote } from './literals.js';

/** The quoted names of the store's tables. */
interface TableNames {
  readonly records: string;
  readonly leases: string;
}

/** The names include the database, since a tenant's connection may be using another. */
export interface LocatedTables extends TableNames {
  readonly maxRecordSize: number;
}

export interface LocatedOutbox {
  readonly table: string;
  readonly maxPacket: number;
}

/** Each table's comment is this and a version. It tells the table from another library's. */
const MARK = 'nestjs-idempotency';
const TEXT = `VARBINARY(${MAX_TEXT_BYTES}) NOT NULL`;

/**
 * Entry n takes the schema from version n - 1 to n. To change the schema, append an entry, and never edit one
 * that was released. MySQL commits each of these statements by itself and two instances may run them at once,
 * so each must be safe to repeat.
 */
export const MIGRATIONS: ((tables: TableNames) => string[])[] = [
  ({ records, leases }) => [
    `CREATE TABLE IF NOT EXISTS ${records} (
      id ${TEXT} PRIMARY KEY,
      token ${TEXT},
      fingerprint ${TEXT},
      takeover BOOLEAN NOT NULL,
      lease_end DATETIME(6) NOT NULL,
      expires_at DATETIME(6) NOT NULL,
      witness VARBINARY(32),
      record LONGBLOB,
      INDEX expiry (expires_at)
    ) ENGINE = InnoDB COMMENT = '${MARK} 1'`,
    // In the record's row, a renewal would wait for the app's transaction once that has locked it.
    `CREATE TABLE IF NOT EXISTS ${leases} (
      id ${TEXT},
      token ${TEXT},
      lease_end DATETIME(6) NOT NULL,
      expires_at DATETIME(6) NOT NULL,
      PRIMARY KEY (id, token),
      INDEX expiry (expires_at)
    ) ENGINE = InnoDB COMMENT = '${MARK} 1'`,
  ],
];

/** Its own comment tells it from the records of a store whose `table` happens to end in `_outbox`. */
const OUTBOX_MARK = `${MARK} outbox 1`;
const OUTBOX = `(
  store_key ${TEXT},
  id VARBINARY(64) NOT NULL,
  version ${TEXT},
  name VARBINARY(400) NOT NULL,
  due_at DATETIME(6) NOT NULL,
  state LONGBLOB NOT NULL,
  data LONGBLOB NOT NULL,
  PRIMARY KEY (store_key, id),
  INDEX due (name, due_at)
) ENGINE = InnoDB COMMENT = '${OUTBOX_MARK}'`;

/** Bytes of a packet that are kept for the rest of a statement. */
const STATEMENT_ROOM = 8192;

/** The tables or the server's settings are not fit for use. The message says what to do. */
class SetUpError extends Error {}

interface FoundTable {
  readonly qualifiedName: string;
  readonly version: number;
}

/** Creates, upgrades and checks the store's tables. The comment on the records table holds the version. */
export class MysqlSchema {
  private readonly database?: string;
  private readonly name: string;

  /** `table` has been checked, and holds nothing that needs an escape. */
  constructor(
    private readonly connection: MysqlStoreConnection,
    table: string,
  ) {
    const [name = '', database] = table.split('.').reverse();
    this.name = name;
    this.database = database;
  }

  async migrate(): Promise<void> {
    const prefix = this.database ? `${quote(this.database)}.` : '';
    await this.migrateKeys(prefix);
    if (await this.describe(`${this.name}_outbox`)) return;
    try {
      await this.connection.write(
        `CREATE TABLE IF NOT EXISTS ${prefix}${quote(`${this.name}_outbox`)} ${OUTBOX}`,
      );
    } catch (error) {
      // Only follow-ups need this table, and they say so when it is missing.
      if (!hasErrno(error, ERRNO.denied, ERRNO.readOnly)) throw error;
    }
  }

  private async migrateKeys(prefix: string): Promise<void> {
    const records = prefix + quote(this.name);
    const leases = prefix + quote(`${this.name}_leases`);
    // Looked up first, so that nothing is made beside a foreign table, and no right to CREATE is needed later.
    const due = MIGRATIONS.slice(await this.findVersion());
    if (due.length === 0) return;
    for (const sql of due.flatMap((migration) => migration({ records, leases }))) {
      await this.connection.write(sql);
    }
    if ((await this.findVersion()) === MIGRATIONS.length) return;
    await this.connection.write(`ALTER TABLE ${records} COMMENT = '${MARK} ${MIGRATIONS.length}'`);
  }

  async locate(): Promise<LocatedTables> {
    const records = await this.require(this.name);
    const leases = await this.require(`${this.name}_leases`);
    if (records.version < MIGRATIONS.length) {
      throw new SetUpError(
        `The table "${this.name}" has schema ${records.version}, from an earlier release. Call await store.migrate().`,
      );
    }
    const packet = await this.readMaxPacket();
    // A byte is sent as two hexadecimal digits.
    const maxRecordSize = Math.floor((packet - STATEMENT_ROOM) / 2);
    return { records: records.qualifiedName, leases: leases.qualifiedName, maxRecordSize };
  }

  async locateOutbox(): Promise<LocatedOutbox> {
    const found = await this.describe(`${this.name}_outbox`);
    if (!found) throw this.noOutbox();
    if (found.mark !== OUTBOX_MARK) {
      throw new NoOutboxError(
        `Follow-ups need the table "${this.name}_outbox", but that is not one that MysqlStore made: ` +
          `those use InnoDB and have the comment '${OUTBOX_MARK}'. Rename it, and call await store.migrate().`,
      );
    }
    // A follow-up that could be taken but not removed would run again and again.
    await this.tryWrites(found.qualifiedName);
    return { table: found.qualifiedName, maxPacket: await this.readMaxPacket() };
  }

  /** The server hides a table from a user with no rights on it, so the advice covers both. */
  noOutbox(): NoOutboxError {
    return new NoOutboxError(
      `Follow-ups need the table "${this.name}_outbox", which does not exist or may not be used. ` +
        'Call await store.migrate() as a user who may create tables, ' +
        "and grant the app's user SELECT, INSERT, UPDATE and DELETE on it.",
    );
  }

  /** What would make every call fail. In an outage it rejects, and is asked again. */
  async findFaults(): Promise<string[]> {
    try {
      const { records, leases } = await this.locate();
      for (const table of [records, leases]) await this.tryWrites(table);
      return [];
    } catch (error) {
      if (error instanceof SetUpError) return [error.message];
      if (!hasErrno(error, ERRNO.denied, ERRNO.noTable)) throw error;
      return [
        `MysqlStore needs SELECT, INSERT, UPDATE and DELETE on "${this.name}" and "${this.name}_leases". ` +
          `The server said: ${(error as Error).message}`,
      ];
    }
  }

  private async tryWrites(table: string): Promise<void> {
    await this.connection.write(`INSERT INTO ${table} SELECT * FROM ${table} WHERE FALSE`);
    await this.connection.write(
      `${NO_SAFE_UPDATES} UPDATE ${table} SET id = id WHERE FALSE LIMIT 1`,
    );
    await this.connection.write(`${NO_SAFE_UPDATES} DELETE FROM ${table} WHERE FALSE LIMIT 1`);
  }

  /** 0 if a table is missing. */
  private async findVersion(): Promise<number> {
    const [records, leases] = [await this.find(this.name), await this.find(`${this.name}_leases`)];
    return records && leases ? records.version : 0;
  }

  private async require(name: string): Promise<FoundTable> {
    const table = await this.find(name);
    if (table) return table;
    throw new SetUpError(
      `The table "${name}" does not exist, or this database user has no rights on it. ` +
        'Call await store.migrate() at start-up, and name the database in the URL or the pool.',
    );
  }

  /** `mark` is the comment of an InnoDB table. */
  private async describe(
    name: string,
  ): Promise<{ qualifiedName: string; mark?: string } | undefined> {
    const [row] = await this.connection.read(`
      SELECT CAST(CONVERT(table_schema USING utf8mb4) AS BINARY), table_comment, engine FROM information_schema.tables
      WHERE table_schema = ${this.database ? `'${this.database}'` : 'DATABASE()'} AND table_name = '${name}'`);
    if (!row) return undefined;
    const [database = '', comment, engine] = row.map(String);
    const qualifiedName = `${quote(database)}.${quote(name)}`;
    return { qualifiedName, mark: engine === 'InnoDB' ? comment : undefined };
  }

  private async find(name: string): Promise<FoundTable | undefined> {
    const found = await this.describe(name);
    if (!found) return undefined;
    const version = Number(new RegExp(`^${MARK} (\\d+)$`).exec(found.mark ?? '')?.[1]);
    if (!version) {
      throw new SetUpError(
        `The table "${name}" is not one that MysqlStore made: those use InnoDB and have the comment '${MARK} 1'. ` +
          'Give the store another name with its table option.',
      );
    }
    if (version > MIGRATIONS.length) {
      throw new SetUpError(
        `The table "${name}" has schema ${version}, from a later release. Upgrade nestjs-idempotency.`,
      );
    }
    return { qualifiedName: found.qualifiedName, version };
  }

  /** It also refuses unsafe settings. */
  private async readMaxPacket(): Promise<number> {
    const rows = await this.connection.read(`SHOW SESSION VARIABLES WHERE Variable_name IN
      ('autocommit', 'max_allowed_packet', 'transaction_isolation', 'tx_isolation')`);
    const settings = new Map(rows.map(([name, value]) => [String(name), String(value)]));
    const isolation = settings.get('transaction_isolation') ?? settings.get('tx_isolation');
    // With the first a claim would never commit. With the second a result would replay before it has.
    if (settings.get('autocommit') === 'OFF' || isolation === 'READ-UNCOMMITTED') {
      throw new SetUpError(
        'MysqlStore needs connections with autocommit on, and an isolation level above READ UNCOMMITTED. ' +
          'Change those settings on the pool or the server.',
      );
    }
    return Number(settings.get('max_allowed_packet'));
  }
}

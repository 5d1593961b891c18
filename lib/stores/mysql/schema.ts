import type { Connection } from './connection.js';
import { ERRNO, hasErrno } from './errors.js';
import { MAX_TEXT_BYTES, quote } from './literals.js';

/** Quoted, and with their database, since a tenant's connection may be using another. */
export interface Tables {
  readonly records: string;
  readonly leases: string;
}

export interface Layout extends Tables {
  readonly maxRecordSize: number;
}

/** The tables or the server's settings are not fit for use. The message says what to do. */
export class SetUpError extends Error {}

/** Each table's comment. It tells the table from another library's, and gives its version. */
const MARK = 'nestjs-idempotency 1';
const TEXT = `VARBINARY(${MAX_TEXT_BYTES}) NOT NULL`;

/** Bytes of a packet that are kept for the rest of a statement. */
const STATEMENT_ROOM = 8192;

const RECORDS = `
  id ${TEXT} PRIMARY KEY,
  token ${TEXT},
  fingerprint ${TEXT},
  takeover BOOLEAN NOT NULL,
  lease_end DATETIME(6) NOT NULL,
  expires_at DATETIME(6) NOT NULL,
  witness VARBINARY(32),
  record LONGBLOB,
  INDEX expiry (expires_at)`;

/** In the record's row, a renewal would wait for the app's transaction once that has locked it. */
const LEASES = `
  id ${TEXT},
  token ${TEXT},
  lease_end DATETIME(6) NOT NULL,
  expires_at DATETIME(6) NOT NULL,
  PRIMARY KEY (id, token),
  INDEX expiry (expires_at)`;

/** Makes, finds and checks the store's two tables. */
export class Schema {
  private readonly database?: string;
  private readonly name: string;

  /** `table` has been checked, and holds nothing that needs an escape. */
  constructor(
    private readonly connection: Connection,
    table: string,
  ) {
    const [name = '', database] = table.split('.').reverse();
    this.name = name;
    this.database = database;
  }

  async migrate(): Promise<void> {
    const prefix = this.database ? `${quote(this.database)}.` : '';
    const wanted = [
      { name: this.name, columns: RECORDS },
      { name: `${this.name}_leases`, columns: LEASES },
    ];
    // Looked up first, so that nothing is made beside a foreign table, and no right to CREATE is needed later.
    const found = await Promise.all(wanted.map(({ name }) => this.find(name)));
    for (const { name, columns } of wanted.filter((_table, index) => !found[index])) {
      await this.connection.write(
        `CREATE TABLE IF NOT EXISTS ${prefix}${quote(name)} (${columns}) ENGINE = InnoDB COMMENT = '${MARK}'`,
      );
    }
  }

  async locate(): Promise<Layout> {
    const records = await this.require(this.name);
    const leases = await this.require(`${this.name}_leases`);
    const packet = Number((await this.safeSettings()).get('max_allowed_packet'));
    // A byte is sent as two hexadecimal digits.
    return { records, leases, maxRecordSize: Math.floor((packet - STATEMENT_ROOM) / 2) };
  }

  /** An outage gives no warning here, since the claims report it. */
  async warnings(): Promise<string[]> {
    try {
      const { records, leases } = await this.locate();
      for (const table of [records, leases]) {
        await this.connection.write(`INSERT INTO ${table} SELECT * FROM ${table} WHERE FALSE`);
        await this.connection.write(`UPDATE ${table} SET token = token WHERE FALSE LIMIT 1`);
        await this.connection.write(`DELETE FROM ${table} WHERE FALSE LIMIT 1`);
      }
      return [];
    } catch (error) {
      if (error instanceof SetUpError) return [error.message];
      if (!hasErrno(error, ERRNO.denied, ERRNO.noTable)) return [];
      return [
        `MysqlStore needs SELECT, INSERT, UPDATE and DELETE on "${this.name}" and "${this.name}_leases". ` +
          `The server said: ${(error as Error).message}`,
      ];
    }
  }

  private async require(name: string): Promise<string> {
    const table = await this.find(name);
    if (table) return table;
    throw new SetUpError(
      `The table "${name}" does not exist, or this database user has no rights on it. ` +
        'Call await store.migrate() at start-up, and name the database in the URL or the pool.',
    );
  }

  private async find(name: string): Promise<string | undefined> {
    const [row] = await this.connection.read(`
      SELECT CAST(CONVERT(table_schema USING utf8mb4) AS BINARY), table_comment, engine FROM information_schema.tables
      WHERE table_schema = ${this.database ? `'${this.database}'` : 'DATABASE()'} AND table_name = '${name}'`);
    if (!row) return undefined;
    const [database = '', comment, engine] = row.map(String);
    if (comment === MARK && engine === 'InnoDB') return `${quote(database)}.${quote(name)}`;
    throw new SetUpError(
      `The table "${name}" is not one that MysqlStore made: those use InnoDB and have the comment '${MARK}'. ` +
        'Give the store another name with its table option.',
    );
  }

  private async safeSettings(): Promise<Map<string, string>> {
    const rows = await this.connection.read(`SHOW SESSION VARIABLES WHERE Variable_name IN
      ('autocommit', 'max_allowed_packet', 'transaction_isolation', 'tx_isolation')`);
    const settings = new Map(rows.map(([name, value]) => [String(name), String(value)]));
    const isolation = settings.get('transaction_isolation') ?? settings.get('tx_isolation');
    // With the first a claim would never commit. With the second a result would replay before it has.
    if (settings.get('autocommit') === 'OFF' || isolation === 'READ-UNCOMMITTED') {
      throw new SetUpError(
        'MysqlStore needs connections with autocommit on, and an isolation level above READ UNCOMMITTED.',
      );
    }
    return settings;
  }
}

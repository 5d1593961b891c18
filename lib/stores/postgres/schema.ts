import { misuse } from '../../errors.js';
import type { Connection } from './connection.js';
import { SCHEMA_VERSION, type Statements } from './sql.js';
import { hasState, SQL_STATE } from './sql-state.js';

const TIME = 'timestamp with time zone';
const LEASE_COLUMNS = ['key text', 'token text', `lease_end ${TIME}`, `expires_at ${TIME}`];
const RECORD_COLUMNS = [...LEASE_COLUMNS, 'fingerprint text', 'takeover boolean', 'record bytea'];

/** What the catalogue says of one of the two tables. */
interface Table {
  readonly name: string;
  readonly exists: boolean;
  readonly comment: string | null;
  readonly columns: string[];
  /** The privileges that the role lacks. */
  readonly denied: string[];
}

/** Creates and checks the store's tables. A comment on the first holds the schema's version. */
export class Schema {
  constructor(
    private readonly connection: Connection,
    private readonly sql: Statements,
  ) {}

  async migrate(): Promise<void> {
    // If this fails, so will the next statement, and that one reports it.
    let tables = await this.describe().catch(() => []);
    refuseForeign(tables);
    // Not run needlessly: CREATE INDEX waits for open transactions and holds up claims, even if the index exists.
    if (tables.length === 0 || tables.some(({ exists }) => !exists)) {
      await this.connection.query(this.sql.migrate);
      tables = await this.describe();
      refuseForeign(tables);
    }
    if (tables[0]?.comment !== null) return;
    await this.connection.query(this.sql.stampVersion).catch((error: unknown) => {
      // Only the owner may comment, and tables with no comment are version 1.
      if (!hasState(error, SQL_STATE.insufficientPrivilege)) throw error;
    });
  }

  /** What would make every call fail. */
  async faults(): Promise<string[]> {
    try {
      const tables = await this.describe();
      const [missing] = tables.filter(({ exists }) => !exists);
      const foreign = tables.flatMap(foreignFault);
      if (foreign.length > 0) return foreign;
      return missing ? [this.connection.missingTableAdvice] : tables.flatMap(deniedFault);
    } catch (error) {
      if (!hasState(error, SQL_STATE.insufficientPrivilege)) return [];
      return [`The database role may not use the store's tables: ${(error as Error).message}.`];
    }
  }

  private async describe(): Promise<Table[]> {
    const { rows } = await this.connection.query(this.sql.describe, this.sql.tableNames);
    return (rows as { json: string }[]).map(({ json }) => JSON.parse(String(json)) as Table);
  }
}

function refuseForeign(tables: Table[]): void {
  const [fault] = tables.flatMap(foreignFault);
  if (fault) throw misuse(fault);
}

function foreignFault({ name, exists, comment, columns }: Table, index: number): string[] {
  const version = Number(/^nestjs-idempotency schema (\d+)$/.exec(comment ?? '')?.[1]);
  if (version > SCHEMA_VERSION) {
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

function deniedFault({ name, denied }: Table): string[] {
  if (denied.length === 0) return [];
  return [`The database role may not use the table ${name}. Grant it ${denied.join(', ')} there.`];
}

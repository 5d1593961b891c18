import { check, IsDuration, Rule } from '../../core/options/check.js';
import { IdempotencyConfigError } from '../../core/options/config.error.js';
import { toMilliseconds, type Duration } from '../../core/options/duration.js';
import { misuse } from '../../core/errors.js';
import type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  SqlFunction,
  StoreEntry,
  StoreInfo,
  Transaction,
} from '../../core/engine/store.js';
import { after } from '../../core/engine/timers.js';
import { Connection, type PostgresPool } from './connection.js';
import { PRUNE_BATCH, statementsFor, type Statements } from './sql.js';
import { hasState, SQL_STATE } from './sql-state.js';

/** Options of `PostgresStore`. */
export interface PostgresStoreOptions {
  /** `name` or `schema.name`. Services that share a database each need their own. Default `'idempotency_records'`. */
  table?: string;
  /** How often expired rows are pruned. Default `'1m'`. */
  cleanupInterval?: Duration;
}

/** PostgreSQL cuts a name at 63 bytes, and two more names are made from this one. */
const MAX_TABLE_BYTES = 56;

class Schema {
  @Rule((value) => {
    const name =
      typeof value === 'string' ? /^(?:[^.\0]+\.)?([^.\0]+)$/.exec(value)?.[1] : undefined;
    return (
      (!name?.trim() || Buffer.byteLength(name) > MAX_TABLE_BYTES) &&
      `Write a name of at most ${MAX_TABLE_BYTES} bytes, such as 'idempotency_records' or 'billing.idempotency_records'.`
    );
  })
  table: unknown;
  @IsDuration() cleanupInterval: unknown;
}

interface Row {
  state: ClaimResult['state'];
  takeover: boolean;
  fingerprint: string;
  record: Buffer;
}

/** Keeps keys in PostgreSQL through the app's own `pg` pool, and can record inside the app's transaction. */
export class PostgresStore implements IdempotencyStore {
  readonly info: StoreInfo;
  private readonly sql: Statements;
  private readonly connection: Connection;
  private readonly cleanupInterval: number;
  private readonly inTransaction = new WeakSet<Claim>();
  private pruner?: NodeJS.Timeout;

  constructor(pool: PostgresPool, options: PostgresStoreOptions = {}) {
    // A single client would put the store's statements inside the app's transactions.
    if (typeof (pool as Partial<PostgresPool> | undefined)?.totalCount !== 'number') {
      const fix = 'Pass a pg pool first, as in new PostgresStore(new Pool({ connectionString })).';
      throw new IdempotencyConfigError('INVALID_OPTION', {
        option: 'PostgresStore.pool',
        value: pool,
        fix,
      });
    }
    check(Schema, options, { parent: 'PostgresStore' });
    const { table = 'idempotency_records', cleanupInterval = '1m' } = options;
    const [name = '', schema] = table.split('.').reverse();
    this.sql = statementsFor(schema, name);
    this.connection = new Connection(pool, table);
    this.cleanupInterval = toMilliseconds(cleanupInterval);
    this.info = { type: 'PostgresStore', shared: true, atomic: true, prefix: table };
  }

  /** Creates the tables if they are missing. Many instances may run it at once. */
  async migrate(): Promise<void> {
    // CREATE INDEX waits for open transactions, and holds up claims, even if the index exists.
    const isMigrated = await this.get('').then(
      () => true,
      () => false,
    );
    if (!isMigrated) await this.connection.query(this.sql.migrate);
  }

  async claim(
    key: string,
    { token, fingerprint, lease, ttl, mayTakeOver }: Claim,
  ): Promise<ClaimResult> {
    this.pruner ??= this.schedulePruning();
    for (;;) {
      const { rows } = await this.connection.query(this.sql.claim, [
        key,
        token,
        fingerprint,
        lease,
        ttl,
        mayTakeOver,
      ]);
      const [row] = rows as Row[];
      if (row) {
        return row.state === 'acquired'
          ? { state: row.state, takeover: row.takeover }
          : entryOf(row);
      }
    }
  }

  async renew(key: string, { token, lease, ttl }: Claim): Promise<boolean> {
    return (await this.connection.query(this.sql.renew, [key, token, lease, ttl])).rowCount === 1;
  }

  async complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const { token, fingerprint, ttl } = claim;
    const parameters = [key, token, fingerprint, ttl, record, this.inTransaction.has(claim)];
    return (await this.connection.query(this.sql.complete, parameters)).rowCount === 1;
  }

  async release(key: string, { token, ttl }: Claim): Promise<void> {
    await this.connection.query(this.sql.release, [key, token, ttl]);
  }

  async get(key: string): Promise<StoreEntry | undefined> {
    const [row] = (await this.connection.query(this.sql.get, [key])).rows as Row[];
    return row && entryOf(row);
  }

  async delete(key: string): Promise<boolean> {
    return (await this.connection.query(this.sql.delete, [key])).rowCount === 1;
  }

  async completeIn(tx: Transaction, key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const run = sqlFunctionOf(tx);
    try {
      if ((await run(this.sql.requireTransaction, [])) === undefined) {
        throw misuse(
          "The function given to completeIn() returned nothing. Return the driver's promise from it.",
        );
      }
      await run(this.sql.completeIn, [key, claim.token, claim.ttl, record]);
      this.inTransaction.add(claim);
      return true;
    } catch (error) {
      if (hasState(error, SQL_STATE.divisionByZero)) return false;
      throw hasState(error, SQL_STATE.noTransaction) ? notATransaction() : error;
    }
  }

  /** Deletes expired rows in batches and says how many records went. The store also does this by itself. */
  async prune(): Promise<number> {
    const pruneAll = async (statement: string): Promise<number> => {
      const count = (await this.connection.query(statement)).rowCount ?? 0;
      return count < PRUNE_BATCH ? count : count + (await pruneAll(statement));
    };
    const count = await pruneAll(this.sql.pruneRecords);
    await pruneAll(this.sql.pruneLeases);
    return count;
  }

  /** Warns if the tables are missing or cannot be read. */
  check(): Promise<string[]> {
    return this.get('').then(
      () => [],
      (error: Error) => (hasState(error, SQL_STATE.undefinedTable) ? [error.message] : []),
    );
  }

  /** Stops pruning until the next claim. The app's pool stays open. */
  onShutdown(): void {
    clearTimeout(this.pruner);
    this.pruner = undefined;
  }

  private schedulePruning(): NodeJS.Timeout {
    const timer = after(this.cleanupInterval, () => {
      // An outage is reported by the claims, and the next round catches up.
      void this.prune()
        .catch(() => undefined)
        .then(() => this.pruner === timer && timer.refresh());
    });
    return timer.unref();
  }
}

function entryOf({ state, fingerprint, record }: Row): StoreEntry {
  return state === 'completed'
    ? { state, fingerprint, record }
    : { state: state as 'running' | 'abandoned', fingerprint };
}

function sqlFunctionOf(tx: Transaction): SqlFunction {
  if (typeof tx === 'function') return tx;
  if (typeof (tx as Partial<typeof tx> | undefined)?.query !== 'function') throw notATransaction();
  return (sql, parameters) => tx.query(sql, parameters);
}

function notATransaction(): Error {
  return misuse(
    'completeIn() needs an open transaction, which a pool is not. Pass the pg client that ran BEGIN, ' +
      "a TypeORM transaction's manager or query runner, or a function (sql, parameters) that runs SQL in it.",
  );
}

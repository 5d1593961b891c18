import { check, IsDuration, Rule } from '../../options/check.js';
import { HIDDEN, IdempotencyConfigError } from '../../options/config.error.js';
import { toMilliseconds, type Duration } from '../../options/duration.js';
import type {
  Claim,
  ClaimResult,
  CommitStatus,
  KeyState,
  StoredKey,
  StoreEntry,
  StoreInfo,
  StoreWarning,
  TransactionalStore,
} from '../../engine/store.js';
import { notATransaction } from '../../transactions/adapters/adapter.js';
import { executeIn } from '../../transactions/adapters/index.js';
import type { Statement } from '../../transactions/statement.js';
import { Batcher, type BatchOperation } from '../batcher.js';
import { listKeys, timeLeftIn, type ListedRow } from '../sql/listing.js';
import { Pruner } from '../sql/pruner.js';
import { BatchPlans } from './batch-plans.js';
import { canJoin } from './can-join.js';
import { Connection } from './connection.js';
import {
  askingFates,
  claiming,
  completing,
  entryOf,
  type Completion,
  type KeyClaim,
  type Row,
} from './operations.js';
import { borrowedPools, ownPools, type Pools, type PostgresPool } from './pools.js';
import { Schema } from './schema.js';
import { PRUNE_BATCH, statementsFor, type Statements } from './sql.js';
import { hasState, isRowTooNew, SQL_STATE } from './sql-state.js';
import { inTransaction } from './transaction.js';
import { TransactionSql } from './transaction-sql.js';

/** Options of `PostgresStore`. */
export interface PostgresStoreOptions {
  /**
   * The table's name, as `name` or `schema.name`. Services that share a database each need their own.
   * @default 'idempotency_records'
   */
  table?: string;
  /**
   * How often the store deletes expired rows.
   * @default '1m'
   */
  cleanupInterval?: Duration;
  /**
   * Whether the most frequent statements are prepared. The store stops preparing if a pooler loses one.
   * @default true
   */
  prepare?: boolean;
}

/** PostgreSQL cuts a name at 63 bytes, and two more names are made from this one. */
const MAX_TABLE_BYTES = 56;

class OptionsSchema {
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
  @Rule((value) => typeof value !== 'boolean' && 'Write true or false, without quotes.')
  prepare: unknown;
}

/** A larger record is sent alone, so that it slows no batch down. */
const MAX_BATCHED_RECORD = 32 * 1024;

/**
 * Keeps keys in PostgreSQL, and can record inside the app's transactions.
 *
 * @example
 * const store = new PostgresStore(process.env.DATABASE_URL);
 * await store.migrate();
 */
export class PostgresStore implements TransactionalStore {
  readonly info: StoreInfo;
  private readonly sql: Statements;
  private readonly pools: Pools;
  private readonly connection: Connection;
  private readonly schema: Schema;
  private readonly claims: Batcher<KeyClaim, ClaimResult>;
  private readonly completing: BatchOperation<Completion, boolean>;
  private readonly completions: Batcher<Completion, boolean>;
  private readonly fates: Batcher<KeyClaim, CommitStatus>;
  private readonly pruner: Pruner;
  private readonly inTransaction = new WeakSet<Claim>();
  private transactionSql?: Promise<TransactionSql>;

  /** With a URL it opens a small pool of its own, whose connections the app's transactions cannot take. */
  constructor(pool: PostgresPool | string | undefined, options: PostgresStoreOptions = {}) {
    this.pools = poolsOf(pool);
    check(OptionsSchema, options, { parent: 'PostgresStore' });
    const { table = 'idempotency_records', cleanupInterval = '1m', prepare = true } = options;
    const [name = '', schema] = table.split('.').reverse();
    this.sql = statementsFor(schema, name);
    this.connection = new Connection(this.pools, table, prepare);
    this.schema = new Schema(this.connection, this.sql);
    const plans = new BatchPlans(this.connection);
    this.claims = new Batcher(claiming(this.connection, plans, this.sql));
    this.completing = completing(this.connection, plans, this.sql);
    this.completions = new Batcher(this.completing);
    this.fates = new Batcher(askingFates(this.connection, this.sql));
    this.pruner = new Pruner(toMilliseconds(cleanupInterval), () => this.prune());
    this.info = { type: 'PostgresStore', shared: true, atomic: true, prefix: table };
  }

  /** Creates or upgrades the tables, and refuses one that is another library's. Many instances may run it at once. */
  migrate(): Promise<void> {
    return this.schema.migrate();
  }

  async claim(key: string, claim: Claim): Promise<ClaimResult> {
    this.pruner.start();
    // Now, since by the time of a write the app's transactions may hold every connection.
    await this.sqlForTransactions();
    return this.claims.add({ key, claim });
  }

  async renew(key: string, { token, lease, ttl }: Claim): Promise<boolean> {
    return (await this.connection.query(this.sql.renew, [key, token, lease, ttl])).rowCount === 1;
  }

  complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const completion = { key, claim, record, mayBeLocked: this.inTransaction.has(claim) };
    return record.length > MAX_BATCHED_RECORD
      ? this.completing.alone(completion)
      : this.completions.add(completion);
  }

  async release(key: string, { token, ttl }: Claim): Promise<void> {
    await this.connection.query(this.sql.release, [key, token, ttl, false]);
  }

  /** @internal */
  async abandon(key: string, { token, ttl }: Claim): Promise<void> {
    await this.connection.query(this.sql.release, [key, token, ttl, true]);
  }

  async get(key: string): Promise<StoreEntry | undefined> {
    const [row] = (await this.connection.query(this.sql.get, [key])).rows as Row[];
    return row && entryOf(row);
  }

  async delete(key: string): Promise<boolean> {
    return (await this.connection.query(this.sql.delete, [key])).rowCount === 1;
  }

  async deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    const parameters = [key, state, token ?? null];
    return (await this.connection.query(this.sql.deleteIf, parameters)).rowCount === 1;
  }

  async timeLeft(key: string): Promise<number | undefined> {
    return timeLeftIn(await this.summaries(this.sql.timeLeft, key));
  }

  async *list(prefix: string): AsyncIterable<readonly StoredKey[]> {
    const { rows } = await this.connection.query(this.sql.keyCollation);
    const isBytewise = (rows[0] as { name: string }).name === '"C"';
    const read = (comparison: string, key: string): Promise<ListedRow[]> =>
      this.summaries(comparison === '>' ? this.sql.listAfter : this.sql.listFrom, key);
    yield* listKeys({ isBytewise, read }, prefix);
  }

  async completeIn(tx: unknown, key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const isWritten = await this.writeIn(
      tx,
      (await this.sqlForTransactions()).complete(key, claim, record),
    );
    if (isWritten) this.inTransaction.add(claim);
    return isWritten;
  }

  async insertIn(tx: unknown, key: string, claim: Claim, record: Buffer): Promise<boolean> {
    return this.writeIn(tx, (await this.sqlForTransactions()).insert(key, claim, record));
  }

  commitStatus(key: string, claim: Claim): Promise<CommitStatus> {
    return this.fates.add({ key, claim });
  }

  async checkTransaction(tx: unknown): Promise<void> {
    try {
      await executeIn(tx, (await this.sqlForTransactions()).requireTransaction());
    } catch (error) {
      throw hasState(error, SQL_STATE.noTransaction) ? notATransaction() : error;
    }
  }

  async canJoin(tx: unknown, hasClaim: boolean): Promise<boolean> {
    return canJoin(this.connection, (await this.sqlForTransactions()).table, tx, hasClaim);
  }

  async abortTransaction(tx: unknown): Promise<void> {
    await executeIn(tx, (await this.sqlForTransactions()).abort()).catch(() => undefined);
  }

  /** Runs `work` with a pg client, inside a transaction. */
  transaction<T>(work: (tx: unknown) => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.pools.forTransaction((pool) => inTransaction(pool, 'BEGIN', work, signal));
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

  /** Warns if the tables are missing, are another library's, or may not be used by the role. */
  async check(): Promise<StoreWarning[]> {
    return (await this.schema.faults()).map((message) => ({ message }));
  }

  /** Stops pruning, and closes the pools that the store has opened. The app's pool stays open. */
  onShutdown(): void | Promise<void> {
    this.pruner.stop();
    return this.pools.close();
  }

  private async summaries(sql: string, key: string): Promise<ListedRow[]> {
    const { rows } = await this.connection.query(sql, [key]);
    const found = rows as Record<'key' | 'state' | 'time_left', string>[];
    return found.map((row) => [row.key, row.state, row.time_left]);
  }

  private async writeIn(tx: unknown, statement: Statement): Promise<boolean> {
    // Outside a transaction the record would commit by itself, whatever became of the work.
    await this.checkTransaction(tx);
    try {
      await executeIn(tx, statement);
      return true;
    } catch (error) {
      if (hasState(error, SQL_STATE.divisionByZero) || isRowTooNew(error)) return false;
      throw error;
    }
  }

  private sqlForTransactions(): Promise<TransactionSql> {
    return (this.transactionSql ??= this.connection.query(this.sql.qualifiedName).then(
      ({ rows }) => new TransactionSql((rows[0] as { name: string }).name),
      (error: unknown) => {
        this.transactionSql = undefined;
        throw error;
      },
    ));
  }
}

function poolsOf(pool: PostgresPool | string | undefined): Pools {
  // A secret that is read from a file ends in a newline.
  if (typeof pool === 'string' && /^\s*postgres(ql)?:\/\//i.test(pool)) {
    return ownPools(pool.trim());
  }
  // A single client would put the store's statements inside the app's transactions.
  if (typeof pool === 'object' && typeof pool?.totalCount === 'number') return borrowedPools(pool);
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'PostgresStore.pool',
    value: typeof pool === 'string' && pool !== '' ? HIDDEN : pool,
    fix: 'Pass a postgres:// URL or a pg pool first, as in new PostgresStore(process.env.DATABASE_URL).',
  });
}

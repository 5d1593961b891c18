import { scheduler } from 'node:timers/promises';
import type {
  Claim,
  ClaimResult,
  CommitStatus,
  IdempotencyStore,
  KeyState,
  RecordChange,
  StepStart,
  StoredKey,
  StoreEntry,
  StoreInfo,
  StoreWarning,
} from '../../engine/store.js';
import type { Outbox, OutboxRow } from '../../follow-ups/outbox.js';
import { checkFields, is, rule, type Rules } from '../../options/check.js';
import { toMilliseconds, type Duration } from '../../options/duration.js';
import { KeyLockedError, type KeyClaim } from '../claim-rule.js';
import { lazy } from '../sql/lazy.js';
import { listKeys, readTimeLeft } from '../sql/listing.js';
import type { SqlPools } from '../sql/pools.js';
import { Pruner } from '../sql/pruner.js';
import { transactOn } from '../sql/transaction.js';
import { AppTransaction } from './app-transaction.js';
import { PostgresStoreConnection } from './connection.js';
import { PostgresOutbox } from './outbox.js';
import { OutboxTable } from './outbox-table.js';
import { borrow, createPools, type PostgresPool } from './pools.js';
import { PostgresRows, SHORTEST_HOLD } from './rows.js';
import { PostgresSchema } from './schema.js';
import { PostgresSteps } from './steps.js';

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

/** PostgreSQL cuts a name at 63 bytes, and longer names are made from this one. */
const MAX_TABLE_BYTES = 56;

const RULES: Rules<PostgresStoreOptions> = {
  table: rule(
    isTableName,
    `Write a name of at most ${MAX_TABLE_BYTES} bytes, such as 'idempotency_records' or 'billing.idempotency_records'.`,
  ),
  cleanupInterval: is.duration,
  prepare: is.boolean,
};

/**
 * Keeps keys in PostgreSQL, and can record inside the app's transactions.
 *
 * @example
 * const store = new PostgresStore(process.env.DATABASE_URL);
 * await store.migrate();
 */
export class PostgresStore implements IdempotencyStore {
  readonly info: StoreInfo;
  /** @internal */
  readonly outbox: Outbox;
  /** @internal */
  readonly onFailover?: Set<() => void>;
  /** @internal */
  pingPooler?: () => Promise<unknown>;
  private readonly pools: SqlPools<PostgresPool>;
  private readonly schema: PostgresSchema;
  private readonly rows: PostgresRows;
  private readonly steps: PostgresSteps;
  private readonly claimAndSeeRows: PostgresRows['claimNew'];
  private readonly pruner: Pruner;
  private readonly appTransaction: () => Promise<AppTransaction>;
  private readonly writtenInTransaction = new WeakSet<Claim>();
  private readonly startedWithRow = new WeakSet<Claim>();
  private readonly heldSince = new WeakMap<Claim, number>();

  /** With a URL it opens a small pool of its own, whose connections the app's transactions cannot take. */
  constructor(pool: PostgresPool | string | undefined, options: PostgresStoreOptions = {}) {
    this.pools = createPools(pool);
    this.onFailover = this.pools.onFailover;
    checkFields(RULES, options, { parent: 'PostgresStore' });
    const { table = 'idempotency_records', cleanupInterval = '1m', prepare = true } = options;
    const connection = new PostgresStoreConnection(this.pools, table, prepare);
    this.schema = new PostgresSchema(connection, table);
    this.rows = new PostgresRows(connection, this.schema.tables);
    const outbox = new OutboxTable(this.schema);
    this.steps = new PostgresSteps(connection, this.schema.tables.records, outbox);
    this.outbox = new PostgresOutbox(connection, outbox, this.steps);
    this.claimAndSeeRows = outbox.batchedIfUsable((items, name) =>
      this.rows.claimNewAll(items, name),
    );
    this.pruner = new Pruner(toMilliseconds(cleanupInterval), (signal) =>
      this.rows.prunePage(signal),
    );
    this.appTransaction = lazy(async () => {
      if (await connection.isBehindPooler()) this.pingPooler = () => connection.ping();
      return AppTransaction.locate(connection, this.schema.tables.records);
    });
    this.info = { type: 'PostgresStore', shared: true, atomic: true, prefix: table };
  }

  /** Creates or upgrades the tables, and refuses one that is another library's. Many instances may run it at once. */
  migrate(): Promise<void> {
    return this.schema.migrate();
  }

  claim(key: string, claim: Claim): Promise<ClaimResult> {
    const result = this.acquire({ key, claim });
    this.pruner.startAfter(result);
    return result;
  }

  renew(key: string, claim: Claim): Promise<boolean> {
    return this.rows.renew({ key, claim });
  }

  async complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const item = { key, claim, record, mayBeLocked: this.writtenInTransaction.has(claim) };
    const completing = this.startedWithRow.has(claim)
      ? this.steps.complete(item)
      : this.rows.completeOwn(item);
    if (await completing) return true;
    let isStored: boolean | undefined;
    while (isStored === undefined) isStored = await this.rows.upsert(item);
    return isStored;
  }

  async release(key: string, claim: Claim): Promise<void> {
    const left = (this.heldSince.get(claim) ?? -Infinity) + SHORTEST_HOLD - performance.now();
    // Unlike `setTimeout`, this is left alone by an app's fake timers. It may end a millisecond early.
    if (left > 0) await scheduler.wait(left + 1);
    if (!(await this.rows.release({ key, claim }))) throw new KeyLockedError();
  }

  /** @internal */
  async abandon(key: string, claim: Claim): Promise<void> {
    if (!(await this.rows.abandon({ key, claim }))) throw new KeyLockedError();
  }

  get(key: string): Promise<StoreEntry | undefined> {
    return this.rows.get({ key });
  }

  delete(key: string): Promise<boolean> {
    return this.rows.delete(key);
  }

  deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    return this.rows.deleteIf(key, state, token);
  }

  replaceRecord(key: string, old: Buffer, change: RecordChange): Promise<boolean> {
    return this.rows.replaceRecord(key, old, change);
  }

  timeLeft(key: string): Promise<number | undefined> {
    return readTimeLeft(this.rows, key);
  }

  list(prefix: string): AsyncIterable<readonly StoredKey[]> {
    return listKeys(this.rows, prefix);
  }

  /** @internal */
  async completeIn(
    tx: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows: readonly OutboxRow[] = [],
  ): Promise<boolean> {
    const write = { key, claim, record, rows, isClaimed: true };
    const isWritten = await (await this.appTransaction()).record(tx, write);
    if (isWritten) this.writtenInTransaction.add(claim);
    return isWritten;
  }

  /** @internal */
  async insertIn(
    tx: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows: readonly OutboxRow[] = [],
  ): Promise<boolean> {
    return (await this.appTransaction()).record(tx, { key, claim, record, rows, isClaimed: false });
  }

  /** @internal */
  startStep(start: StepStart): Promise<number> {
    if (start.row) this.startedWithRow.add(start.claim);
    return this.steps.start(start);
  }

  /** @internal */
  commitStatus(key: string, claim: Claim): Promise<CommitStatus> {
    return this.rows.commitStatus({ key, claim });
  }

  /** @internal */
  async checkTransaction(tx: unknown): Promise<void> {
    await (await this.appTransaction()).requireOpen(tx);
  }

  /** @internal */
  async canJoin(tx: unknown, hasClaim: boolean): Promise<boolean> {
    return (await this.appTransaction()).canJoin(tx, hasClaim);
  }

  /** @internal */
  async abortTransaction(tx: unknown): Promise<void> {
    await (await this.appTransaction()).abort(tx);
  }

  /** Runs `work` with a pg client, inside a transaction. */
  transaction<T>(work: (tx: unknown) => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.pools.forTransaction(async (pool) =>
      transactOn(await borrow(pool, this.pools), 'BEGIN', work, signal),
    );
  }

  /** Deletes expired rows in batches and says how many records went. The store also does this by itself. */
  prune(): Promise<number> {
    return this.pruner.pruneAll();
  }

  /** Warns if the tables are missing, are another library's, or may not be used by the role. Tables that an HTTP API can reach stop the boot. */
  check(): Promise<StoreWarning[]> {
    return this.schema.findFaults();
  }

  /** Stops pruning, and closes the pools that the store has opened. The app's pool stays open. */
  async onShutdown(): Promise<void> {
    await this.pruner.stop();
    await this.pools.close();
  }

  private async acquire(item: KeyClaim): Promise<ClaimResult> {
    // Looked up now, since by the time of a write the app's transactions may hold every connection.
    await this.appTransaction();
    const { needsRows } = item.claim;
    const claimBy = async (claimNew: PostgresRows['claimNew']): Promise<ClaimResult | undefined> =>
      (await claimNew(item)) ?? this.rows.claimExisting(item);
    let result = await claimBy(needsRows ? this.claimAndSeeRows : this.rows.claimNew);
    // The row was deleted between the two statements, or there is no outbox to see.
    while (!result) result = await claimBy(this.rows.claimNew);
    if (needsRows) this.heldSince.set(item.claim, performance.now());
    return result;
  }
}

function isTableName(value: unknown): boolean {
  const name = typeof value === 'string' && /^(?:[^.\0]+\.)?([^.\0]+)$/.exec(value)?.[1];
  return !!name && name.trim() !== '' && Buffer.byteLength(name) <= MAX_TABLE_BYTES;
}

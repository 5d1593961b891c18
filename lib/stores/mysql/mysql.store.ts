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
import { check, IsDuration, Rule } from '../../options/check.js';
import { toMilliseconds, type Duration } from '../../options/duration.js';
import { Batcher } from '../batcher.js';
import { listKeys, timeLeftIn } from '../sql/listing.js';
import { Pruner } from '../sql/pruner.js';
import { transactOn } from '../sql/transaction.js';
import { abort, canJoin, recordIn, requireTransaction } from './app-transaction.js';
import { Connection } from './connection.js';
import {
  claiming,
  completing,
  deleteIf,
  release,
  type Bid,
  type Completion,
} from './operations.js';
import { poolsOf, type MysqlCallbackPool, type MysqlPool, type Pools } from './pools.js';
import { Rows } from './rows.js';
import { Schema, type Layout } from './schema.js';

/** Options of `MysqlStore`. */
export interface MysqlStoreOptions {
  /**
   * The table's name, as `name` or `database.name`. Services that share a database each need their own.
   * @default 'idempotency_records'
   */
  table?: string;
  /**
   * How often the store deletes expired rows.
   * @default '1m'
   */
  cleanupInterval?: Duration;
}

/** MySQL allows a name 64 characters, and `_leases` is added to this one. */
const TABLE = /^([\w-]{1,64}\.)?[\w-]{1,57}$/;

/** A record that is larger than this share of a packet is sent alone, so that a full batch fits in one. */
const BATCH_SHARE = 1 / 512;

class Options {
  @Rule(
    (value) =>
      !(typeof value === 'string' && TABLE.test(value)) &&
      "Write a name of at most 57 letters, digits, _ and -, such as 'idempotency_records' or 'billing.idempotency_records'.",
  )
  table: unknown;
  @IsDuration() cleanupInterval: unknown;
}

/** What the store works with once it has found its tables. */
interface Located extends Layout {
  readonly rows: Rows;
  readonly claims: Batcher<Bid, ClaimResult>;
  readonly completions: Batcher<Completion, boolean>;
}

/**
 * Keeps keys in MySQL or MariaDB, and can record inside the app's transactions.
 *
 * @example
 * const store = new MysqlStore(process.env.DATABASE_URL);
 * await store.migrate();
 */
export class MysqlStore implements TransactionalStore {
  readonly info: StoreInfo;
  private readonly pools: Pools;
  private readonly connection: Connection;
  private readonly schema: Schema;
  private readonly pruner: Pruner;
  private readonly hasWritten = new WeakSet<Claim>();
  private located?: Promise<Located>;
  private recordLimit?: number;

  /** With a URL it opens a small pool of its own, whose connections the app's transactions cannot take. */
  constructor(
    pool: MysqlPool | MysqlCallbackPool | string | undefined,
    options: MysqlStoreOptions = {},
  ) {
    this.pools = poolsOf(pool);
    check(Options, options, { parent: 'MysqlStore' });
    const { table = 'idempotency_records', cleanupInterval = '1m' } = options;
    this.connection = new Connection(this.pools);
    this.schema = new Schema(this.connection, table);
    this.pruner = new Pruner(toMilliseconds(cleanupInterval), () => this.prune());
    this.info = { type: 'MysqlStore', shared: true, atomic: true, prefix: table };
  }

  /** Just under half of the server's `max_allowed_packet`. It is known from the first claim on. */
  get maxRecordSize(): number | undefined {
    return this.recordLimit;
  }

  /** Creates the tables if they are missing. Many instances may run it at once. */
  async migrate(): Promise<void> {
    await this.schema.migrate();
    await this.locate();
  }

  async claim(key: string, claim: Claim): Promise<ClaimResult> {
    this.pruner.start();
    return (await this.locate()).claims.add({ key, claim });
  }

  async renew(key: string, claim: Claim): Promise<boolean> {
    const { rows } = await this.locate();
    const row = await rows.readOne(key);
    if (!row?.entry || row.token !== claim.token) return false;
    if (row.entry.state !== 'completed') await rows.renew(key, claim);
    return true;
  }

  async complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const { rows, completions, maxRecordSize } = await this.locate();
    const completion = { key, claim, record, isRepeat: this.hasWritten.has(claim) };
    this.hasWritten.add(claim);
    return record.length > maxRecordSize * BATCH_SHARE
      ? completing(rows).alone(completion)
      : completions.add(completion);
  }

  async release(key: string, claim: Claim): Promise<void> {
    await release((await this.locate()).rows, { key, claim });
  }

  /** @internal */
  async abandon(key: string, claim: Claim): Promise<void> {
    await (await this.locate()).rows.release(key, claim, true);
  }

  async get(key: string): Promise<StoreEntry | undefined> {
    return (await (await this.locate()).rows.readOne(key))?.entry;
  }

  async delete(key: string): Promise<boolean> {
    const { rows } = await this.locate();
    const row = await rows.readOne(key);
    return row !== undefined && (await rows.delete(key)) && row.entry !== undefined;
  }

  async deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    return deleteIf((await this.locate()).rows, key, state, token);
  }

  async timeLeft(key: string): Promise<number | undefined> {
    return timeLeftIn(await (await this.locate()).rows.summaries('=', key));
  }

  async *list(prefix: string): AsyncIterable<readonly StoredKey[]> {
    const { rows } = await this.locate();
    yield* listKeys({ isBytewise: true, read: rows.summaries.bind(rows) }, prefix);
  }

  async completeIn(tx: unknown, key: string, claim: Claim, record: Buffer): Promise<boolean> {
    this.hasWritten.add(claim);
    return recordIn(tx, (await this.locate()).records, { key, claim, record, isClaimed: true });
  }

  async insertIn(tx: unknown, key: string, claim: Claim, record: Buffer): Promise<boolean> {
    return recordIn(tx, (await this.locate()).records, { key, claim, record, isClaimed: false });
  }

  async commitStatus(key: string, { token }: Claim): Promise<CommitStatus> {
    const { rows } = await this.locate();
    const unlocked = (await rows.unlocked([key])).get(key);
    if (unlocked?.token === token) return unlocked.isDone ? 'committed' : 'rolled back';
    // A row that is there, and cannot be locked, is still in the hands of its transaction.
    const row = await rows.readOne(key);
    if (row?.token !== token) return 'lost';
    return row.entry?.state === 'completed' ? 'committed' : 'open';
  }

  checkTransaction(tx: unknown): Promise<void> {
    return requireTransaction(tx);
  }

  async canJoin(tx: unknown, hasClaim: boolean): Promise<boolean> {
    return canJoin(this.connection, (await this.locate()).records, tx, hasClaim);
  }

  /** Ends the transaction's connection, which is MySQL's only way to refuse its further statements. */
  abortTransaction(tx: unknown): Promise<void> {
    return abort(tx);
  }

  /** Runs `work` with a `mysql2/promise` connection, inside a transaction. */
  transaction<T>(work: (tx: unknown) => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.pools.forTransaction(async (pool) => {
      const client = await pool.getConnection();
      const giveBack = (isBroken: boolean): void =>
        isBroken ? client.destroy() : client.release();
      return transactOn({ client, giveBack }, 'START TRANSACTION', work, signal);
    });
  }

  /** Deletes expired rows in batches and says how many records went. The store also does this by itself. */
  async prune(): Promise<number> {
    return (await this.locate()).rows.prune();
  }

  /** Warns of a missing or foreign table, missing rights, and unsafe session settings. */
  async check(): Promise<StoreWarning[]> {
    return (await this.schema.warnings()).map((message) => ({ message }));
  }

  /** Stops pruning, and closes the pools that the store has opened. The app's pool stays open. */
  onShutdown(): void | Promise<void> {
    this.pruner.stop();
    return this.pools.close();
  }

  private locate(): Promise<Located> {
    return (this.located ??= this.schema.locate().then(
      (layout) => {
        this.recordLimit = layout.maxRecordSize;
        const rows = new Rows(this.connection, layout);
        const claims = new Batcher(claiming(rows));
        return { ...layout, rows, claims, completions: new Batcher(completing(rows)) };
      },
      (error: unknown) => {
        this.located = undefined;
        throw error;
      },
    ));
  }
}

import { setTimeout as sleep } from 'node:timers/promises';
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
import type { OutboxRow } from '../../follow-ups/outbox.js';
import { checkFields, is, type Rules } from '../../options/check.js';
import { toMilliseconds, type Duration } from '../../options/duration.js';
import { backoffDelays } from '../../time.js';
import { answerClaim, inUse, KeyLockedError } from '../claim-rule.js';
import { lazy } from '../sql/lazy.js';
import { listKeys, readTimeLeft } from '../sql/listing.js';
import type { SqlPools } from '../sql/pools.js';
import { Pruner } from '../sql/pruner.js';
import { transactOn } from '../sql/transaction.js';
import {
  abort,
  canJoin,
  recordIn,
  requireTransaction,
  type TransactionWrite,
} from './app-transaction.js';
import { ERRNO, hasErrno, MysqlStoreConnection } from './connection.js';
import { MysqlOutbox } from './outbox.js';
import { borrow, createPools, type MysqlCallbackPool, type MysqlPool } from './pools.js';
import { MysqlRows } from './rows.js';
import { MysqlSchema } from './schema.js';

/** Options of `MysqlStore`. */
export interface MysqlStoreOptions {
  /**
   * The table's name, as `name` or `database.name`. Services that share a database each need their own. Lease
   * renewals go to `name_leases`, and follow-ups to `name_outbox`.
   * @default 'idempotency_records'
   */
  table?: string;
  /**
   * How often the store deletes expired rows. The first time is just after it takes its first key.
   * @default '1m'
   */
  cleanupInterval?: Duration;
}

const RULES: Rules<MysqlStoreOptions> = {
  // MySQL allows a name 64 characters, and `_leases` or `_outbox` is added to this one.
  table: is.matching(
    /^([\w-]{1,64}\.)?[\w-]{1,57}$/,
    "Write a name of at most 57 letters, digits, _ and -, such as 'idempotency_records' or 'billing.idempotency_records'.",
  ),
  cleanupInterval: is.duration,
};

/** How often a locked row is tried again. That outlasts one of the store's own statements, but no transaction. */
const CLAIM_RETRIES = 2;
const WRITE_RETRIES = 6;

/**
 * Keeps keys in MySQL 8 or MariaDB 10.6, or later, and can save a result in the same transaction as your own
 * writes.
 *
 * - Rights: the user needs SELECT, INSERT, UPDATE and DELETE on the three tables.
 * - Size: a result may take just under half of `max_allowed_packet`. For a larger one, a retry gets a 410.
 *   One call's follow-ups share that much too, and under Prisma or Sequelize may number some thousands.
 * - Locks: under REPEATABLE READ, a transaction that rolls a step back to a savepoint can hold a gap lock,
 *   and new keys in the gap may get a 503. READ COMMITTED has no gap locks.
 * - With MariaDB's `innodb_snapshot_isolation`, a REPEATABLE READ transaction that began before the call
 *   cannot save its result.
 * - Failover: a store with a URL replaces connections that fall silent or turn read-only. From then on, a
 *   transactional handler can lose its key if one statement runs for most of a `lease`. On your own pool
 *   it does not notice silent connections.
 * - Tracing: results are in the text of statements, in hexadecimal. The store hides those statements from
 *   OpenTelemetry, if its context manager is registered, but not from query logs or other agents.
 *
 * @example
 * const store = new MysqlStore(process.env.DATABASE_URL);
 * await store.migrate();
 */
export class MysqlStore implements IdempotencyStore {
  readonly info: StoreInfo;
  /** @internal */
  readonly onFailover?: Set<() => void>;
  /** @internal */
  readonly outbox: MysqlOutbox;
  private readonly pools: SqlPools<MysqlPool>;
  private readonly connection: MysqlStoreConnection;
  private readonly schema: MysqlSchema;
  private readonly pruner: Pruner;
  private readonly acquired = new WeakSet<Claim>();
  private readonly hasWritten = new WeakSet<Claim>();
  private recordLimit?: number;

  private readonly openRows = lazy(async () => {
    const tables = await this.schema.locate();
    this.recordLimit = tables.maxRecordSize;
    return new MysqlRows(this.connection, tables);
  });

  /**
   * Takes a `mysql://` or `mariadb://` URL, or your mysql2 pool of either kind.
   *
   * With a URL, the store opens up to 5 connections for itself, and 10 for each level of the transactions
   * that it opens. It closes them at shutdown.
   *
   * Your pool stays open. It needs autocommit on and an isolation level above READ UNCOMMITTED, and must
   * always reach the same database. If your transactions can use it up, pass a URL: otherwise the store
   * cannot renew leases. A call that meets a row lock may wait up to `innodb_lock_wait_timeout` on your pool,
   * and a second with a URL.
   *
   * mysql2 ignores the TLS parameters of other tools, so the store reads them, unless the URL has `ssl={…}`:
   * - `ssl-mode=REQUIRED` or `PREFERRED`, or `sslaccept=accept_invalid_certs`, encrypts.
   * - `ssl-mode=VERIFY_CA` also checks the certificate. `VERIFY_IDENTITY`, `sslaccept=strict`, or `ssl`,
   *   `tls`, `useSSL` or `requireSSL` set to `true`, checks the host name too. The strongest counts.
   * - `ssl-ca`, `ssl-cert` and `ssl-key` name files, from the working directory. With no key beside it,
   *   `sslcert` names the authority, as in Prisma.
   * - `sslmode`, `sslrootcert` and `sslkey` work too. Any other name with `ssl` or `tls` in it throws.
   */
  constructor(
    pool: MysqlPool | MysqlCallbackPool | string | undefined,
    options: MysqlStoreOptions = {},
  ) {
    this.pools = createPools(pool);
    this.onFailover = this.pools.onFailover;
    checkFields(RULES, options, { parent: 'MysqlStore' });
    const { table = 'idempotency_records', cleanupInterval = '1m' } = options;
    this.connection = new MysqlStoreConnection(this.pools);
    this.schema = new MysqlSchema(this.connection, table);
    this.outbox = new MysqlOutbox(this.connection, this.schema);
    this.pruner = new Pruner(toMilliseconds(cleanupInterval), async (signal) =>
      (await this.openRows()).prunePage(signal),
    );
    this.info = { type: 'MysqlStore', shared: true, atomic: true, prefix: table };
  }

  /** Just under half of the server's `max_allowed_packet`. It is known from the first claim on. */
  get maxRecordSize(): number | undefined {
    return this.recordLimit;
  }

  /**
   * Creates or upgrades the tables. Many instances may run it at once. It throws if the table for keys or for
   * leases is not one that it made, or is from a later release. If it cannot create the outbox, only
   * follow-ups fail.
   */
  async migrate(): Promise<void> {
    await this.schema.migrate();
    await this.openRows();
  }

  async claim(key: string, claim: Claim): Promise<ClaimResult> {
    const acquiring = retryWhileLocked(CLAIM_RETRIES, () => this.acquire(key, claim));
    this.pruner.startAfter(acquiring);
    const result = await acquiring.catch(ifLocked(inUse(claim)));
    if (result.state === 'acquired') this.acquired.add(claim);
    return result;
  }

  async renew(key: string, claim: Claim): Promise<boolean> {
    const rows = await this.openRows();
    const row = await rows.read({ key });
    if (!row?.entry || row.token !== claim.token) return false;
    if (row.entry.state !== 'completed') await rows.renew({ key, claim });
    return true;
  }

  async complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const rows = await this.openRows();
    const write = { key, claim, record, mayBeLocked: this.hasWritten.has(claim) };
    this.hasWritten.add(claim);
    // A write that waited for the claim's own transaction would land after a rollback.
    return retryWhileLocked(write.mayBeLocked ? 0 : WRITE_RETRIES, async () => {
      // Any other key is read first, since an UPDATE that finds no row locks the next one.
      if (this.acquired.has(claim) && (await rows.completeOwn(write))) return true;
      for (;;) {
        const seen = await rows.read({ key });
        if (seen?.entry && seen.token !== claim.token) return false;
        if (seen?.token === claim.token && (await rows.completeOwn(write))) return true;
        if (await (seen ? rows.replace({ ...write, seen }) : rows.insert(write))) return true;
      }
    });
  }

  release(key: string, claim: Claim): Promise<void> {
    return this.giveUp(key, claim, false);
  }

  /** @internal */
  abandon(key: string, claim: Claim): Promise<void> {
    return this.giveUp(key, claim, true);
  }

  async get(key: string): Promise<StoreEntry | undefined> {
    const rows = await this.openRows();
    return (await rows.read({ key }))?.entry;
  }

  async delete(key: string): Promise<boolean> {
    const rows = await this.openRows();
    const row = await rows.read({ key });
    return row !== undefined && (await rows.delete(key)) && row.entry !== undefined;
  }

  /** Leaves a locked row, since the transaction that has written its result may still commit. */
  async deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    const rows = await this.openRows();
    return retryWhileLocked(CLAIM_RETRIES, async () => {
      for (;;) {
        const row = await rows.read({ key });
        if (row?.entry?.state !== state || (token ?? row.token) !== row.token) return false;
        if (await rows.deleteUnchanged(key, row)) return true;
      }
    }).catch(ifLocked(false));
  }

  /** Leaves a locked row, as `deleteIf` does. */
  async replaceRecord(key: string, old: Buffer, change: RecordChange): Promise<boolean> {
    const rows = await this.openRows();
    return retryWhileLocked(WRITE_RETRIES, async () => {
      const entry = (await rows.read({ key }))?.entry;
      if (entry?.state !== 'completed' || !entry.record.equals(old)) return false;
      return rows.replaceRecord(key, old, change);
    }).catch(ifLocked(false));
  }

  async timeLeft(key: string): Promise<number | undefined> {
    return readTimeLeft(await this.openRows(), key);
  }

  async *list(prefix: string): AsyncIterable<readonly StoredKey[]> {
    yield* listKeys(await this.openRows(), prefix);
  }

  /** @internal */
  completeIn(
    tx: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows: readonly OutboxRow[] = [],
  ): Promise<boolean> {
    this.hasWritten.add(claim);
    return this.writeIn(tx, { key, claim, record, isClaimed: true }, rows);
  }

  /** @internal */
  insertIn(
    tx: unknown,
    key: string,
    claim: Claim,
    record: Buffer,
    rows: readonly OutboxRow[] = [],
  ): Promise<boolean> {
    return this.writeIn(tx, { key, claim, record, isClaimed: false }, rows);
  }

  /** @internal One statement cannot write two tables, so it leaves the row. */
  async startStep({ slot, key, claim }: StepStart): Promise<number> {
    const rows = await this.openRows();
    if (!(await rows.insert({ key, claim, slot }).catch(ifLocked(false)))) return 0;
    this.acquired.add(claim);
    return 2;
  }

  /** @internal */
  async commitStatus(key: string, claim: Claim): Promise<CommitStatus> {
    const rows = await this.openRows();
    const status = await rows.commitStatus({ key, claim }).catch(ifLocked(undefined));
    if (status) return status;
    // A row that cannot be locked is still in the hands of its transaction, unless that has committed.
    const row = await rows.read({ key });
    if (row?.token !== claim.token) return 'lost';
    return row.entry?.state === 'completed' ? 'committed' : 'open';
  }

  /** @internal */
  checkTransaction(tx: unknown): Promise<void> {
    return requireTransaction(tx);
  }

  /** @internal */
  async canJoin(tx: unknown, hasClaim: boolean): Promise<boolean> {
    const { tables } = await this.openRows();
    return canJoin(this.connection, tables.records, tx, hasClaim);
  }

  /** @internal */
  abortTransaction(tx: unknown): Promise<void> {
    return abort(tx);
  }

  /**
   * Runs `work` with a `mysql2/promise` connection, inside a transaction. A transactional handler may open a
   * second one, but not a third inside that, which could deadlock under load. On your pool, which needs three
   * connections or more for this, the handlers' transactions take under half.
   *
   * In any transaction that saves a result, also your ORM's:
   * - If you catch a deadlock, later writes commit one by one, and a retry repeats them. If you catch another
   *   database error, the statements that succeeded commit with the result.
   * - If the result cannot be saved, the store kills the connection, so your ORM may report a failed
   *   ROLLBACK. Drizzle, Kysely and Knex throw that in place of the first error.
   * - Error 1568 in Prisma's log is harmless. It is how the store learns that a transaction is open.
   */
  transaction<T>(work: (tx: unknown) => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.pools.forTransaction(async (pool) =>
      transactOn(await borrow(pool, this.pools), 'START TRANSACTION', work, signal),
    );
  }

  /** Deletes expired rows in batches and says how many records went. The store also does this by itself. */
  prune(): Promise<number> {
    return this.pruner.pruneAll();
  }

  /** Warns of a missing or foreign table, missing rights, and unsafe session settings. */
  async check(): Promise<StoreWarning[]> {
    return (await this.schema.findFaults()).map((message) => ({ message }));
  }

  /** Stops pruning, and closes the pools that the store has opened. The app's pool stays open. */
  async onShutdown(): Promise<void> {
    await this.pruner.stop();
    await this.pools.close();
  }

  private async acquire(key: string, claim: Claim): Promise<ClaimResult> {
    const rows = await this.openRows();
    for (;;) {
      const seen = await rows.read({ key });
      const answer = answerClaim(seen, claim);
      if (answer) return answer;
      const write = { key, claim, takeover: seen?.entry !== undefined };
      if (await (seen ? rows.replace({ ...write, seen }) : rows.insert(write))) {
        return { state: 'acquired', takeover: write.takeover };
      }
    }
  }

  private async writeIn(
    tx: unknown,
    write: TransactionWrite,
    rows: readonly OutboxRow[],
  ): Promise<boolean> {
    const { tables } = await this.openRows();
    return recordIn(tx, tables.records, write, async (guard) => {
      if (rows.length > 0) await this.outbox.insertIn(tx, rows, guard);
    });
  }

  private async giveUp(key: string, claim: Claim, abandon: boolean): Promise<void> {
    const rows = await this.openRows();
    await retryWhileLocked(WRITE_RETRIES, async () => {
      const row = await rows.read({ key });
      if (row?.token !== claim.token || row.entry?.state === 'completed') return;
      await (abandon || row.takeover ? rows.abandon({ key, claim }) : rows.release({ key, claim }));
    });
  }
}

/** It holds no connection while it pauses. */
async function retryWhileLocked<T>(retries: number, action: () => Promise<T>): Promise<T> {
  for (const pause of backoffDelays({ retries, interval: 5, multiplier: 2 })) {
    try {
      return await action();
    } catch (error) {
      if (!(error instanceof KeyLockedError)) throw error;
    }
    await sleep(pause);
  }
  return action();
}

/** For `catch`: gives `answer` if the row was locked, or if a write gave up waiting for it. */
function ifLocked<T>(answer: T): (error: unknown) => T {
  return (error) => {
    if (error instanceof KeyLockedError || hasErrno(error, ERRNO.locked)) return answer;
    throw error;
  };
}

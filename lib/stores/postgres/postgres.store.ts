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
   * The table's name, as `name` or `schema.name`. Services that share a database each need their own. Lease
   * renewals go to `name_leases`, and follow-ups to `name_outbox`.
   * @default 'idempotency_records'
   */
  table?: string;
  /**
   * How often the store deletes expired rows. The first time is just after it takes its first key.
   * @default '1m'
   */
  cleanupInterval?: Duration;
  /**
   * Whether the most frequent statements are prepared. If a pooler loses one, the store sends it again and
   * stops preparing. Set `false` to keep that error out of the server's log, or if your proxy pins a
   * connection once something has been prepared on it.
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
 * Keeps keys in PostgreSQL, and can save a result in the same transaction as your own writes.
 *
 * - Rights: a role that does not own the three tables needs SELECT, INSERT, UPDATE and DELETE on them. So
 *   does a role that your transactions switch to.
 * - Poolers: PgBouncer works in transaction mode. A transaction that has steps or nested calls needs a second
 *   connection. If the pooler has none, the transaction is rolled back before the work starts and begins
 *   again, so your `transactions.run` may be called more than once. If calls get a 503, enlarge the pooler's
 *   pool.
 * - Failover: a store with a URL replaces connections that fall silent or turn read-only. Calls that were
 *   under way may fail, and from then on a transactional handler can lose its key if one statement runs for
 *   most of a `lease`. Behind a pooler it cannot end the old sessions, which hold locks, so set
 *   `idle_in_transaction_session_timeout`. On your own pool it does not notice silent connections.
 * - Tracing: leave `enhancedDatabaseReporting` of `@opentelemetry/instrumentation-pg` off. It would copy
 *   query parameters, and so your response bodies, into spans.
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

  /**
   * Takes a `postgres://` URL or your `pg` pool.
   *
   * With a URL, the store opens up to 5 connections for itself, and 10 for each level of the transactions
   * that it opens. It closes them at shutdown.
   *
   * Your pool stays open. It must always reach the same database, whichever request uses it. If your
   * transactions can use it up, pass a URL: otherwise the store cannot take keys or renew leases.
   *
   * `pg` ignores the TLS parameters of other tools, so the store reads them:
   * - `ssl-mode=REQUIRED` or `PREFERRED`, or `sslaccept=accept_invalid_certs`, encrypts.
   * - `ssl-mode=VERIFY_CA` also checks the certificate. `VERIFY_IDENTITY`, `sslaccept=strict`, or `tls`,
   *   `useSSL` or `requireSSL` set to `true`, checks the host name too. The strongest counts.
   * - `ssl-ca`, `ssl-cert` and `ssl-key` name files, from the working directory. With no key beside it,
   *   `sslcert` names the authority, as in Prisma.
   * - If the URL has `pg`'s own, such as `sslmode`, and none of the others, `pg` alone decides. Otherwise an
   *   unknown name with `ssl` or `tls` in it throws.
   */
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

  /**
   * Creates or upgrades the tables. Many instances may run it at once. It throws if the table for keys or for
   * leases is another library's, or from a later release. If it cannot create the outbox, only follow-ups
   * fail. `nestjs-idempotency/postgres.sql` has the same SQL, but running that again waits for open
   * transactions, and new keys wait behind it. Keep its `COLLATE "C"`, or every listing reads the whole table.
   *
   * Supabase, Neon and PostgREST serve tables over HTTP. So when run by the tables' owner, this revokes the
   * rights of `anon`, `anonymous`, `authenticated`, `web_anon` and the roles that `authenticator` can switch
   * to, and of `PUBLIC` if `authenticator` exists. `service_role` keeps its rights, and other roles get back
   * what they lose. A later `GRANT ON ALL TABLES` opens the tables until the next `migrate()`.
   *
   * A transaction that runs `SET LOCAL ROLE authenticated` then cannot save its result. Run
   * `CREATE ROLE app_user IN ROLE authenticated`, grant that role to your login, give it rights on the
   * tables, and switch to it instead. Your policies still apply, unless they compare `current_user`.
   */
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

  /**
   * Runs `work` with a pg client, inside a transaction. A transactional handler may open a second one, but
   * not a third inside that, which could deadlock under load. On your pool, which needs three connections or
   * more for this, the handlers' transactions take under half.
   */
  transaction<T>(work: (tx: unknown) => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.pools.forTransaction(async (pool) =>
      transactOn(await borrow(pool, this.pools), 'BEGIN', work, signal),
    );
  }

  /** Deletes expired rows in batches and says how many records went. The store also does this by itself. */
  prune(): Promise<number> {
    return this.pruner.pruneAll();
  }

  /**
   * Runs at start-up. It warns if the tables are missing, are another library's, or may not be used by the
   * role. Tables that the roles of an HTTP API can reach stop the boot if the server has an `authenticator`
   * role, and are otherwise a warning. Any permissive row-level security policy counts as access. Views are
   * not checked.
   */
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

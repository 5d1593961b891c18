import type { Socket } from 'node:net';
import { HIDDEN, IdempotencyConfigError } from '../../options/config.error.js';
import { openPools, sharePool, type SqlPools } from '../sql/pools.js';
import { readTls } from '../sql/tls.js';
import type { Borrowed } from '../sql/transaction.js';
import { Watchdog, type Dialect, type Session, type Wire } from '../sql/watchdog.js';

/** What a statement gives back. */
export interface PostgresResult {
  readonly rows: unknown[];
  readonly rowCount: number | null;
}

/** A `pg` pool. These are the members that are used. */
export interface PostgresPool {
  readonly totalCount: number;
  query(sql: string, parameters?: unknown[]): Promise<PostgresResult>;
  connect(): Promise<{
    query(sql: string, parameters?: unknown[]): Promise<PostgresResult>;
    on(event: 'error', listener: () => void): unknown;
    off(event: 'error', listener: () => void): unknown;
    release(destroy?: boolean): void;
  }>;
}

/** What pg's own pool has besides. A pool of the app's own making may not. */
interface PgPool {
  readonly options: { readonly max?: number };
  query(config: { name: string; text: string; values: unknown[] }): Promise<PostgresResult>;
}

export type PostgresClient = Awaited<ReturnType<PostgresPool['connect']>>;

/** What pg's client has, and its types leave out. */
interface PgClient extends Pick<PostgresClient, 'query' | 'on'> {
  readonly connection: { readonly stream: Socket };
  readonly processID: number;
  readonly readyForQuery?: boolean;
  end(): Promise<void>;
}

const PG_DEFAULT_MAX = 10;

/** The parameters of a URL by which pg itself turns TLS on or off, and those of other tools. */
const PG_TLS = /[?&]ssl(mode|cert|key|rootcert|negotiation)?=/;
const OTHER_TLS = /[?&](ssl[-_]|sslaccept=|tls=|(use|require)ssl=)/i;

const DIALECT: Dialect = {
  identity: `SELECT pg_backend_pid() AS session, extract(epoch FROM pg_postmaster_start_time())::text AS server`,
  // A session whose state is hidden may be working. A standby, which a pooler may pick, must not answer.
  listSessions: (wire) =>
    wire.select<Session>(`
      SELECT pid AS id, coalesce(state NOT LIKE 'idle%', true) AS "isWorking",
        coalesce(extract(epoch FROM now() - query_start)::float8 * 1000, 0) AS "statementAge",
        coalesce(extract(epoch FROM now() - xact_start)::float8 * 1000, 'infinity') AS "transactionAge"
      FROM pg_stat_activity, txid_current()
      WHERE usename = session_user AND datname = current_database() AND pid <> pg_backend_pid()`),
  // A COMMIT that has arrived after all may be waiting for a standby, and this would cut that short.
  endSession: (id) =>
    `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = ${id} AND state LIKE 'idle%'`,
};

export function createPools(given: PostgresPool | string | undefined): SqlPools<PostgresPool> {
  if (typeof given === 'string' && /^\s*postgres(ql)?:\/\//i.test(given)) {
    // A secret that is read from a file ends in a newline.
    return openOwnPools(given.trim());
  }
  // A single client would put the store's statements inside the app's transactions.
  if (typeof given === 'object' && typeof given?.totalCount === 'number') {
    return sharePool(given, (isPgPool(given) && given.options?.max) || PG_DEFAULT_MAX);
  }
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'PostgresStore.pool',
    value: typeof given === 'string' && given !== '' ? HIDDEN : given,
    fix: 'Pass a postgres:// URL or a pg pool first. If it comes from an environment variable, check that this is set.',
  });
}

export async function borrow(
  pool: PostgresPool,
  pools: SqlPools<PostgresPool>,
): Promise<Borrowed<PostgresClient>> {
  const client = await pool.connect();
  return {
    client,
    giveBack: (isBroken) => client.release(isBroken),
    async isDemoted(): Promise<boolean> {
      const { rowCount } = await client.query(
        `SELECT WHERE current_setting('transaction_read_only')::boolean`,
      );
      if (rowCount) pools.retire();
      return !!rowCount;
    },
  };
}

/** Like pg's own `pool.query`, it closes a connection on which anything has failed. */
export async function withClient<T>(
  pool: Pick<PostgresPool, 'connect'>,
  use: (client: PostgresClient) => Promise<T>,
): Promise<T> {
  const client = await pool.connect();
  client.on('error', ignore);
  try {
    const result = await use(client);
    client.off('error', ignore);
    client.release();
    return result;
  } catch (error) {
    client.release(true);
    throw error;
  }
}

export function isPgPool(pool: PostgresPool): pool is PostgresPool & PgPool {
  return 'options' in pool;
}

function openOwnPools(given: string): SqlPools<PostgresPool> {
  const isPgs = PG_TLS.test(given) && !OTHER_TLS.test(given);
  const { url, ssl } = isPgs ? { url: given, ssl: undefined } : readTls(given, 'PostgresStore');
  const settings = { connectionString: url, ...(ssl && { ssl }) };
  const watchdog = new Watchdog(DIALECT, async () => {
    const { default: pg } = await import('pg');
    const client = new pg.Client(settings);
    client.connect(ignore);
    return wireOf(client);
  });

  return openPools(watchdog, async (max) => {
    const { default: pg } = await import('pg');
    class Client extends pg.Client {
      constructor() {
        super(settings);
        watchdog.watch(this, wireOf(this));
      }
    }
    // Before pg 8.7, this option would end the process with a TypeError.
    const allowExitOnIdle = 'unref' in pg.Client.prototype;
    const pool = new pg.Pool({ ...settings, Client, max, allowExitOnIdle }).on('error', ignore);
    const connect = (): Promise<PostgresClient> =>
      watchdog.take(
        () => pool.connect(),
        (client) => client.release(true),
      );
    return {
      options: pool.options,
      get totalCount(): number {
        return pool.totalCount;
      },
      connect,
      query: (sql: string, values?: unknown[]) =>
        withClient({ connect }, (client) => client.query(sql, values)),
      end: () => pool.end(),
    };
  });
}

function wireOf(given: object): Wire {
  const client = given as PgClient;
  client.on('error', ignore);
  return {
    socket: () => client.connection.stream,
    id: () => client.processID,
    isWaiting: () => !client.readyForQuery,
    select: async <Row>(sql: string) => (await client.query(sql)).rows as Row[],
    end: () => (client.readyForQuery ? void client.end() : client.connection.stream.destroy()),
  };
}

/** With no listener, a lost connection would end the process. Its next statement reports the outage. */
function ignore(): void {}

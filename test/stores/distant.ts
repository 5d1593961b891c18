// Healthy stores that are a network away, for the tests of overload.
import { randomUUID } from 'node:crypto';
import { beforeAll } from '@jest/globals';
import { Redis } from 'ioredis';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import { instanceOn } from '../support/instances.js';
import { MARIADB, MYSQL, startMysql } from '../support/servers/mysql.js';
import { startPostgres } from '../support/servers/postgres.js';
import { LOOPBACK } from '../support/servers/process.js';
import { startSlowProxy } from '../support/servers/proxy.js';
import { startRedis } from '../support/servers/redis.js';
import { IS_LONG_RUN } from '../support/tier.js';
import { afterTest, describeWith } from '../support/tools.js';

/** Only a test that fails takes this long. */
export const TIME_LIMIT = 180_000;

const sqlStoreOf = (Store) => async (urlOrPool, table: string) => {
  const store = new Store(urlOrPool, { table });
  await store.migrate();
  return store;
};

const KINDS = {
  PostgreSQL: { program: 'postgres', start: startPostgres, open: sqlStoreOf(PostgresStore) },
  MariaDB: { program: MARIADB, start: () => startMysql(MARIADB), open: sqlStoreOf(MysqlStore) },
  MySQL: { program: MYSQL, start: () => startMysql(MYSQL), open: sqlStoreOf(MysqlStore) },
  Redis: {
    program: 'redis-server',
    start: async () => ({ url: `redis://${LOOPBACK}:${(await startRedis()).port}` }),
    async open(url, name: string) {
      const client = new Redis(url, { keyPrefix: name }).on('error', () => undefined);
      afterTest(() => client.disconnect());
      await client.ping();
      return new RedisStore(client);
    },
  },
};

export type Kind = keyof typeof KINDS;

/** Every kind of SQL store in a long run, and otherwise those that CI has time for. */
export const sqlKinds = (...inCi: Kind[]): Kind[] =>
  IS_LONG_RUN ? ['PostgreSQL', 'MariaDB', 'MySQL'] : inCi;

/** An empty store on the server at `directUrl`, behind a proxy that adds `latency` to each round trip. */
export async function distantStore(kind: Kind, directUrl: string, latency = 20) {
  const proxy = await startSlowProxy(Number(new URL(directUrl).port), latency);
  afterTest(proxy.close);
  const url = Object.assign(new URL(directUrl), { port: proxy.port }).href;
  const name = `t${randomUUID()}`;

  async function startInstance(options = {}, urlOrPool: unknown = url) {
    const store = await KINDS[kind].open(urlOrPool, name);
    const app = instanceOn(store, options);
    afterTest(() => app.service.close());
    // So that the store has been checked, and has a connection.
    await app.service.execute(randomUUID(), () => 'ready', { process: 'default' });
    app.events.length = 0;
    const count = (type: string) => app.events.filter((event) => event.type === type).length;
    return Object.assign(app, { store, count });
  }
  return {
    url,
    roundTripsInARow: proxy.roundTripsInARow,
    startInstance,
    /** One with no proxy in its way, which checks what the others have left in the store. */
    startObserver: (options = {}) => startInstance(options, directUrl),
  };
}

export type Distant = Awaited<ReturnType<typeof distantStore>>;

/** A suite for each kind of store, with one server. */
export function describeDistant(
  kinds: Kind[],
  suite: (connect: (latency?: number) => Promise<Distant>, kind: Kind) => void,
) {
  for (const kind of kinds) {
    describeWith([KINDS[kind].program], kind, () => {
      let url: string;
      beforeAll(async () => void ({ url } = await KINDS[kind].start()), TIME_LIMIT);
      suite((latency) => distantStore(kind, url, latency), kind);
    });
  }
}

/** Maps a few at a time, for the parts of a test that are not meant to be a burst. */
export async function inGroups<T>(size: number, keys: string[], map: (key: string) => Promise<T>) {
  const results: T[] = [];
  for (let first = 0; first < keys.length; first += size) {
    results.push(...(await Promise.all(keys.slice(first, first + size).map(map))));
  }
  return results;
}

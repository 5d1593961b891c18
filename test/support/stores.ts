import { randomUUID } from 'node:crypto';
import { afterAll, beforeAll, describe } from '@jest/globals';
import { Cluster, Redis } from 'ioredis';
import oldestIoredis from 'ioredis-oldest';
import ioredis5 from 'ioredis5';
import { MemoryStore, type IdempotencyStore } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import pg from 'pg';
import { startPostgres } from './servers/postgres.js';
import { LOOPBACK } from './servers/process.js';
import { startRedis } from './servers/redis.js';
import { describeWith } from './tools.js';

export type NewStore = () => Promise<IdempotencyStore>;

type RedisDriver = { Redis: typeof Redis; Cluster: typeof Cluster };

/** All have the type of ioredis 6, because TypeScript cannot call a union of their constructors. */
export const REDIS_DRIVERS: [name: string, driver: RedisDriver][] = [
  ['ioredis 6', { Redis, Cluster }],
  ['ioredis 5', ioredis5 as unknown as RedisDriver],
];

/** With the oldest release that the peer range allows. */
export const ALL_REDIS_DRIVERS: typeof REDIS_DRIVERS = [
  ...REDIS_DRIVERS,
  // Its module is the class, and has no `Redis` member.
  [
    'ioredis 5.0',
    { Redis: oldestIoredis, Cluster: oldestIoredis.Cluster } as unknown as RedisDriver,
  ],
];

export function poolFor(connectionString: string, options: pg.PoolConfig = {}) {
  return new pg.Pool({ connectionString, ...options }).on('error', () => undefined);
}

export async function migratedStore(pool: pg.Pool, options = {}) {
  const store = new PostgresStore(pool, { table: `t${randomUUID()}`, ...options });
  await store.migrate();
  return store;
}

/** Runs a suite on each store. Every `newStore()` is empty. */
export function eachStore(suite: (newStore: NewStore) => void) {
  describe('on memory', () => suite(async () => new MemoryStore()));

  describeWith(['redis-server'], 'on Redis', () => {
    let client: Redis;
    beforeAll(async () => void (client = new Redis((await startRedis()).port, LOOPBACK)));
    afterAll(() => client.disconnect());
    suite(async () => new RedisStore(client, { prefix: `${randomUUID()}:` }));
  });

  describeWith(['postgres'], 'on PostgreSQL', () => {
    let pool: pg.Pool;
    beforeAll(async () => void (pool = poolFor((await startPostgres()).url, { max: 2 })));
    afterAll(() => pool.end());
    suite(() => migratedStore(pool));
  });
}

/** A transaction as an app opens one by hand. */
export async function inTransaction<T>(pool: pg.Pool, work: (tx: pg.PoolClient) => Promise<T>) {
  const client = await pool.connect();
  const ignore = () => undefined;
  client.on('error', ignore);
  try {
    await client.query('BEGIN');
    const result = await work(client);
    await client.query('COMMIT');
    return result;
  } catch (error) {
    await client.query('ROLLBACK').catch(ignore);
    throw error;
  } finally {
    client.off('error', ignore).release();
  }
}

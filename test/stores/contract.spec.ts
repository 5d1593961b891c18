import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import Keyv from 'keyv';
import { keyValueStore, MemoryStore, type IdempotencyStore } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import { keyvStore } from '../../docs/snippets/keyv.js';
import { memcachedStore } from '../../docs/snippets/memcached.js';
import { brokenCases } from '../support/broken-cases.js';
import { startMemcached } from '../support/servers/memcached.js';
import { startPgBouncer, startPostgres } from '../support/servers/postgres.js';
import { LOOPBACK } from '../support/servers/process.js';
import {
  SENTINEL_NAME,
  startCluster,
  startRedis,
  startSentinelSet,
} from '../support/servers/redis.js';
import { poolFor, ALL_REDIS_DRIVERS } from '../support/stores.js';
import { describeWith, tampered } from '../support/tools.js';

type Connect = () => IdempotencyStore | Promise<IdempotencyStore>;

async function failures(connect: Connect) {
  const [store, peer] = [await connect(), await connect()];
  const broken = await brokenCases(store, peer);
  await Promise.all([store.onShutdown?.(), peer.onShutdown?.()]);
  return broken;
}

const keepsTheContract = (name: string, connect: Connect) =>
  it(`${name} keeps the contract`, async () => expect(await failures(connect)).toEqual([]));

const closers: (() => unknown)[] = [];
afterAll(() => Promise.all(closers.map((close) => close())));

function redisStore(client, options = {}) {
  closers.push(() => client.disconnect());
  return new RedisStore(client, options);
}

describe('in this process', () => {
  const memory = new MemoryStore();
  keepsTheContract('MemoryStore', () => memory);
  const keyv = keyValueStore(new Keyv({ throwOnErrors: true }));
  keepsTheContract('keyValueStore over Keyv', () => keyv);
});

describeWith(['memcached'], 'Memcached', () => {
  let port: number;
  beforeAll(async () => void ({ port } = await startMemcached()));
  keepsTheContract('keyValueStore with a lock', () => memcachedStore(`${LOOPBACK}:${port}`));
});

describeWith(['redis-server'], 'Keyv on Redis', () => {
  let store: IdempotencyStore;
  beforeAll(
    async () => void (store = keyvStore(`redis://${LOOPBACK}:${(await startRedis()).port}`)),
  );
  keepsTheContract('keyValueStore with no lock', () => store);
});

const at = ({ port }) => ({ host: LOOPBACK, port });

for (const binary of [
  'redis-server',
  ...['redis-6.2', 'redis-8', 'valkey-9'].map((name) => `.tools/${name}/bin/redis-server`),
]) {
  describeWith([binary], binary, () => {
    let server;
    beforeAll(async () => void (server = await startRedis([], binary)));
    for (const [name, driver] of ALL_REDIS_DRIVERS) {
      keepsTheContract(name, () => redisStore(new driver.Redis(at(server))));
    }
    if (binary !== 'redis-server') return;
    for (const options of [
      { keyPrefix: 'app:' },
      { stringNumbers: true },
      { enableAutoPipelining: true },
      { replyMapping: 'resp3' } as const,
    ]) {
      for (const [name, driver] of ALL_REDIS_DRIVERS) {
        keepsTheContract(`${name} with ${JSON.stringify(options)}`, () =>
          redisStore(new driver.Redis({ ...at(server), ...options })),
        );
      }
    }
  });
}

describeWith(['redis-server'], 'Redis Cluster and Sentinel', () => {
  let nodes, sentinels;
  beforeAll(async () => {
    const [cluster, { sentinel }] = await Promise.all([startCluster(1), startSentinelSet()]);
    [nodes, sentinels] = [cluster.map(at), [at(sentinel)]];
  }, 90_000);

  for (const [name, driver] of ALL_REDIS_DRIVERS) {
    for (const waitForReplicas of [0, 1]) {
      const title = `${name} with waitForReplicas: ${waitForReplicas}`;
      const options = { waitForReplicas, replicaTimeout: '5s' };
      keepsTheContract(`a Cluster under ${title}`, () =>
        redisStore(new driver.Cluster(nodes, { keyPrefix: 'app:' }), options),
      );
      keepsTheContract(`an auto-pipelining Cluster under ${title}`, () =>
        redisStore(new driver.Cluster(nodes, { enableAutoPipelining: true }), options),
      );
      keepsTheContract(`Sentinel under ${title}`, () =>
        redisStore(new driver.Redis({ sentinels, name: SENTINEL_NAME }), options),
      );
    }
  }
});

describeWith(['postgres', 'pgbouncer'], 'PostgreSQL', () => {
  let database, bouncer;
  beforeAll(async () => void (bouncer = await startPgBouncer((database = await startPostgres()))));

  const connect = async (url, options) => {
    const pool = poolFor(url, options);
    closers.push(() => pool.end());
    const store = new PostgresStore(pool);
    await store.migrate();
    return store;
  };
  keepsTheContract('a pool of ten', () => connect(database.url, {}));
  keepsTheContract('a pool of two', () => connect(database.url, { max: 2 }));
  keepsTheContract('PgBouncer in transaction mode', () => connect(bouncer.url, {}));
  keepsTheContract('a serializable default', () =>
    connect(database.url, { options: '-c default_transaction_isolation=serializable' }),
  );
});

describe('the contract catches', () => {
  const failing = async (connect: Connect) =>
    (await failures(connect)).map((text) => text.split(': ')[0]);

  it('a claim that reads and then writes', async () => {
    const cache = new Map();
    const get = (key) => sleep(1, cache.get(key));
    const unlocked = () =>
      keyValueStore({
        get,
        set: (key, value) => cache.set(key, value),
        delete: (key) => cache.delete(key),
      });
    expect(await failing(unlocked)).toContain('one of many racing claims acquires an absent key');
  });

  it.each(['renew', 'complete', 'release'])('a %s with no token check', async (method) => {
    const store = new MemoryStore();
    const holders = new Map();
    const claim = (key, given) =>
      store
        .claim(key, given)
        .then((found) => (found.state === 'acquired' && holders.set(key, given), found));
    const broken = tampered(store, {
      claim,
      [method]: (key, given, record) => store[method](key, holders.get(key) ?? given, record),
    });
    expect(await failing(() => broken)).toContain('an attempt that was taken over has no say');
  });

  it('a timer that overflows at 30 days', async () => {
    const cache = new Map();
    const set = (key, value, ttl) => {
      cache.set(key, value);
      setTimeout(() => cache.get(key) === value && cache.delete(key), ttl | 0).unref();
    };
    const store = keyValueStore({
      get: (key) => cache.get(key),
      set,
      delete: (key) => cache.delete(key),
    });
    expect(await failing(() => store)).toEqual([
      'a lease or a TTL of over 30 days does not overflow',
    ]);
  });
});

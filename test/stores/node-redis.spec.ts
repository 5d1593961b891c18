import { beforeAll, describe, expect, it } from '@jest/globals';
import { Cluster, Redis } from 'ioredis';
import { RedisStore, type NodeRedisClient, type RedisClient } from 'nestjs-idempotency/redis';
import { createClient, createClientPool, createCluster, createSentinel, RESP_TYPES } from 'redis';
import { overIoredis, overNodeRedis } from '../../docs/snippets/redis.js';
import { brokenCases } from '../support/store-contract.js';
import { appOn, at, storeOn, trafficOf } from '../support/redis-app.js';
import { LOOPBACK, until, type Server } from '../support/servers/process.js';
import { startProxy } from '../support/servers/proxy.js';
import { ask, SENTINEL_NAME, startCluster, startSentinelSet } from '../support/servers/redis.js';
import { afterTest, describeWith, failureOf, warningsOf } from '../support/tools.js';

const UNAVAILABLE = 'IDEMPOTENCY_STORE_UNAVAILABLE';

describeWith(['redis-server'], 'RedisStore over node-redis', () => {
  let primary: Server, replica: Server, sentinel: Server, nodes: Server[];
  beforeAll(async () => {
    const [set, cluster] = await Promise.all([startSentinelSet(), startCluster()]);
    [primary, replica] = set.nodes;
    [sentinel, nodes] = [set.sentinel, cluster];
  }, 90_000);

  const single = (options = {}) => createClient({ socket: at(primary), ...options });
  const rootNodes = () => nodes.map((node) => ({ socket: at(node) }));
  const SEVERAL = {
    'a Cluster': (RESP): NodeRedisClient => createCluster({ rootNodes: rootNodes(), RESP }),
    'a pool': (RESP): NodeRedisClient =>
      createClientPool({ socket: at(primary), RESP }, { maximum: 4 }),
    'a Sentinel': (RESP): NodeRedisClient =>
      createSentinel({ name: SENTINEL_NAME, sentinelRootNodes: [at(sentinel)], RESP }),
  };
  const connected = async (client) => (await client.connect(), client);

  async function breachesWith(create: () => NodeRedisClient, options = {}) {
    const open = async () => storeOn(await connected(create()), options);
    return brokenCases(await open(), await open());
  }

  describe.each([2, 3])('keeps the contract under RESP%d', (RESP) => {
    it.each(Object.entries({ 'a client': (RESP) => single({ RESP }), ...SEVERAL }))(
      'with %s',
      async (_name, create) => {
        expect(await breachesWith(() => create(RESP))).toEqual([]);
      },
    );

    it('with a client and waitForReplicas', async () => {
      const options = { waitForReplicas: 1, replicaTimeout: '5s' };
      expect(await breachesWith(() => single({ RESP }), options)).toEqual([]);
    });
  });

  it.each(Object.entries(SEVERAL))('refuses waitForReplicas with %s', (_name, create) => {
    expect(() => new RedisStore(create(2), { waitForReplicas: 1 })).toThrow(/createClient\(\)/);
  });

  it("shares records with ioredis, under each client's keyPrefix and on a Cluster", async () => {
    const keyPrefix = 'app:';
    const pairs: [RedisClient, NodeRedisClient][] = [
      [new Redis({ ...at(primary), keyPrefix }), single({ keyPrefix })],
      [
        new Cluster(nodes.map(at), { keyPrefix }),
        createCluster({ rootNodes: rootNodes(), keyPrefix }),
      ],
    ];
    const claim = { token: 'a', fingerprint: 'f', lease: 9000, ttl: 9000, mayTakeOver: false };
    const record = Buffer.from(Array.from({ length: 256 }, (_, byte) => byte));
    for (const [ioredis, nodeRedis] of pairs) {
      const stores = [storeOn(ioredis), storeOn(await connected(nodeRedis))];
      for (const [index, writer] of stores.entries()) {
        await writer.complete(`shared${index}`, claim, record);
        expect(await stores[1 - index].get(`shared${index}`)).toEqual({
          state: 'completed',
          fingerprint: 'f',
          record,
        });
      }
    }
  });

  it('works as the docs set it up', async () => {
    const url = `redis://${LOOPBACK}:${primary.port}`;
    const [first, second] = [overIoredis(url), await overNodeRedis(url)];
    afterTest(() => (first.client.disconnect(), second.client.destroy()));
    expect(await brokenCases(first.store, second.store)).toEqual([]);
  });

  it("neither follows nor changes the app's type mapping", async () => {
    const typeMapping = { [RESP_TYPES.NUMBER]: String };
    const app = await appOn(await connected(single({ commandOptions: { typeMapping } })));
    const results = [await app.call('mapped'), await app.call('mapped')];
    expect({
      results,
      text: await app.client.echo('a'),
      number: await app.client.exists('a'),
    }).toEqual({
      results: [1, 1],
      text: 'a',
      number: '0',
    });
  });

  it('refuses, and does not run again, if a client hands over a record as text', async () => {
    const client = await connected(single());
    const app = await appOn(Object.assign(client, { withTypeMapping: () => client }));
    await app.call('text');
    const { code } = await failureOf(app.call('text'));
    expect({ code, runs: app.runs }).toEqual({ code: UNAVAILABLE, runs: 1 });
  });

  it('makes two round trips for a first call and one for a replay, and shares them', async () => {
    const { call, store } = await appOn(await connected(single()));
    await Promise.all([call('warm'), store.check()]);
    const trips = async (action) => (await trafficOf(primary, action)).scripts;
    expect({ first: await trips(call), replay: await trips(call) }).toEqual({
      first: 2,
      replay: 1,
    });
    const many = () => Promise.all(Array.from({ length: 50 }, (_, index) => call(`${index}`)));
    expect((await trafficOf(primary, many)).reads).toBeLessThanOrEqual(25);
  });

  it('warns of one node of a Cluster that evicts', async () => {
    await ask(nodes[2].port, 'config', 'set', 'maxmemory-policy', 'allkeys-lru');
    await ask(nodes[2].port, 'config', 'set', 'maxmemory', '1gb');
    afterTest(() => ask(nodes[2].port, 'config', 'set', 'maxmemory', '0'));
    const store = storeOn(await connected(createCluster({ rootNodes: rootNodes() })));
    expect(await warningsOf(store)).toEqual([expect.stringContaining('allkeys-lru')]);
  });

  it('follows a key that moves to another node of a Cluster', async () => {
    const app = await appOn(await connected(createCluster({ rootNodes: rootNodes() })));
    await app.call();
    const key = 'idem::default:key';
    const slot = Number(await ask(nodes[0].port, 'cluster', 'keyslot', key));
    const [from, to] = [0, 1].map((offset) => nodes[(Math.floor(slot / 5462) + offset) % 3].port);
    const idOf = async (port) => String(await ask(port, 'cluster', 'myid'));
    await ask(to, 'cluster', 'setslot', slot, 'importing', await idOf(from));
    await ask(from, 'cluster', 'setslot', slot, 'migrating', await idOf(to));
    await ask(from, 'migrate', LOOPBACK, to, key, 0, 5000);
    const during = await app.call();
    for (const port of [to, from]) {
      await ask(port, 'cluster', 'setslot', slot, 'node', await idOf(to));
    }
    expect({ during, after: await app.eventually() }).toEqual({ during: 1, after: 1 });
  });

  it('opens its second connection again after node-redis has given it up', async () => {
    const proxy = await startProxy(primary.port);
    afterTest(() => proxy.close());
    const client = await connected(single({ socket: { ...at(proxy), reconnectStrategy: false } }));
    const app = await appOn(client, { waitForReplicas: 1 });
    await app.eventually('before');
    proxy.cut();
    await until('the client to close', () => !client.isOpen);
    await client.connect();
    expect(await app.eventually('after')).toBe(2);
  });

  it('counts a claim only once a replica has it, and still replays while the replica is away', async () => {
    const options = { waitForReplicas: 1, replicaTimeout: '300ms', prefix: 'careful:' };
    const app = await appOn(await connected(single()), options);
    await app.eventually();
    replica.signal('SIGSTOP');
    afterTest(() => replica.signal('SIGCONT'));
    expect((await failureOf(app.call('new'))).cause.message).toContain('0 of 1 Redis replicas');
    expect({ replay: await app.call(), runs: app.runs }).toEqual({ replay: 1, runs: 1 });
  });
});

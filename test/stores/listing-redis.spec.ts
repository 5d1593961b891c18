import { beforeAll, describe, expect, it } from '@jest/globals';
import { Cluster, Redis } from 'ioredis';
import { createClient, createCluster } from 'redis';
import { fill, listingOf, onCallMethodsOf } from '../support/listing.js';
import { appOn, at, storeOn } from '../support/redis-app.js';
import { LOOPBACK, type Server } from '../support/servers/process.js';
import { ask, startCluster, startRedis, startTwemproxy } from '../support/servers/redis.js';
import { afterTest, describeWith, failureOf } from '../support/tools.js';
import { clusterListingCases, keyPrefix, unique } from './cluster-listing.js';

const MISUSE = 'IDEMPOTENCY_MISUSE';

describeWith(['redis-server'], 'listing one Redis server', () => {
  let server: Server;
  beforeAll(async () => void (server = await startRedis()));
  const newStore = (options = unique()) => storeOn(new Redis(at(server)), options);

  it('has every method for whoever is on call', () => {
    expect(onCallMethodsOf(newStore())).toEqual(['deleteIf', 'replaceRecord', 'timeLeft', 'list']);
  });

  it.each([
    ['ioredis', async () => new Redis({ ...at(server), keyPrefix })],
    ['node-redis', () => createClient({ socket: at(server), keyPrefix }).connect()],
  ])('gives every key in small pages, under the keyPrefix of %s', async (_, connect) => {
    const options = unique();
    const store = storeOn(await connect(), options);
    await fill(newStore({ prefix: `éa-x:${options.prefix}other` }), 1);
    const written = await fill(store, 1500);
    const { keys, largestPage } = await listingOf(store);
    expect(keys).toEqual(written);
    expect(largestPage).toBeLessThan(600);
  });

  it('leaves out foreign values, and does not remove them on a condition', async () => {
    const { prefix } = unique();
    const store = newStore({ prefix });
    const written = await fill(store, 1);
    await ask(server.port, 'hset', `${prefix}hash`, 'a', 1);
    await ask(server.port, 'set', `${prefix}text`, 'foreign', 'ex', 60);
    await ask(server.port, 'set', `${prefix}forever`, 'cats and dogs');
    await ask(server.port, 'set', `${prefix}two\nlines`, 'ca f done', 'ex', 60);
    const removal = async (key) => (await failureOf(store.deleteIf(key, 'completed'))).code;
    expect({
      keys: (await listingOf(store)).keys,
      hash: await removal('hash'),
      text: await removal('text'),
    }).toEqual({
      keys: written,
      hash: 'IDEMPOTENCY_RECORD_UNREADABLE',
      text: 'IDEMPOTENCY_RECORD_UNREADABLE',
    });
  });

  it('gives the service its own keys, and none of a service whose prefix extends its own', async () => {
    const { prefix } = unique();
    const open = (suffix) =>
      appOn(new Redis({ ...at(server), keyPrefix }), { prefix: prefix + suffix });
    const ours = await open('');
    await ours.call('ours');
    for (const suffix of ['eu:', 'v2', ':', 'eu:west:']) {
      const theirs = await open(suffix);
      await Promise.all([theirs.call('theirs'), theirs.call('shortened'.repeat(25))]);
    }
    const listed: unknown[] = [];
    for await (const { key, state } of ours.service.list()) listed.push({ key, state });
    expect(listed).toEqual([{ key: 'ours', state: 'completed' }]);
  });

  it('reads no whole record', async () => {
    const store = newStore();
    const written = await fill(store, 3, Buffer.alloc(1_000_000));
    await ask(server.port, 'config', 'resetstat');
    const { keys } = await listingOf(store);
    const stats = String(await ask(server.port, 'info', 'all'));
    expect({ keys, usesGet: stats.includes('cmdstat_get:') }).toEqual({
      keys: written,
      usesGet: false,
    });
    expect(Number(/total_net_output_bytes:(\d+)/.exec(stats)?.[1])).toBeLessThan(100_000);
  });

  it('lists and removes keys while Redis is full', async () => {
    const store = newStore();
    const [key] = await fill(store, 1);
    await ask(server.port, 'config', 'set', 'maxmemory', '1');
    afterTest(() => ask(server.port, 'config', 'set', 'maxmemory', '0'));
    expect({
      keys: (await listingOf(store)).keys,
      timeLeft: await store.timeLeft(key),
      isRemoved: await store.deleteIf(key, 'completed'),
    }).toEqual({ keys: [key], timeLeft: expect.any(Number), isRemoved: true });
  });

  it.each(['scan', 'getrange', 'info'])('says that it cannot list without %s', async (command) => {
    const rules = ['on', '>secret', '~idem:*', '+@all', `-${command}`];
    await ask(server.port, 'acl', 'setuser', command, ...rules);
    const user = { username: command, password: 'secret', enableReadyCheck: false };
    const store = storeOn(new Redis({ ...at(server), ...user }));
    const [key] = await fill(store, 1);
    const { code, message } = await failureOf(listingOf(store));
    expect({ code, message, isRemoved: await store.deleteIf(key, 'completed') }).toEqual({
      code: MISUSE,
      message: expect.stringContaining(command.toUpperCase()),
      isRemoved: true,
    });
  });

  it('fails if another server takes over, which would misread the cursor', async () => {
    const client = new Redis(at(server));
    const store = storeOn(client, unique());
    await fill(store, 1000);
    const failOver = async () => {
      client.options.port = (await startRedis()).port;
      client.disconnect(true);
      await new Promise((resolve) => client.once('ready', resolve));
    };
    expect((await failureOf(listingOf(store, failOver))).message).toContain('Another Redis server');
  });
});

describeWith(['redis-server', 'nutcracker'], 'listing behind twemproxy', () => {
  let proxy: Server;
  beforeAll(async () => {
    proxy = await startTwemproxy(await Promise.all([startRedis(), startRedis()]));
  });

  it.each([{}, { batch: false }])(
    'is refused with %j, and the connection stays',
    async (options) => {
      const plain = { enableReadyCheck: false, disableClientInfo: true, protocol: 2 } as const;
      const client = new Redis({ ...at(proxy), ...plain });
      let breaks = 0;
      client.on('reconnecting', () => breaks++);
      const { service } = await appOn(client, options, { storeTimeout: '10s' });
      const { code, message } = await failureOf(service.list()[Symbol.asyncIterator]().next());
      expect({ code, message, pong: await client.ping(), breaks }).toEqual({
        code: MISUSE,
        message: expect.stringContaining('proxy'),
        pong: 'PONG',
        breaks: 0,
      });
    },
  );
});

describeWith(['redis-server'], 'listing a Redis Cluster', () => {
  clusterListingCases({
    ioredis: (nodes, keyPrefix) => new Cluster(nodes, { keyPrefix }),
    'node-redis': (nodes, keyPrefix) =>
      createCluster({ rootNodes: nodes.map((socket) => ({ socket })), keyPrefix }).connect(),
  });

  describe('while a slot moves', () => {
    let nodes: Server[];
    beforeAll(async () => {
      nodes = await startCluster();
      // So that each master takes many pages, and a key can move into one that is being read.
      const client = new Cluster(nodes.map(at));
      await Promise.all(Array.from({ length: 10_000 }, (_, key) => client.set(`${key}`, '')));
      client.disconnect();
    }, 90_000);
    const idOf = async (port) => String(await ask(port, 'cluster', 'myid'));

    /** Opens the move of a slot with one key, from the last master to the first. */
    async function startMove(tag: string) {
      const store = storeOn(new Cluster(nodes.map(at)), { prefix: `{${tag}}:` });
      const [key] = await fill(store, 1);
      const [from, to] = [nodes[2].port, nodes[0].port];
      const slot = Number(await ask(from, 'cluster', 'keyslot', tag));
      const open = async () => {
        await ask(to, 'cluster', 'setslot', slot, 'importing', await idOf(from));
        await ask(from, 'cluster', 'setslot', slot, 'migrating', await idOf(to));
        await ask(from, 'migrate', LOOPBACK, to, `{${tag}}:${key}`, 0, 5000);
      };
      const close = async () => {
        for (const port of [to, from]) {
          await ask(port, 'cluster', 'setslot', slot, 'node', await idOf(to));
        }
      };
      return { store, key, open, close };
    }

    it('fails until the move has ended', async () => {
      const { store, key, open, close } = await startMove('a');
      const begunDuring = await failureOf(listingOf(store, open));
      const begunBefore = await failureOf(listingOf(store));
      await close();
      expect({ begunDuring, begunBefore, after: (await listingOf(store)).keys }).toMatchObject({
        begunDuring: { message: expect.stringContaining('moving slots') },
        begunBefore: { message: expect.stringContaining('moving slots') },
        after: [key],
      });
    });

    it('fails if the whole move fell between two pages', async () => {
      const { store, open, close } = await startMove('d');
      const { message } = await failureOf(listingOf(store, () => open().then(close)));
      expect(message).toContain('moving slots');
    });
  });
});

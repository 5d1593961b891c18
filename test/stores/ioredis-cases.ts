// What may differ between releases of ioredis. The ecosystem tier runs it on the old ones.
import { beforeAll, describe, expect, it } from '@jest/globals';
import type { Cluster, Redis } from 'ioredis';
import { appOn, at, storeOn } from '../support/redis-app.js';
import { LOOPBACK } from '../support/servers/process.js';
import { startProxy } from '../support/servers/proxy.js';
import {
  ask,
  SENTINEL_NAME,
  startCluster,
  startRedis,
  startReplicaOf,
  startSentinelSet,
} from '../support/servers/redis.js';
import { keepsTheContract } from '../support/store-contract.js';
import { afterTest, failureOf } from '../support/tools.js';

export type Ioredis = { Redis: typeof Redis; Cluster: typeof Cluster };

const UNAVAILABLE = 'IDEMPOTENCY_STORE_UNAVAILABLE';

/** The store contract, on each kind of deployment. */
export function contractCases(drivers: Record<string, Ioredis>) {
  let server, nodes, sentinels;
  beforeAll(async () => {
    const [single, cluster, { sentinel }] = await Promise.all([
      startRedis(),
      startCluster(1),
      startSentinelSet(),
    ]);
    [server, nodes, sentinels] = [at(single), cluster.map(at), [at(sentinel)]];
  }, 90_000);

  describe.each(Object.entries(drivers))('under %s', (_name, { Redis, Cluster }) => {
    for (const options of [
      {},
      { keyPrefix: 'app:' },
      { stringNumbers: true },
      { enableAutoPipelining: true },
      { replyMapping: 'resp3' } as const,
    ]) {
      keepsTheContract(`one server with ${JSON.stringify(options)}`, () =>
        storeOn(new Redis({ ...server, ...options })),
      );
    }

    describe.each([0, 1])('with waitForReplicas: %i', (waitForReplicas) => {
      const options = { waitForReplicas, replicaTimeout: '5s' };
      keepsTheContract('a Cluster', () =>
        storeOn(new Cluster(nodes, { keyPrefix: 'app:' }), options),
      );
      keepsTheContract('an auto-pipelining Cluster', () =>
        storeOn(new Cluster(nodes, { enableAutoPipelining: true }), options),
      );
      keepsTheContract('Sentinel', () =>
        storeOn(new Redis({ sentinels, name: SENTINEL_NAME }), options),
      );
    });
  });
}

/** Restarts, lost replies, replicas that lag, failovers and resharding. */
export function failureCases(driver: Ioredis) {
  it('works after SCRIPT FLUSH, refuses during an outage, and replays after a restart', async () => {
    const server = await startRedis(['--appendonly', 'yes', '--appendfsync', 'always']);
    const app = await appOn(new driver.Redis(at(server)), {}, { storeTimeout: '300ms' });
    await app.eventually();
    await ask(server.port, 'script', 'flush');
    expect(await app.call()).toBe(1);
    await server.stop();
    expect((await failureOf(app.call('during'))).code).toBe(UNAVAILABLE);
    await server.start();
    expect({ replay: await app.eventually(), newKey: await app.eventually('during') }).toEqual({
      replay: 1,
      newKey: 2,
    });
  });

  it('is not confused when the client resends a claim and a completion whose replies were lost', async () => {
    const proxy = await startProxy((await startRedis()).port);
    afterTest(() => proxy.close());
    const { service, call, store } = await appOn(
      new driver.Redis(at(proxy)),
      {},
      { storeTimeout: '10s', onConflict: 'reject' },
    );
    await Promise.all([call('warm'), store.check()]);
    let dropped = 0;
    const dropNext = () =>
      void (proxy.dropsReply = () => ((proxy.dropsReply = () => false), ++dropped > 0));
    dropNext();
    const first = await service.run('key', () => (dropNext(), 'once'), { process: 'default' });
    expect({ first, retry: await call(), dropped }).toEqual({
      first: { value: 'once', replayed: false },
      retry: 'once',
      dropped: 2,
    });
  });

  it('refuses new keys while the server is READONLY, and recovers', async () => {
    const [server, other] = [await startRedis(), await startRedis()];
    const app = await appOn(new driver.Redis(at(server)));
    await ask(server.port, 'replicaof', LOOPBACK, other.port);
    expect(await failureOf(app.call())).toMatchObject({
      code: UNAVAILABLE,
      cause: { message: expect.stringContaining('READONLY') },
    });
    await ask(server.port, 'replicaof', 'no', 'one');
    expect({ first: await app.eventually(), retry: await app.call() }).toEqual({
      first: 1,
      retry: 1,
    });
  });

  it('counts a claim only once a replica has it, and still replays while the replica is away', async () => {
    const primary = await startRedis();
    const replica = await startReplicaOf(primary.port);
    const app = await appOn(new driver.Redis(at(primary)), {
      waitForReplicas: 1,
      replicaTimeout: '300ms',
    });
    await app.eventually();
    replica.signal('SIGSTOP');
    expect((await failureOf(app.call('new'))).cause.message).toContain('0 of 1 Redis replicas');
    expect({ replay: await app.call(), runs: app.runs }).toEqual({ replay: 1, runs: 1 });
    replica.signal('SIGCONT');
    expect(await app.eventually('new')).toBe(2);
  });

  it('takes the first call under waitForReplicas when the client connects lazily and queues nothing', async () => {
    const primary = await startRedis();
    await startReplicaOf(primary.port);
    const options = { ...at(primary), lazyConnect: true, enableOfflineQueue: false };
    const client = new driver.Redis(options);
    await client.connect();
    const app = await appOn(
      client,
      { waitForReplicas: 1, replicaTimeout: '4s' },
      { storeTimeout: '10s' },
    );
    expect({ first: await app.call(), retry: await app.call() }).toEqual({ first: 1, retry: 1 });
  });

  it('replays after a Sentinel failover', async () => {
    const set = await startSentinelSet(2);
    const app = await appOn(
      new driver.Redis({ sentinels: [at(set.sentinel)], name: SENTINEL_NAME }),
      { waitForReplicas: 1 },
    );
    await app.eventually();
    await (await set.primary()).stop();
    expect({ replay: await app.eventually(), newKey: await app.eventually('after') }).toEqual({
      replay: 1,
      newKey: 2,
    });
  }, 60_000);

  it("follows a Cluster through resharding and failover, and waits for the replica of the key's own node", async () => {
    const nodes = await startCluster(1);
    const plain = await appOn(new driver.Cluster(nodes.map(at)));
    const careful = await appOn(new driver.Cluster(nodes.map(at)), {
      waitForReplicas: 1,
      replicaTimeout: '300ms',
    });
    const piped = await appOn(new driver.Cluster(nodes.map(at), { enableAutoPipelining: true }));
    await careful.eventually();
    await piped.eventually();

    const slotOf = async (key) =>
      Number(await ask(nodes[0].port, 'cluster', 'keyslot', `idem::default:${key}`));
    const slot = await slotOf('key');
    const [from, to] = [0, 1].map((offset) => (Math.floor(slot / 5462) + offset) % 3);
    const [fromId, toId] = await Promise.all(
      [from, to].map((index) => ask(nodes[index].port, 'cluster', 'myid') as Promise<string>),
    );
    await ask(nodes[to].port, 'cluster', 'setslot', slot, 'importing', fromId);
    await ask(nodes[from].port, 'cluster', 'setslot', slot, 'migrating', toId);
    await ask(nodes[from].port, 'migrate', LOOPBACK, nodes[to].port, 'idem::default:key', 0, 5000);
    expect({ plain: await plain.call(), piped: await piped.call() }).toEqual({
      plain: 1,
      piped: 1,
    });
    for (const index of [to, from]) {
      await ask(nodes[index].port, 'cluster', 'setslot', slot, 'node', toId);
    }
    expect({
      plain: await plain.call(),
      piped: await piped.call(),
      careful: await careful.call(),
    }).toEqual({
      plain: 1,
      piped: 1,
      careful: 1,
    });

    const keyOn = async (index, number = 0) =>
      Math.floor((await slotOf(number)) / 5462) === index ? `${number}` : keyOn(index, number + 1);
    nodes[3 + from].signal('SIGSTOP');
    expect((await failureOf(careful.call(await keyOn(from)))).code).toBe(UNAVAILABLE);
    expect(await careful.call(await keyOn(to))).toBe(2);
    nodes[3 + from].signal('SIGCONT');

    await nodes[to].stop();
    expect({
      movedKey: await plain.eventually(),
      otherKey: await plain.eventually(await keyOn(to)),
      piped: await piped.eventually(),
      runs: plain.runs + piped.runs,
    }).toEqual({ movedKey: 1, otherKey: 2, piped: 1, runs: 0 });
  }, 90_000);

  // ioredis 6 resends a redirected command without the rest of its pipeline, such as a WAIT.
  it("waits for the replica of a key's new node when its claim is redirected there", async () => {
    const nodes = await startCluster(1);
    const app = await appOn(new driver.Cluster(nodes.map(at)), {
      waitForReplicas: 1,
      replicaTimeout: '300ms',
    });
    await app.eventually('warm');

    const slot = Number(await ask(nodes[0].port, 'cluster', 'keyslot', 'idem::default:key'));
    const [from, to] = [0, 1].map((offset) => (Math.floor(slot / 5462) + offset) % 3);
    const idOf = async (index) => String(await ask(nodes[index].port, 'cluster', 'myid'));
    await ask(nodes[to].port, 'cluster', 'setslot', slot, 'importing', await idOf(from));
    for (const index of [to, from]) {
      await ask(nodes[index].port, 'cluster', 'setslot', slot, 'node', await idOf(to));
    }
    nodes[3 + to].signal('SIGSTOP');
    const { code } = await failureOf(app.call());
    expect({ code, runs: app.runs }).toEqual({ code: UNAVAILABLE, runs: 1 });
  }, 90_000);
}

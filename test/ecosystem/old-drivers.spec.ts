// The older releases that the peer ranges allow. They are given the types of the current ones.
import { beforeAll, describe, expect, it } from '@jest/globals';
import oldestIoredis from 'ioredis-oldest';
import ioredis5 from 'ioredis5';
import type { MongoClient } from 'mongodb';
import { MongoClient as MongoClient6 } from 'mongodb6';
import { RedisStore, type NodeRedisClient } from 'nestjs-idempotency/redis';
import { createClient, createCluster } from 'redis5';
import { clusterListingCases } from '../stores/cluster-listing.js';
import { contractCases, failureCases, type Ioredis } from '../stores/ioredis-cases.js';
import { driverCases } from '../stores/mongodb-cases.js';
import { MONGODB } from '../support/databases/index.js';
import { driverLibrary } from '../support/databases/mongodb/driver.js';
import { describeLibrary, useServer } from '../support/databases/suites.js';
import { at, storeOn } from '../support/redis-app.js';
import { startCluster, startRedis, startReplicaOf } from '../support/servers/redis.js';
import { keepsTheContract } from '../support/store-contract.js';
import { describeWith } from '../support/tools.js';
import { libraryContract } from '../transactions/library-contract.js';

describeWith(['redis-server'], 'RedisStore', () => {
  const latest5 = ioredis5 as unknown as Ioredis;
  // Its module is the class, and has no `Redis` member.
  const oldest = { Redis: oldestIoredis, Cluster: oldestIoredis.Cluster } as unknown as Ioredis;
  describe('the contract', () => contractCases({ 'ioredis 5': latest5, 'ioredis 5.0': oldest }));
  describe('under ioredis 5', () => failureCases(latest5));
  describe('listing a Cluster', () =>
    clusterListingCases({
      'ioredis 5': (nodes, keyPrefix) => new latest5.Cluster(nodes, { keyPrefix }),
      'ioredis 5.0': (nodes, keyPrefix) => new oldest.Cluster(nodes, { keyPrefix }),
    }));
});

describeWith(['redis-server'], 'RedisStore over node-redis 5', () => {
  let socket, rootNodes;
  beforeAll(async () => {
    const [primary, cluster] = await Promise.all([startRedis(), startCluster()]);
    await startReplicaOf(primary.port);
    [socket, rootNodes] = [at(primary), cluster.map((node) => ({ socket: at(node) }))];
  }, 90_000);

  describe.each([2, 3] as const)('under RESP%d', (RESP) => {
    const client = () => createClient({ socket, RESP }).connect();
    keepsTheContract('a client', async () => storeOn(await client()));
    keepsTheContract('a client with waitForReplicas', async () =>
      storeOn(await client(), { waitForReplicas: 1, replicaTimeout: '5s' }),
    );
    keepsTheContract('a Cluster', async () =>
      storeOn(await createCluster({ rootNodes, RESP }).connect()),
    );
  });

  it('has the types that the store takes, and is refused waitForReplicas on a Cluster', () => {
    const client: NodeRedisClient = createClient({ socket });
    const cluster: NodeRedisClient = createCluster({ rootNodes });
    const waiting = (each: NodeRedisClient) => () => new RedisStore(each, { waitForReplicas: 1 });
    expect(waiting(client)).not.toThrow();
    expect(waiting(cluster)).toThrow('createClient()');
  });
});

describeWith(MONGODB.programs, 'MongoStore under mongodb 6', () => {
  const Client = MongoClient6 as unknown as typeof MongoClient;
  const library = driverLibrary('its sessions', Client);
  const server = useServer(MONGODB.start);
  driverCases(() => server().url, Client);
  describeLibrary(library, server, (rig) => libraryContract(rig, library, MONGODB));
});

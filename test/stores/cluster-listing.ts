import { randomUUID } from 'node:crypto';
import { beforeAll, expect, it } from '@jest/globals';
import { fill, listingOf } from '../support/listing.js';
import { at, storeOn } from '../support/redis-app.js';
import { until, type Server } from '../support/servers/process.js';
import { ask, startCluster } from '../support/servers/redis.js';

/** With what a pattern would read as wildcards, and a letter of two bytes. */
export const keyPrefix = 'é[a]*?\\:';
export const unique = () => ({ prefix: `${randomUUID()}:` });

type Connect = (nodes: { host: string; port: number }[], keyPrefix: string) => unknown;

/** What each client of a Cluster must do. */
export function clusterListingCases(clients: Record<string, Connect>) {
  let nodes: Server[];
  beforeAll(async () => void (nodes = await startCluster(1)), 90_000);
  const storeOver = async (connect: Connect) =>
    storeOn(await connect(nodes.map(at), keyPrefix), unique());

  it.each(Object.entries(clients))(
    'gives the keys of every master under %s',
    async (_, connect) => {
      const store = await storeOver(connect);
      const written = await fill(store, 500);
      expect((await listingOf(store)).keys).toEqual(written);
    },
  );

  it('finds a promoted replica, though the client has been idle since the failover', async () => {
    const stores = await Promise.all(Object.values(clients).map(storeOver));
    const [written] = await Promise.all(stores.map((store) => fill(store, 30)));
    await ask(nodes[4].port, 'cluster', 'failover');
    await until('the old master to follow', async () =>
      String(await ask(nodes[1].port, 'info', 'replication')).includes('link_status:up'),
    );
    const promoted = new RegExp(`:${nodes[4].port}@\\S+ (myself,)?master`);
    for (const { port } of nodes) {
      await until('the news', async () =>
        promoted.test(String(await ask(port, 'cluster', 'nodes'))),
      );
    }
    const listed = await Promise.all(stores.map(async (store) => (await listingOf(store)).keys));
    expect(listed).toEqual(stores.map(() => written));
  });
}

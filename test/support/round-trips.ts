import { startProxy } from './servers/proxy.js';
import { afterTest } from './tools.js';

/** A way to a database on which requests are counted. */
export async function countingWayTo(directUrl: string) {
  const url = new URL(directUrl);
  const proxy = await startProxy(Number(url.port));
  afterTest(() => proxy.close());
  url.port = String(proxy.port);
  let requests = 0;
  proxy.delay = (bytes, forward) => {
    if (bytes > 0) requests++;
    forward();
  };
  return {
    url: url.href,
    /** The fewest of several calls, since a new connection, a poll or the pruner may add to one. */
    async roundTrips(call: (key: string) => Promise<unknown>, settle?: () => Promise<unknown>) {
      const counts: number[] = [];
      while (counts.length < 6) {
        const before = requests;
        await call(`key-${before}`);
        counts.push(requests - before);
        await settle?.();
      }
      return Math.min(...counts);
    },
  };
}

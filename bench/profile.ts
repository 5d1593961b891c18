import type { Profiler } from 'node:inspector';
import type { Setting } from './http.js';
import { measure, read, startSubject } from './load.js';
import { printTable } from './subject.js';

const SECONDS = 8;

/** Time in a function that matches none of these counts for its caller. */
const OWNERS: Record<string, RegExp> = {
  Library: /node_modules\/(nestjs-idempotency|@node-idempotency)\//,
  'Redis client': /node_modules\/(ioredis|@ioredis|redis-parser|@redis)\//,
  'Nest and RxJS': /node_modules\/(@nestjs|rxjs|tslib)\//,
  Adapter: /node_modules\//,
  Node: /^node:_http_/,
  GC: /^\(garbage collector\)$/,
  Idle: /^\(idle\)$/,
};

/** Whose code the server is in, as shares of its time under load. */
export async function profileHttp({ adapters, stores, warmUp }: Setting): Promise<void> {
  const rows = [];
  for (const ADAPTER of adapters) {
    for (const traffic of ['first', 'replay'] as const) {
      for (const LIBRARY of ['ours', 'peer']) {
        const env = { ADAPTER, LIBRARY, STORE: 'redis', STORE_URL: stores.redis };
        const server = await startSubject(env);
        await measure(server, traffic, warmUp);
        const profile = read<Profiler.Profile>(server, `profile/${SECONDS}`);
        await measure(server, traffic, SECONDS + 1);
        rows.push({ Case: `${ADAPTER}, ${traffic}, ${LIBRARY}`, ...sharesOf(await profile) });
        await server.stop();
      }
    }
  }
  printTable('Where the time goes on Redis', rows);
}

function sharesOf({ nodes, samples = [] }: Profiler.Profile): Record<string, string> {
  const owners = new Map<number, string>();
  // A caller comes before its callees.
  for (const { id, callFrame, children = [] } of nodes) {
    const place = callFrame.url || callFrame.functionName;
    const own = Object.entries(OWNERS).find(([, pattern]) => pattern.test(place))?.[0];
    const owner = own ?? owners.get(id) ?? 'Node';
    for (const node of [id, ...children]) owners.set(node, owner);
  }
  const share = (owner: string): number =>
    samples.filter((id) => owners.get(id) === owner).length / samples.length;
  return Object.fromEntries(
    Object.keys(OWNERS).map((owner) => [owner, `${Math.round(share(owner) * 100)}%`]),
  );
}

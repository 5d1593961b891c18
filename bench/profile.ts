import { writeFile } from 'node:fs/promises';
import type { Profiler } from 'node:inspector';
import { Contender } from './contender.js';
import { casesOf, labelsOf, type Setting } from './http.js';
import { printTable } from './subject.js';

const REQUESTS = 40_000;

/** Time in a function that matches none of these counts for its caller. */
const OWNERS: Record<string, RegExp> = {
  Library: /node_modules\/(nestjs-idempotency|@node-idempotency)\//,
  'Redis client': /node_modules\/(ioredis|@ioredis|redis-parser|@redis)\//,
  'Nest and RxJS': /node_modules\/(@nestjs|rxjs|tslib)\//,
  'Express or Fastify': /node_modules\//,
  Node: /^node:_http_/,
  GC: /^\(garbage collector\)$/,
  Idle: /^\(idle\)$/,
};

/** Whose code the server is in, as shares of its time under load. */
export async function profileHttp(setting: Setting): Promise<void> {
  const rows = [];
  for (const each of casesOf(setting)) {
    for (const traffic of ['first', 'replay'] as const) {
      for (const library of ['this', 'peer'] as const) {
        const contender = await Contender.start({ ...each, library }, setting.connections);
        await contender.send(traffic, REQUESTS);
        await contender.read('start-profile');
        await contender.send(traffic, REQUESTS);
        const profile = await contender.read<Profiler.Profile>('stop-profile');
        await contender.stop();
        const name = [each.adapter, each.store, traffic, library].join('-');
        await writeFile(`bench/build/${name}.cpuprofile`, JSON.stringify(profile));
        rows.push({ ...labelsOf(each, traffic), Of: library, ...sharesOf(profile) });
      }
    }
  }
  printTable('Where the time goes. The profiles are in bench/build.', rows);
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

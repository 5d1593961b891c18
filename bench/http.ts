import type { Server } from '../test/support/servers/process.js';
import { ask } from '../test/support/servers/redis.js';
import { measure, read, startSubject, type Sample, type Traffic } from './load.js';
import { median, printTable } from './subject.js';

export interface Setting {
  rounds: number;
  seconds: number;
  warmUp: number;
  adapters: string[];
  /** The URL of each store that is measured. */
  stores: Record<string, string>;
}

interface Line {
  library: string;
  store: string;
  traffic: Traffic;
  server: Server;
  samples: Sample[];
}

/** Rounds are interleaved, and each ratio is taken within its round, so that drift cancels out. */
export async function compareHttp(setting: Setting): Promise<void> {
  const { rounds, seconds, warmUp, adapters, stores } = setting;
  for (const ADAPTER of adapters) {
    const lines: Line[] = [];
    const add = async (library: string, store: string, ...traffics: Traffic[]): Promise<void> => {
      const server = await startSubject({
        ADAPTER,
        LIBRARY: library,
        STORE: store,
        STORE_URL: stores[store],
      });
      lines.push(...traffics.map((traffic) => ({ library, store, traffic, server, samples: [] })));
    };
    await add('none', '', 'undecorated');
    await add('interceptor', '', 'undecorated');
    await add('ours', 'memory', 'undecorated');
    for (const traffic of ['first', 'replay'] as const) {
      for (const store of Object.keys(stores)) {
        await add('ours', store, traffic);
        if (store !== 'postgres') await add('peer', store, traffic);
      }
    }

    for (const { server, traffic } of lines) await measure(server, traffic, warmUp);
    for (let round = 0; round < rounds; round++) {
      for (const line of round % 2 ? lines.toReversed() : lines) {
        line.samples.push(await measure(line.server, line.traffic, seconds));
      }
    }
    await Promise.all(lines.map(({ server }) => server.stop()));
    printTable(
      ADAPTER,
      lines.map((line) => rowOf(line, lines)),
    );
  }
}

function rowOf(line: Line, lines: Line[]): Record<string, string | number> {
  const { library, store, traffic, samples } = line;
  const isRival = (other: Line): boolean =>
    other.traffic === traffic &&
    (traffic === 'undecorated'
      ? other.library === 'interceptor'
      : other.library === 'peer' && other.store === store);
  const middle = (field: keyof Sample): number => median(samples.map((sample) => sample[field]));
  return {
    Traffic: traffic,
    Library: library,
    Store: traffic === 'undecorated' ? '' : store,
    'Requests/s': Math.round(middle('perSecond')),
    'Of none': ratio(line, lines[0]),
    'Of rival': library === 'ours' ? ratio(line, lines.find(isRival)) : '',
    'p99 ms': middle('p99').toFixed(1),
    'CPU µs': Math.round(middle('cpu')),
  };
}

/** The median, and the lowest and highest round. */
function ratio(line: Line, base?: Line): string {
  if (!base || base === line) return '';
  const ratios = line.samples.map(
    ({ perSecond }, round) => perSecond / (base.samples[round]?.perSecond ?? NaN),
  );
  return `${median(ratios).toFixed(2)} (${Math.min(...ratios).toFixed(2)}–${Math.max(...ratios).toFixed(2)})`;
}

export async function compareSizes({ adapters }: Setting, redis: Server): Promise<void> {
  const rows = [];
  const redisInUse = async (): Promise<number> =>
    Number(/used_memory:(\d+)/.exec(String(await ask(redis.port, 'info', 'memory')))?.[1]);

  for (const ADAPTER of adapters) {
    for (const LIBRARY of ['ours', 'peer']) {
      const bytesEach = async (STORE: string): Promise<number> => {
        const server = await startSubject({
          ADAPTER,
          LIBRARY,
          STORE,
          STORE_URL: `redis://127.0.0.1:${redis.port}`,
        });
        const inUse =
          STORE === 'redis' ? redisInUse : (): Promise<number> => read(server, 'memory');
        await measure(server, 'first', 2);
        await ask(redis.port, 'flushall');
        const before = await inUse();
        let records = 0;
        while (records < 50_000) records += (await measure(server, 'first', 2)).runs;
        const bytes = (await inUse()) - before;
        await server.stop();
        return Math.round(bytes / records);
      };
      rows.push({
        Adapter: ADAPTER,
        Library: LIBRARY,
        'Redis bytes': await bytesEach('redis'),
        'Process bytes': await bytesEach('memory'),
      });
    }
  }
  printTable('Bytes for each record of a 200-byte response', rows);
}

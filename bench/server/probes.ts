// What the benchmark asks of a server, at /probes/NAME.
import { Session } from 'node:inspector/promises';
import { memoryInUse, ORDER } from '../subject.js';

export interface Stats {
  readonly runs: number;
  /** Microseconds, of all threads. */
  readonly cpu: number;
}

let runs = 0;

export function placeOrder(): object {
  runs++;
  return ORDER;
}

const session = new Session();

const PROBES: Record<string, () => unknown> = {
  stats(): Stats {
    const { user, system } = process.cpuUsage();
    return { runs, cpu: user + system };
  },
  memory: memoryInUse,
  async 'start-profile'() {
    session.connect();
    await session.post('Profiler.enable');
    await session.post('Profiler.setSamplingInterval', { interval: 200 });
    await session.post('Profiler.start');
    return true;
  },
  'stop-profile': async () => (await session.post('Profiler.stop')).profile,
};

export async function probe(name: string): Promise<string> {
  return JSON.stringify(await PROBES[name]?.());
}

import { equal, ok } from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { freePort, LOOPBACK, startServer, type Server } from '../test/support/servers/process.js';
import { ask, startRedis } from '../test/support/servers/redis.js';
import { Load } from './load.js';
import type { Stats } from './server/probes.js';
import type { Setup } from './server/setup.js';
import { runWrk } from './wrk.js';

const REPLAYED_KEYS = 200;

export type Traffic = 'first' | 'replay' | 'unprotected';

export interface Turn {
  readonly requests: number;
  readonly seconds: number;
}

/** One app in a process of its own, with its own Redis, so that all their CPU time is its cost. */
export class Contender {
  private readonly load: Load;
  private readonly prefix = newPrefix();
  private keys = 0;
  private replays = 0;
  private expectedRuns = 0;

  private constructor(
    private readonly setup: Setup,
    private readonly server: Server,
    private readonly connections: number,
    readonly redis?: Server,
  ) {
    this.load = new Load(server.port, connections);
  }

  static async start(setup: Setup, connections: number): Promise<Contender> {
    const redis = setup.store === 'redis' ? await startRedis() : undefined;
    const port = await freePort();
    const url = redis && `redis://${LOOPBACK}:${redis.port}`;
    // Or a server that waits for its turn would collect garbage while another is measured.
    const flags = ['--no-memory-reducer'];
    const server = await startServer(
      process.execPath,
      port,
      [...flags, 'bench/build/bench/server/main.js', JSON.stringify({ ...setup, port, url })],
      { env: { NODE_ENV: 'production' } },
    );
    const contender = new Contender(setup, server, connections, redis);
    await contender.send('first', REPLAYED_KEYS);
    return contender;
  }

  async send(traffic: Traffic, count: number): Promise<Turn> {
    const isReplay = traffic === 'replay';
    if (!isReplay || !this.setup.store) this.expectedRuns += count;
    const nextKey = (): string =>
      this.prefix +
      String(isReplay ? this.replays++ % REPLAYED_KEYS : this.keys++).padStart(12, '0');
    const startedAt = performance.now();
    await this.load.send(pathOf(traffic), count, nextKey);
    return { requests: count, seconds: (performance.now() - startedAt) / 1000 };
  }

  async sendWithWrk(traffic: Traffic): Promise<Turn> {
    const isReplay = traffic === 'replay';
    const keys = isReplay
      ? { prefix: this.prefix, keys: REPLAYED_KEYS }
      : { prefix: newPrefix(), keys: Number.MAX_SAFE_INTEGER };
    const turn = await runWrk(this.server.port, pathOf(traffic), this.connections, keys);
    if (isReplay && this.setup.store) return turn;
    // wrk hangs up on its last requests, which may or may not run. They get time to end.
    await sleep(50);
    const { runs } = await this.read<Stats>('stats');
    const extra = runs - this.expectedRuns - turn.requests;
    ok(extra >= 0 && extra <= this.connections, `${extra} more runs than answers.`);
    this.expectedRuns = runs;
    return turn;
  }

  /** Microseconds so far. */
  async cpuTime(): Promise<{ server: number; store: number }> {
    const { cpu } = await this.read<Stats>('stats');
    const seconds =
      (await this.redisInfo('used_cpu_sys')) + (await this.redisInfo('used_cpu_user'));
    return { server: cpu, store: seconds * 1e6 };
  }

  async redisInfo(field: string): Promise<number> {
    if (!this.redis) return 0;
    const info = String(await ask(this.redis.port, 'info'));
    return Number(new RegExp(`^${field}:(.+)$`, 'm').exec(info)?.[1]);
  }

  async read<T>(probe: string): Promise<T> {
    const response = await fetch(`http://${LOOPBACK}:${this.server.port}/probes/${probe}`);
    return (await response.json()) as T;
  }

  /** Checks that first requests have run the handler, and replays have not. */
  async stop(): Promise<void> {
    const { runs } = await this.read<Stats>('stats');
    equal(
      runs,
      this.expectedRuns,
      `${runs} runs, and not ${this.expectedRuns}, on ${JSON.stringify(this.setup)}`,
    );
    await this.load.close();
    await this.server.stop();
    await this.redis?.stop();
  }
}

/** With the counter, a key is as long as a UUID. */
function newPrefix(): string {
  return randomUUID().slice(0, 24);
}

function pathOf(traffic: Traffic): string {
  return traffic === 'unprotected' ? '/unprotected' : '/orders';
}

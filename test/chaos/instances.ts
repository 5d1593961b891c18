import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { send } from '../support/client.js';
import { scratchFolder, startNode, until, type Server } from '../support/servers/process.js';
import { now, STORE_TIMEOUT, type Exit, type Stall } from './history.js';
import type { Memory } from './memory.js';
import type { Network } from './network.js';
import type { AppSettings } from './workloads.js';

export const INSTANCES = [0, 1, 2];
/** Never killed or restarted, so that whatever it leaks adds up. */
export const LONG_LIVED = 0;
export const RESTARTABLE = [1, 2];

/** As an orchestrator's. It is longer than the library's own wait for unwritten results. */
const SHUTDOWN_GRACE = 12_000;
/** How long a load balancer takes to notice that an instance is going. */
const NOTICE = 200;
const RECOVERY = { streak: 5, interval: 25, limit: 60_000 };
/** Longer than the default lease and the backoff of six failures together. */
const DRAIN_LIMIT = 100_000;

type SharedSettings = Pick<AppSettings, 'workload' | 'seed' | 'without' | 'providerUrl'>;

/** The app processes, and the load balancer in front of them. */
export class Instances {
  readonly exits: Exit[] = [];
  /** A process that is killed while it is paused never notes that stall itself. */
  readonly pauses: Stall[] = [];
  private readonly absent = new Set<number>();
  private readonly restarts = new Map<number, Promise<void>>();

  private constructor(
    readonly apps: Server[],
    readonly journals: string[],
  ) {}

  static async start(shared: SharedSettings, network: Network): Promise<Instances> {
    const folder = scratchFolder();
    const journals = INSTANCES.map((instance) => join(folder, `journal-${instance}`));
    const start = async (journal: string, instance: number) => {
      const storeUrl = await network.addLink(instance, 'store');
      const appUrl = await network.addLink(instance, 'app');
      const settings: AppSettings = { ...shared, instance, journal, storeUrl, appUrl };
      return startNode('build/test/chaos/app.js', { SETTINGS: JSON.stringify(settings) });
    };
    return new Instances(await Promise.all(journals.map(start)), journals);
  }

  route(draw: number): number {
    const present = INSTANCES.filter((instance) => !this.absent.has(instance));
    return present[Math.floor(draw * present.length)];
  }

  /** Two faults that want the same instance take turns. */
  restart(instance: number, signal: 'SIGKILL' | 'SIGTERM'): Promise<void> {
    const turn = Promise.resolve(this.restarts.get(instance)).then(async () => {
      const noticed = sleep(NOTICE).then(() => this.absent.add(instance));
      await Promise.all([this.stop(instance, signal), noticed]);
      await this.apps[instance].start();
      this.absent.delete(instance);
    });
    this.restarts.set(instance, turn);
    return turn;
  }

  async pause(instance: number, action: () => Promise<unknown>): Promise<void> {
    const from = now();
    this.apps[instance].signal('SIGSTOP');
    await action().finally(() => this.apps[instance].signal('SIGCONT'));
    this.pauses.push({ instance, from, to: now() });
  }

  /** Whether a new key succeeds within `storeTimeout`. */
  serves(instance: number, key: string = randomUUID(), user = 'probe'): Promise<boolean> {
    const signal = AbortSignal.timeout(STORE_TIMEOUT);
    const probe = { path: '/probe', key, headers: { 'x-user': user }, signal };
    return send(this.apps[instance].port, probe).then(
      ({ status }) => status === 201,
      () => false,
    );
  }

  /** Milliseconds from now until the first of five probes in a row that succeed. */
  async timeRecovery(instance: number): Promise<number> {
    const from = now();
    let streak: number[] = [];
    while (streak.length < RECOVERY.streak) {
      this.assertAlive(instance);
      if (now() - from > RECOVERY.limit) throw new Error('An app did not recover in a minute.');
      streak = (await this.serves(instance)) ? [...streak, now()] : [];
      await sleep(RECOVERY.interval);
    }
    return streak[0] - from;
  }

  async readMemory(): Promise<Memory> {
    const request = { method: 'GET', path: '/memory', key: null };
    return JSON.parse((await send(this.apps[LONG_LIVED].port, request)).text);
  }

  /** Resolves to whether no follow-up is left to run, in time. */
  drainFollowUps(): Promise<boolean> {
    const request = { method: 'GET', path: '/follow-ups', key: null };
    const isDrained = async () => (await send(this.apps[LONG_LIVED].port, request)).text === '0';
    return until('the follow-ups', isDrained, DRAIN_LIMIT).catch(() => false);
  }

  assertAlive(instance: number): void {
    const { isRunning, output } = this.apps[instance];
    if (!isRunning) throw new Error(`An app died by itself:\n${output}`);
  }

  private async stop(instance: number, signal: 'SIGKILL' | 'SIGTERM'): Promise<void> {
    this.assertAlive(instance);
    const app = this.apps[instance];
    const exit = { instance, from: now(), wasKilled: signal === 'SIGKILL' };
    const grace = setTimeout(() => {
      Object.assign(exit, { from: now(), wasKilled: true });
      app.signal('SIGKILL');
    }, SHUTDOWN_GRACE);
    await app.stop(signal).finally(() => clearTimeout(grace));
    this.exits.push({ ...exit, to: now() });
  }
}

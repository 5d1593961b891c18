import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '../../support/servers/process.js';
import { now } from '../history.js';
import type { Rig } from '../rig.js';
import { LEASE, RELEASES, RESTARTABLE } from './settings.js';
import type { Stage } from './stage.js';
import type { Traffic } from './traffic.js';

/** A number from 0 up to 1, fixed by the seed, the round, the fault and `purpose`. */
export type Draw = (purpose: string) => number;

/** The end of an app process. */
export interface Exit {
  instance: number;
  /** When it got its last signal. */
  from: number;
  /** When it was gone. */
  to: number;
  wasKilled: boolean;
}

export interface Pause {
  instance: number;
  from: number;
  to: number;
}

/** As an orchestrator's. It is longer than the library's own wait for unwritten results. */
const SHUTDOWN_GRACE = 12_000;
/** How long a load balancer takes to notice that an instance is going. */
const NOTICE = 200;
const SLOW_READERS = 4;
/** The share of replies that are lost while connections are being cut. That of a COMMIT is the worst to lose. */
const LOST = { replies: 0.05, commits: 0.5 };

/** The faults of the overlap campaigns. Any may strike while others last. */
export class Faults {
  readonly exits: Exit[] = [];
  readonly pauses: Pause[] = [];
  private readonly restarts = new Map<number, Promise<void>>();

  constructor(
    private readonly rig: Rig,
    private readonly stage: Stage,
    private readonly traffic: Traffic,
  ) {}

  /** Each resolves when the thing that it broke is back. */
  readonly kinds: Record<string, (draw: Draw) => Promise<unknown>> = {
    kill: (draw) => this.restart(pick(RESTARTABLE, draw), 'SIGKILL'),

    'rolling restart': async () => {
      for (const instance of RESTARTABLE) await this.restart(instance, 'SIGTERM');
    },

    pause: async (draw) => {
      const [instance, from] = [pick([...RELEASES.keys()], draw), now()];
      this.rig.apps[instance].signal('SIGSTOP');
      await last(draw);
      this.rig.apps[instance].signal('SIGCONT');
      this.pauses.push({ instance, from, to: now() });
    },

    'store freeze': (draw) => this.stage.freeze(() => last(draw)),

    outage: async (draw) => {
      await this.stage.server.stop();
      await last(draw);
      await this.stage.server.start();
    },

    'full store': async (draw) => {
      await until('the store to fill', () => this.stage.setFull(true), 60_000);
      await last(draw);
      await until('the store to have room', () => this.stage.setFull(false), 60_000);
    },

    'cut connections': async (draw) => {
      const { proxies } = this.stage.link;
      let replies = 0;
      for (const proxy of proxies) {
        proxy.cut();
        proxy.dropsReply = (request) =>
          draw(`reply ${replies++}`) <
          (this.stage.isCommit?.(request) ? LOST.commits : LOST.replies);
      }
      await last(draw);
      for (const proxy of proxies) proxy.dropsReply = () => false;
    },

    'one instance cut off': async (draw) => {
      const proxy = pick(this.stage.link.proxies, draw);
      proxy.dropsRequest = () => true;
      await last(draw);
      proxy.dropsRequest = () => false;
    },

    'slow readers': async (draw) => {
      for (let reader = 0; reader < SLOW_READERS; reader++) this.traffic.readSlowly(lengthOf(draw));
      await last(draw);
    },
  };

  /** Two faults that want the same instance take turns. */
  private restart(instance: number, signal: 'SIGKILL' | 'SIGTERM'): Promise<void> {
    const turn = Promise.resolve(this.restarts.get(instance)).then(async () => {
      const noticed = sleep(NOTICE).then(() => this.rig.absent.add(instance));
      await Promise.all([this.stop(instance, signal), noticed]);
      await this.rig.apps[instance].start();
      this.rig.absent.delete(instance);
    });
    this.restarts.set(instance, turn);
    return turn;
  }

  private async stop(instance: number, signal: 'SIGKILL' | 'SIGTERM'): Promise<void> {
    const app = this.rig.apps[instance];
    if (!app.isRunning) throw new Error(`An app died by itself:\n${app.output}`);
    const exit = { instance, from: now(), wasKilled: signal === 'SIGKILL' };
    const grace = setTimeout(() => {
      Object.assign(exit, { from: now(), wasKilled: true });
      app.signal('SIGKILL');
    }, SHUTDOWN_GRACE);
    await app.stop(signal).finally(() => clearTimeout(grace));
    this.exits.push({ ...exit, to: now() });
  }
}

function pick<T>(items: T[], draw: Draw): T {
  return items[Math.floor(draw('victim') * items.length)];
}

/** From a little under a lease to nearly three. */
function lengthOf(draw: Draw): number {
  return LEASE * (0.8 + draw('length') * 2);
}

function last(draw: Draw): Promise<void> {
  return sleep(lengthOf(draw));
}

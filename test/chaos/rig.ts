import { randomUUID } from 'node:crypto';
import { Agent } from 'node:http';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { RedisOptions } from 'ioredis';
import { send, type Answer } from '../support/client.js';
import { chance } from '../support/random.js';
import { scratchFolder, startNode, until, type Server } from '../support/servers/process.js';
import { isFinal, now, type Fault, type Operation } from './history.js';
import type { OverlapSettings } from './overlap/settings.js';
import { post, type Request } from './post.js';

export interface PaymentSettings {
  /** A name in `DATABASES`. */
  database: string;
  appUrl: string;
  storeUrl: string;
  providerUrl: string;
  isControl: boolean;
}

export interface AppSettings {
  seed: string;
  instance: number;
  ledger: string;
  lease: number;
  storeTimeout: number;
  redis?: RedisOptions;
  waitForReplicas?: number;
  sabotage?: string;
  payments?: PaymentSettings;
  overlap?: OverlapSettings;
}

export interface Retries {
  /** The number of the first try, which seeds its choices. */
  first: number;
  limit: number;
  /** Milliseconds without a response, after which the client sends another request. */
  patience: number;
  pause: (tries: number) => number;
}

/** A fault. It resolves when the thing that it broke works again. */
export type Injector = (instance: number) => Promise<unknown>;

const INSTANCES = 3;
/** Far longer than any handler and any pause. */
const HANG_LIMIT = 30_000;
const EAGER: Retries = { first: 0, limit: 600, patience: 400, pause: () => 100 };

/** App processes, clients that retry against them, and a record of both. */
export class Rig {
  readonly operations: Operation[] = [];
  readonly faults: Fault[] = [];
  requests = 0;
  isHangingUp = false;
  /** The instances that a load balancer would send nothing to. */
  readonly absent = new Set<number>();
  /** Only with a `timeout` does an agent drop an idle connection before the server does, and so avoid a reset. */
  private readonly agent = new Agent({ keepAlive: true, timeout: HANG_LIMIT });

  private constructor(
    private readonly settings: Omit<AppSettings, 'instance' | 'ledger'>,
    readonly apps: Server[],
    readonly ledgers: string[],
  ) {}

  static async start(settings: Rig['settings'], script = 'app.js'): Promise<Rig> {
    const folder = scratchFolder();
    const ledgers = Array.from({ length: INSTANCES }, (_, instance) =>
      join(folder, `ledger-${instance}`),
    );
    const start = (ledger: string, instance: number) =>
      startNode(`build/test/chaos/${script}`, {
        SETTINGS: JSON.stringify({ ...settings, instance, ledger }),
      });
    return new Rig(settings, await Promise.all(ledgers.map(start)), ledgers);
  }

  /** Faults that hit one app process. */
  readonly processFaults: Record<string, Injector> = {
    SIGKILL: async (instance) => {
      await this.apps[instance].stop('SIGKILL');
      await this.apps[instance].start();
    },
    'SIGSTOP past the lease': async (instance) => {
      this.apps[instance].signal('SIGSTOP');
      await sleep(this.settings.lease * 1.3);
      this.apps[instance].signal('SIGCONT');
    },
  };

  async inject(name: string, injector: Injector): Promise<void> {
    const draw = (purpose: string) => chance(this.settings.seed, this.faults.length, purpose);
    await sleep(200 + draw('gap') * 400);
    this.checkApps();
    const [instance, from] = [Math.floor(draw('instance') * INSTANCES), now()];
    await injector(instance);
    if (!(name in this.processFaults)) await this.recovered();
    this.faults.push({
      name,
      from,
      to: now(),
      instance: name in this.processFaults ? instance : undefined,
    });
  }

  checkApps(): void {
    if (this.apps.some((app) => !app.isRunning)) {
      throw new Error(`An app died by itself:\n${this.apps.map(({ output }) => output).join('')}`);
    }
  }

  /** One fault at a time: this one is over when every app reaches the store again, and has renewed its leases. */
  private async recovered(): Promise<void> {
    const probe = async ({ port }: Server) =>
      (await send(port, { path: '/probe', key: randomUUID() })).status === 201;
    await Promise.all(this.apps.map((app) => until('an app to recover', () => probe(app), 60_000)));
    await sleep(this.settings.lease / 3);
  }

  /** Retries until the answer is final. Like a real client, it also gives up on a slow request and sends another. */
  async perform(operation: Operation, sent: Request, retries = EAGER): Promise<void> {
    const { first, limit, patience, pause } = retries;
    const pending: Promise<void>[] = [];
    for (let tries = first; tries < first + limit && !operation.exchanges.some(isFinal); tries++) {
      const copies = chance(this.settings.seed, operation.id, tries, 'double click') < 0.15 ? 2 : 1;
      const round = Array.from({ length: copies }, (_, copy) =>
        this.ask(operation, sent, tries * 2 + copy),
      );
      pending.push(...round);
      await Promise.race([Promise.all(round), sleep(patience)]);
      if (!operation.exchanges.some(isFinal)) await sleep(pause(tries - first));
    }
    await Promise.all(pending);
  }

  async ask(operation: Operation, sent: Request, number: number): Promise<void> {
    const draw = (purpose: string) => chance(this.settings.seed, operation.id, number, purpose);
    const hangsUp = this.isHangingUp && draw('hangs up') < 0.7;
    const patience = hangsUp ? Math.floor(draw('when') * 30) : HANG_LIMIT;
    const headers = { ...sent.headers, 'x-try': number };
    const sentAt = now();
    this.requests++;
    const instance = this.route(draw('instance'));
    const ending = await post(this.apps[instance].port, { ...sent, headers }, this.agent, patience);
    const answer = typeof ending === 'string' ? undefined : ending;
    const outcome = answer?.status ?? (ending === 'broken' ? ending : hangsUp ? 'hung up' : 'hung');
    operation.exchanges.push({
      sentAt,
      endedAt: now(),
      outcome,
      body: outcome === 201 ? textOf(answer!) : undefined,
      instance,
      isReplay: answer?.replayed,
      code: outcome === 410 ? String(answer!.json.code) : undefined,
    });
  }

  private route(draw: number): number {
    const present = [...this.apps.keys()].filter((instance) => !this.absent.has(instance));
    return present[Math.floor(draw * present.length)];
  }

  close(): void {
    this.agent.destroy();
  }
}

/** Keeps only the length of any padding, so that the history fits in memory. */
function textOf({ text }: Answer): string {
  if (!text.includes('  ')) return text;
  // Copied, because a slice of a string keeps all of it alive.
  return Buffer.from(text.replace(/  +/, ({ length }) => `${length} spaces`)).toString();
}

import { setTimeout as sleep } from 'node:timers/promises';
import { chance } from '../support/random.js';
import { LOOPBACK, until, type Server } from '../support/servers/process.js';
import { startProxy } from '../support/servers/proxy.js';
import { ask, SENTINEL_NAME, startRedis, startSentinelSet } from '../support/servers/redis.js';
import { readLedgers, report } from './checker.js';
import type { Operation } from './history.js';
import { Rig, type Injector } from './rig.js';
import { idOf, sentFor } from './users.js';

export interface Plan {
  seed: string;
  faults: number;
  /** The least number of requests, or for a database the number of payments. */
  size: number;
  without?: string;
  /** Parts of the names of the faults to inject. Default: all. */
  only?: string[];
}

const CLIENTS = 48;
export const DURABLE = ['--appendonly', 'yes', '--appendfsync', 'always'];

export async function redisCampaign(plan: Plan): Promise<number> {
  const lease = 1500;
  const redis = await startRedis(DURABLE);
  const proxy = await startProxy(redis.port);
  const rig = await Rig.start({
    seed: plan.seed,
    lease,
    storeTimeout: 300,
    redis: { host: LOOPBACK, port: proxy.port },
    sabotage: plan.without,
  });
  const freeze = (time: number) => async () => {
    redis.signal('SIGSTOP');
    await sleep(time);
    redis.signal('SIGCONT');
  };
  let replies = 0;

  return run(rig, plan, lease, {
    ...rig.processFaults,
    'client hang-ups': async () => {
      rig.isHangingUp = true;
      await sleep(600);
      rig.isHangingUp = false;
    },
    'dropped store replies': async () => {
      proxy.dropsReply = () => chance(plan.seed, replies++) < 0.1;
      await sleep(600);
      proxy.dropsReply = () => false;
    },
    'store freeze': freeze(600),
    'restart with AOF': async () => {
      // So that loading the file does not take longer with each restart.
      await ask(redis.port, 'bgrewriteaof').catch(() => undefined);
      await until('the rewrite', async () =>
        String(await ask(redis.port, 'info', 'persistence')).includes('aof_rewrite_in_progress:0'),
      );
      await redis.stop('SIGKILL');
      await redis.start();
    },
    // These two are outside the promises, and run only when they are asked for.
    ...(plan.only && {
      'outage past the lease': freeze(lease * 1.5),
      'death during an outage': async (instance) => {
        await redis.stop('SIGKILL');
        await sleep(500);
        await Promise.all([rig.processFaults.SIGKILL(instance), redis.start()]);
      },
    }),
  }).finally(() => proxy.close());
}

export async function failoverCampaign(plan: Plan, waitForReplicas: number): Promise<number> {
  // Longer than a failover takes.
  const lease = 12_000;
  const set = await startSentinelSet(2);
  const redis = { sentinels: [{ host: LOOPBACK, port: set.sentinel.port }], name: SENTINEL_NAME };
  const rig = await Rig.start({
    seed: plan.seed,
    lease,
    storeTimeout: 600,
    redis,
    waitForReplicas,
  });

  const heirOf = (primary: Server) =>
    until(
      'a new primary',
      async () => ((await set.primary()) === primary ? undefined : set.primary()),
      60_000,
    );
  // What Sentinel does to a former primary, but only after some ten seconds.
  const demote = async (primary: Server, heir: Server) => {
    await ask(primary.port, 'replicaof', LOOPBACK, heir.port);
    await ask(primary.port, 'client', 'kill', 'type', 'normal');
    await set.settled();
  };

  return run(rig, plan, lease, {
    // On loopback a replica never lags, so the primary is cut off from them shortly before it dies.
    'failover from a dead primary': async () => {
      const primary = await set.primary();
      const replicas = set.nodes.filter((node) => node !== primary);
      replicas.forEach((replica) => replica.signal('SIGSTOP'));
      await ask(primary.port, 'client', 'kill', 'type', 'replica');
      await sleep(200);
      await primary.stop('SIGKILL');
      replicas.forEach((replica) => replica.signal('SIGCONT'));
      const heir = await heirOf(primary);
      await primary.start();
      await demote(primary, heir);
    },
    // As when Sentinel cannot reach a primary that the apps and one replica still can.
    'failover from a live primary': async () => {
      const primary = await set.primary();
      await until('a failover', () =>
        ask(set.sentinel.port, 'sentinel', 'failover', SENTINEL_NAME),
      );
      await demote(primary, await heirOf(primary));
    },
  });
}

async function run(
  rig: Rig,
  plan: Plan,
  lease: number,
  injectors: Record<string, Injector>,
): Promise<number> {
  const chosen = Object.entries(injectors).filter(
    ([name]) => plan.only?.some((part) => name.includes(part)) ?? true,
  );
  if (chosen.length === 0) {
    throw new Error(`--only matches none of: ${Object.keys(injectors).join(', ')}.`);
  }
  let areFaultsOver = false;

  const client = async () => {
    while (!areFaultsOver || rig.requests < plan.size) {
      const id = idOf(rig.operations.length);
      const operation: Operation = {
        id,
        isStrict: chance(plan.seed, id, 'strict') < 0.3,
        exchanges: [],
      };
      rig.operations.push(operation);
      await Promise.all([rig.perform(operation, sentFor(operation)), sleep(150)]);
    }
  };
  const inject = async () => {
    for (let fault = 0; fault < plan.faults; fault++) {
      await rig.inject(...chosen[fault % chosen.length]);
    }
    areFaultsOver = true;
  };
  await Promise.all([inject(), ...Array.from({ length: CLIENTS }, client)]);

  // Every key once more, to find a record that the store has lost since.
  const queue = rig.operations.values();
  const retryAll = async () => {
    for (const operation of queue) await rig.ask(operation, sentFor(operation), -1);
  };
  await Promise.all(Array.from({ length: CLIENTS }, retryAll));
  rig.close();
  return report(rig.operations, readLedgers(rig.ledgers), rig.faults, lease);
}

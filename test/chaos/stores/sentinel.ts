import { setTimeout as sleep } from 'node:timers/promises';
import { Redis } from 'ioredis';
import { RedisStore } from 'nestjs-idempotency/redis';
import { LOOPBACK, until, type Server } from '../../support/servers/process.js';
import { ask, SENTINEL_NAME, startSentinelSet } from '../../support/servers/redis.js';
import type { AppSettings, Backend, Client } from '../workloads.js';

const REPLICAS = 2;
/** `waitForReplicas` in the self-checks. */
const TOO_FEW: Record<string, number> = { 'replica-wait': 0, 'second-replica': 1 };

export async function start(): Promise<Backend> {
  const set = await startSentinelSet(REPLICAS);
  const { sentinel } = set;

  // On loopback a replica never lags, so the primary is cut off from them shortly before it dies.
  async function kill(primary: Server): Promise<void> {
    const replicas = set.nodes.filter((node) => node !== primary);
    replicas.forEach((replica) => replica.signal('SIGSTOP'));
    await ask(primary.port, 'client', 'kill', 'type', 'replica');
    await sleep(200);
    await primary.stop('SIGKILL');
    replicas.forEach((replica) => replica.signal('SIGCONT'));
  }

  async function failOver(state: 'dead' | 'alive'): Promise<void> {
    const old = await set.primary();
    if (state === 'dead') await kill(old);
    // As when Sentinel cannot reach a primary that the apps and one replica still can.
    else await until('a failover', () => ask(sentinel.port, 'sentinel', 'failover', SENTINEL_NAME));
    await until('a new primary', async () => (await set.primary()) !== old, 60_000);
    if (state === 'dead') await old.start();
    // What Sentinel does to a former primary, but only after some ten seconds.
    await ask(old.port, 'replicaof', LOOPBACK, (await set.primary()).port);
    await ask(old.port, 'client', 'kill', 'type', 'normal');
    await set.settled();
  }

  return { server: sentinel, url: `redis://${LOOPBACK}:${sentinel.port}`, failOver };
}

export async function connect({ storeUrl, without = '' }: AppSettings): Promise<Client> {
  const client = new Redis({
    sentinels: [{ host: LOOPBACK, port: Number(new URL(storeUrl).port) }],
    name: SENTINEL_NAME,
    retryStrategy: () => 50,
    sentinelRetryStrategy: () => 50,
  }).on('error', () => undefined);
  const waitForReplicas = TOO_FEW[without] ?? REPLICAS;
  return { store: new RedisStore(client, { waitForReplicas, replicaTimeout: 200 }) };
}

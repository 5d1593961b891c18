import { Redis } from 'ioredis';
import { RedisStore } from 'nestjs-idempotency/redis';
import { LOOPBACK } from '../../support/servers/process.js';
import { ask, startRedis } from '../../support/servers/redis.js';
import type { AppSettings, Backend, Client } from '../workloads.js';

export async function start(): Promise<Backend> {
  const server = await startRedis([
    ...['--appendonly', 'yes', '--appendfsync', 'always'],
    // So that loading the file does not take longer with each restart.
    ...['--auto-aof-rewrite-percentage', '25', '--auto-aof-rewrite-min-size', '16mb'],
  ]);
  return {
    server,
    url: `redis://${LOOPBACK}:${server.port}`,
    bandwidth: 100_000,
    // Unlike the proxies, a Redis that wakes up serves one connection's backlog before another's.
    setFrozen: (isFrozen) => server.signal(isFrozen ? 'SIGSTOP' : 'SIGCONT'),
    setFull: (isFull) => ask(server.port, 'config', 'set', 'maxmemory', isFull ? 1 : 0),
  };
}

export async function connect({ storeUrl }: AppSettings): Promise<Client> {
  const client = new Redis(storeUrl, { retryStrategy: () => 50 }).on('error', () => undefined);
  return { store: new RedisStore(client) };
}

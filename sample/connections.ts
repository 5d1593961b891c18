import { Global, Module, type OnApplicationShutdown } from '@nestjs/common';
import { Cluster, Redis } from 'ioredis';
import { MemoryStore, type IdempotencyStore } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import type { DataSource } from 'typeorm';
import { config } from './config.js';

const { databaseUrl, redisUrl, redisCluster, redisSentinels } = config;

/** The app's own clients, and the store that the environment picks. */
export class Connections implements OnApplicationShutdown {
  constructor(
    readonly store: IdempotencyStore,
    readonly database?: DataSource,
    private readonly redis?: Redis | Cluster,
  ) {}

  /** Not `onModuleDestroy`: running attempts store their results after that. */
  async onApplicationShutdown(): Promise<void> {
    this.redis?.disconnect();
    await this.database?.destroy();
  }
}

@Global()
@Module({ providers: [{ provide: Connections, useFactory: connect }], exports: [Connections] })
export class ConnectionsModule {}

async function connect(): Promise<Connections> {
  if (databaseUrl) {
    const { openDatabase } = await import('./payments/tables.js');
    const database = await openDatabase(databaseUrl);
    // Given a URL, the store opens its own pool, so a claim never waits behind the app's transactions.
    const store = new PostgresStore(databaseUrl);
    await store.migrate();
    return new Connections(store, database);
  }

  const redis = connectRedis();
  if (!redis) return new Connections(new MemoryStore());
  const options = { prefix: 'orders:', waitForReplicas: redisSentinels ? 1 : 0 };
  return new Connections(new RedisStore(redis, options), undefined, redis);
}

/** The client is all that differs between a single server, a Cluster and Sentinel. */
function connectRedis(): Redis | Cluster | undefined {
  if (redisCluster) return new Cluster(addresses(redisCluster));
  if (redisSentinels) return new Redis({ sentinels: addresses(redisSentinels), name: 'primary' });
  return redisUrl ? new Redis(redisUrl) : undefined;
}

/** Reads `host:port,host:port`. */
function addresses(list: string): { host: string; port: number }[] {
  return list.split(',').map((address) => {
    const { hostname, port } = new URL(`redis://${address.trim()}`);
    return { host: hostname, port: Number(port) };
  });
}

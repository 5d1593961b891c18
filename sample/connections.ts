import { Global, Injectable, Module, type OnApplicationShutdown } from '@nestjs/common';
import { Cluster, Redis } from 'ioredis';
import {
  MemoryStore,
  type IdempotencyOptions,
  type IdempotencyOptionsFactory,
  type IdempotencyStore,
} from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import pg from 'pg';

const { DATABASE_URL, REDIS_URL, REDIS_CLUSTER, REDIS_SENTINELS } = process.env;

/** The app's own clients, and the store that the environment picks. */
@Injectable()
export class Connections implements IdempotencyOptionsFactory, OnApplicationShutdown {
  // Without a listener, the error of an idle connection would end the process.
  readonly pool = DATABASE_URL
    ? new pg.Pool({ connectionString: DATABASE_URL }).on('error', console.error)
    : undefined;
  private readonly redis = connectRedis();

  async createIdempotencyOptions(): Promise<IdempotencyOptions> {
    return { store: await this.createStore() };
  }

  /** Not `onModuleDestroy`: running attempts store their results after that. */
  async onApplicationShutdown(): Promise<void> {
    this.redis?.disconnect();
    await this.pool?.end();
  }

  private async createStore(): Promise<IdempotencyStore> {
    if (this.pool) {
      const store = new PostgresStore(this.pool);
      await store.migrate();
      return store;
    }
    if (!this.redis) return new MemoryStore();
    return new RedisStore(this.redis, {
      prefix: 'orders:',
      waitForReplicas: REDIS_SENTINELS ? 1 : 0,
    });
  }
}

@Global()
@Module({ providers: [Connections], exports: [Connections] })
export class ConnectionsModule {}

/** The client is all that differs between a single server, a Cluster and Sentinel. */
function connectRedis(): Redis | Cluster | undefined {
  if (REDIS_CLUSTER) return new Cluster(addresses(REDIS_CLUSTER));
  if (REDIS_SENTINELS) return new Redis({ sentinels: addresses(REDIS_SENTINELS), name: 'primary' });
  return REDIS_URL ? new Redis(REDIS_URL) : undefined;
}

/** Reads `host:port,host:port`. */
function addresses(list: string): { host: string; port: number }[] {
  return list.split(',').map((address) => {
    const { hostname, port } = new URL(`redis://${address.trim()}`);
    return { host: hostname, port: Number(port) };
  });
}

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
import type { DataSource } from 'typeorm';
import { openLedger } from './payments/ledger.js';

const { DATABASE_URL, REDIS_URL, REDIS_CLUSTER, REDIS_SENTINELS } = process.env;

/** The app's own clients, and the store that the environment picks. */
@Injectable()
export class Connections implements IdempotencyOptionsFactory, OnApplicationShutdown {
  private database?: DataSource;
  private readonly redis = connectRedis();

  async createIdempotencyOptions(): Promise<IdempotencyOptions> {
    return DATABASE_URL ? this.usePostgres(DATABASE_URL) : { store: this.createStore() };
  }

  /** Not `onModuleDestroy`: running attempts store their results after that. */
  async onApplicationShutdown(): Promise<void> {
    this.redis?.disconnect();
    await this.database?.destroy();
  }

  private async usePostgres(url: string): Promise<IdempotencyOptions> {
    const database = (this.database = await openLedger(url));
    // Given a URL, the store opens its own pool, so a claim never waits behind the app's transactions.
    const store = new PostgresStore(url);
    await store.migrate();
    return { store, transactions: { run: (work) => database.transaction(work) } };
  }

  private createStore(): IdempotencyStore {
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

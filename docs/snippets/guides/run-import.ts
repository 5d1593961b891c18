import { Redis } from 'ioredis';
import { createIdempotency } from 'nestjs-idempotency/core';
import { RedisStore } from 'nestjs-idempotency/redis';
import { importKeys, parseOwnKey } from './migrate.js';

const redis = new Redis(process.env.REDIS_URL!);
const idempotency = createIdempotency({ store: new RedisStore(redis, { prefix: 'orders:' }) });
void importKeys(redis, idempotency, 'idempotency:', 'POST /orders', parseOwnKey)
  .then(console.log)
  .finally(async () => {
    await idempotency.close();
    redis.disconnect();
  });

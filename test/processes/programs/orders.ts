// An app on Redis whose handler notes each run in Redis, and waits there for leave to finish.
import { randomUUID } from 'node:crypto';
import { Controller, Module, Post } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Redis } from 'ioredis';
import { CurrentAttempt, IdempotencyModule, Idempotent, type Attempt } from 'nestjs-idempotency';
import { RedisStore } from 'nestjs-idempotency/redis';
import { until } from '../../support/servers/process.js';

const redis = new Redis(process.env.REDIS_URL!);

@Controller('things')
class Things {
  @Post()
  @Idempotent()
  async create(@CurrentAttempt() { key, takeover }: Attempt) {
    await redis.incr(`runs:${key}`);
    await until('the gate', () => redis.get(`gate:${key}`));
    return { id: randomUUID(), takeover };
  }
}

@Module({
  imports: [IdempotencyModule.forRoot({ store: new RedisStore(redis), lease: process.env.LEASE })],
  controllers: [Things],
})
class Root {}

await (await NestFactory.create(Root)).listen(process.env.PORT!, '127.0.0.1');

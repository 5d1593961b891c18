// A BullMQ or RabbitMQ worker. Its effect is a counter in Redis, and it fails at random before that.
import { BullModule, Processor, WorkerHost } from '@nestjs/bullmq';
import { Controller, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Ctx, EventPattern, Payload, Transport } from '@nestjs/microservices';
import { Redis } from 'ioredis';
import { IdempotencyModule, IdempotencyService, Idempotent } from 'nestjs-idempotency';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';
import { RedisStore } from 'nestjs-idempotency/redis';
import { chance } from '../../support/random.js';

const {
  REDIS_URL = '',
  RABBITMQ_URL,
  QUEUE = '',
  NAME = '',
  FAILURE_RATE = '0',
  HANGS,
} = process.env;
const redis = new Redis(REDIS_URL);

async function work(id: string) {
  const attempt = await redis.hincrby(`${QUEUE}:attempts`, id, 1);
  if (HANGS) await new Promise(() => undefined);
  if (chance('seed', id, attempt) < Number(FAILURE_RATE)) throw new Error('A planned failure.');
  await redis.multi().hincrby(`${QUEUE}:effects`, id, 1).sadd(`${QUEUE}:workers`, NAME).exec();
}

@Processor(QUEUE, { concurrency: 20, lockDuration: 1000, stalledInterval: 300, maxStalledCount: 5 })
class Jobs extends WorkerHost {
  @IdempotentJob({ key: 'data.id', process: 'jobs' })
  async process(job) {
    await work(job.data.id);
  }
}

@Controller()
class Events {
  @EventPattern('paid')
  @Idempotent({ key: 'id', process: 'events' })
  async onPaid(@Payload() { id }, @Ctx() context) {
    const channel = context.getChannelRef();
    await work(id).then(
      () => channel.ack(context.getMessage()),
      () => channel.nack(context.getMessage()),
    );
  }
}

const idempotency = IdempotencyModule.forRoot({
  store: new RedisStore(redis, { prefix: `${QUEUE}:keys:` }),
  lease: '3s',
  retryAfter: '100ms',
});

@Module({
  imports: [
    idempotency,
    BullModule.forRoot({ connection: { url: REDIS_URL } }),
    BullModule.registerQueue({ name: QUEUE }),
  ],
  providers: [Jobs],
})
class BullRoot {}

@Module({ imports: [idempotency], controllers: [Events] })
class RabbitRoot {}

if (RABBITMQ_URL) {
  const options = { urls: [RABBITMQ_URL], queue: QUEUE, noAck: false, prefetchCount: 40 };
  const app = await NestFactory.createMicroservice(RabbitRoot, {
    transport: Transport.RMQ,
    options,
  });
  app.get(IdempotencyService).events$.subscribe(({ type }) => {
    if (type === 'hit' || type === 'complete') void redis.incr(`${QUEUE}:finished`);
  });
  await app.enableShutdownHooks().listen();
} else {
  (await NestFactory.createApplicationContext(BullRoot)).enableShutdownHooks();
}
await redis.sadd(`${QUEUE}:ready`, NAME);

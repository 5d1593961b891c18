import { expect, it } from '@jest/globals';
import { BullModule, getQueueToken, Processor, WorkerHost } from '@nestjs/bullmq';
import { Controller } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Ctx, EventPattern, Transport } from '@nestjs/microservices';
import amqp from 'amqplib';
import { CurrentAttempt, Idempotent } from 'nestjs-idempotency';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';
import { rootModule, startContext } from '../../support/apps.js';
import { useLedger } from '../../support/ledger.js';
import { startRabbit } from './servers.js';
import { LOOPBACK, until } from '../../support/servers/process.js';
import { startRedis } from '../../support/servers/redis.js';
import { afterTest, describeWith, logger } from '../../support/tools.js';

const options = { transactional: true };

describeWith(['postgres'], 'transactional', () => {
  const { newStore, write, writeTwice, rows, thirdTimeLucky } = useLedger();

  describeWith(['redis-server'], 'on a BullMQ job', () => {
    it('makes one row, through failures and a duplicate', async () => {
      let runs = 0;
      @Processor('payments')
      class Payments extends WorkerHost {
        @IdempotentJob({ key: 'data.id', process: 'pay', ...options })
        process(_job, _token?, @CurrentAttempt() attempt?): Promise<unknown> {
          return thirdTimeLucky({ attempt, run: ++runs });
        }
      }
      const { port } = await startRedis();
      const { app } = await startContext({
        module: { store: await newStore() },
        imports: [
          BullModule.forRoot({ connection: { host: LOOPBACK, port } }),
          BullModule.registerQueue({ name: 'payments' }),
        ],
        providers: [Payments],
      });
      const queue = app.get(getQueueToken('payments'));
      for (const _delivery of [1, 2]) await queue.add('pay', { id: 1 }, { attempts: 3 });
      await until('both jobs', async () => (await queue.getCompletedCount()) === 2);
      expect({ runs, rows: await rows() }).toEqual({ runs: 3, rows: 1 });
    });
  });

  describeWith(['rabbitmq-server', 'epmd'], 'on a RabbitMQ handler', () => {
    it('sends its ack only after the commit, and rolls back when it nacks', async () => {
      let runs = 0;
      @Controller()
      class Events {
        @EventPattern<string>('paid')
        @Idempotent({ ...options, process: 'pay', retryAfter: 10 })
        async onPaid(@Ctx() context, @CurrentAttempt() { tx }) {
          await (++runs === 1 ? writeTwice : write)(tx);
          context.getChannelRef()[runs === 2 ? 'nack' : 'ack'](context.getMessage());
          // This message is dropped on purpose.
          if (runs === 4) throw new Error('poison');
        }
      }
      const { url } = await startRabbit();
      const root = rootModule({ controllers: [Events], module: { store: await newStore() } });
      const app = await NestFactory.createMicroservice(root, {
        transport: Transport.RMQ,
        options: { urls: [url], queue: 'paid', noAck: false, prefetchCount: 1 },
        logger,
      });
      afterTest(() => app.close());
      await app.listen();
      const connection = await amqp.connect(url);
      afterTest(() => connection.close());
      const channel = await connection.createChannel();
      // With a prefetch of one, each arrives only once the one before is acknowledged.
      for (const idempotencyKey of 'abc') {
        channel.sendToQueue(
          'paid',
          Buffer.from(JSON.stringify({ pattern: 'paid', data: { idempotencyKey } })),
        );
      }
      await until('both rows', async () => (await rows()) === 2);
      expect(runs).toBe(5);
    }, 90_000);
  });
});

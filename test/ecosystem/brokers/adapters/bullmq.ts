import { BullModule, Processor, WorkerHost } from '@nestjs/bullmq';
import { NestFactory } from '@nestjs/core';
import { Queue } from 'bullmq';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';
import type { Adapter } from '../adapter.js';

export const bullmq: Adapter = {
  broker: 'redis',
  redelivery: 'broker',
  open(url, name) {
    const queue = new Queue(name, { connection: { url } });
    return {
      publish: (payload, key) => queue.add('pay', { ...payload, key }, { attempts: 3 }),
      countLeft: () => queue.getJobCountByTypes('waiting', 'active', 'delayed'),
      countDead: () => queue.getFailedCount(),
      close: () => queue.close(),
    };
  },
  consume({ url, queue, options, root, work }) {
    @Processor(queue, { lockDuration: 3000, stalledInterval: 500 })
    class Jobs extends WorkerHost {
      @IdempotentJob({ ...options, key: 'data.key' }) async process(job) {
        await work(job.data);
      }
    }
    const imports = [
      BullModule.forRoot({ connection: { url } }),
      BullModule.registerQueue({ name: queue }),
    ];
    return NestFactory.createApplicationContext(root({ imports, providers: [Jobs] }));
  },
};

import { Processor, WorkerHost } from '@nestjs/bullmq';
import { Logger } from '@nestjs/common';
import type { Job } from 'bullmq';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';

@Processor('fulfilment')
export class FulfilmentProcessor extends WorkerHost {
  private readonly logger = new Logger('Fulfilment');

  @IdempotentJob({ key: 'data.orderId', process: 'fulfil', required: true })
  process(job: Job<{ orderId: string }>): Promise<{ shippedAt: Date }> {
    this.logger.log(`Shipped order ${JSON.stringify(job.data.orderId)}`);
    return Promise.resolve({ shippedAt: new Date() });
  }
}

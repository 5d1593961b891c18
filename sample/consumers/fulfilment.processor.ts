import { Processor, WorkerHost } from '@nestjs/bullmq';
import { Logger } from '@nestjs/common';
import type { Job } from 'bullmq';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';

type FulfilmentJob = Job<{ orderId?: number | string }, unknown, 'ship' | 'refund'>;

/** One processor gets every job of its queue, so the key says what to do as well as for which order. */
function keyOf({ name, data }: FulfilmentJob): string | undefined {
  return data.orderId ? `${name}.${data.orderId}` : undefined;
}

/** Order ids are unique across shops, so these keys need no tenant. */
@Processor('fulfilment')
export class FulfilmentProcessor extends WorkerHost {
  private readonly logger = new Logger('Fulfilment');

  @IdempotentJob({ key: keyOf, process: 'fulfil', tenant: false, required: true })
  process({ name, data }: FulfilmentJob): Promise<{ doneAt: Date }> {
    const done = name === 'refund' ? 'Refunded' : 'Shipped';
    this.logger.log(`${done} order ${JSON.stringify(data.orderId)}`);
    return Promise.resolve({ doneAt: new Date() });
  }
}

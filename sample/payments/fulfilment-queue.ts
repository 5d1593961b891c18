import { Logger, type OnApplicationShutdown } from '@nestjs/common';
import { Queue } from 'bullmq';

/** The BullMQ queue that consumers/ works off. With no Redis, a job is only logged. */
export class FulfilmentQueue implements OnApplicationShutdown {
  private readonly queue?: Queue;

  constructor(redisUrl?: string) {
    if (redisUrl) this.queue = new Queue('fulfilment', { connection: { url: redisUrl } });
  }

  /** BullMQ ignores a job whose id it has already. */
  async add(name: string, data: { orderId: number }, options: { jobId: string }): Promise<void> {
    if (this.queue) await this.queue.add(name, data, options);
    else Logger.log(`No queue to ${name} order ${data.orderId}. Set REDIS_URL.`, 'Checkout');
  }

  async onApplicationShutdown(): Promise<void> {
    await this.queue?.close();
  }
}

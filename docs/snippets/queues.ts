import type { Message } from '@aws-sdk/client-sqs';
import { Nack, RabbitSubscribe } from '@golevelup/nestjs-rabbitmq';
import { Processor, WorkerHost } from '@nestjs/bullmq';
import { Injectable } from '@nestjs/common';
import type { Job } from 'bullmq';
import { Idempotent } from 'nestjs-idempotency';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';

declare function SqsMessageHandler(name: string, isBatch?: boolean): MethodDecorator;
declare function ship(orderId: string): Promise<boolean>;
declare function refund(orderId: string): Promise<boolean>;
declare function shipOrderIn(message: Message): Promise<void>;

@Injectable()
export class Shipping {
  @RabbitSubscribe({ exchange: 'orders', routingKey: 'paid', queue: 'shipping' })
  @Idempotent({ key: 'eventId', process: 'ship' })
  async onPaid(event: { eventId: string; orderId: string }): Promise<Nack | undefined> {
    const hasShipped = await ship(event.orderId);
    return hasShipped ? undefined : new Nack(true);
  }

  @SqsMessageHandler('orders')
  @Idempotent({ process: 'ship' })
  async onMessage(message: Message): Promise<void> {
    await shipOrderIn(message);
  }
}

@Processor('fulfilment')
export class FulfilmentProcessor extends WorkerHost {
  @IdempotentJob({ key: 'data.orderId', process: 'fulfil' })
  async process({ name, data }: Job<{ orderId: string }>): Promise<void> {
    await (name === 'refund' ? refund(data.orderId) : ship(data.orderId));
  }
}

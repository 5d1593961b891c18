import type { Message } from '@aws-sdk/client-sqs';
import { Nack, RabbitSubscribe } from '@golevelup/nestjs-rabbitmq';
import { Injectable } from '@nestjs/common';
import { Idempotent } from 'nestjs-idempotency';

declare function SqsMessageHandler(name: string, isBatch?: boolean): MethodDecorator;
declare function ship(orderId: string): Promise<boolean>;
declare function shipOrderIn(message: Message): Promise<void>;

@Injectable()
export class Shipping {
  // #region golevelup
  @RabbitSubscribe({ exchange: 'orders', routingKey: 'paid', queue: 'shipping' })
  @Idempotent({ key: 'eventId', process: 'ship', required: true })
  async onPaid(event: { eventId: string; orderId: string }): Promise<Nack | undefined> {
    const hasShipped = await ship(event.orderId);
    return hasShipped ? undefined : new Nack(true);
  }
  // #endregion

  // #region sqs
  @SqsMessageHandler('orders')
  @Idempotent({ process: 'ship' })
  async onMessage(message: Message): Promise<void> {
    await shipOrderIn(message);
  }
  // #endregion
}

/* eslint-disable @typescript-eslint/no-unsafe-call, @typescript-eslint/no-unsafe-member-access -- Nest types the channel as any */
import { Controller, type INestApplication } from '@nestjs/common';
import { Ctx, EventPattern, Payload, RmqContext, Transport } from '@nestjs/microservices';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import type { EntityManager } from 'typeorm';

declare class Shipment {
  orderId: string;
}
declare function ship(orderId: string): Promise<void>;

interface OrderPaid {
  eventId: string;
  orderId: string;
}

export async function consume(app: INestApplication, url: string) {
  // #region connect
  app.connectMicroservice({
    transport: Transport.RMQ,
    options: { urls: [url], queue: 'shipping', noAck: false, prefetchCount: 20 },
  });
  await app.startAllMicroservices();
  // #endregion
}

@Controller()
export class Shipping {
  // #region message
  @EventPattern<string>('order.paid')
  @Idempotent({ key: 'eventId', process: 'ship' })
  async onPaid(@Payload() event: OrderPaid, @Ctx() context: RmqContext) {
    await ship(event.orderId);
    context.getChannelRef().ack(context.getMessage());
  }
  // #endregion
}

@Controller()
export class ShippingWithInbox {
  // #region inbox
  @EventPattern<string>('order.paid')
  @Idempotent({ key: 'eventId', process: 'ship', transactional: true })
  async onPaid(
    @Payload() { orderId }: OrderPaid,
    @Ctx() context: RmqContext,
    @CurrentAttempt() { tx }: Attempt<EntityManager>,
  ) {
    await tx.insert(Shipment, { orderId });
    context.getChannelRef().ack(context.getMessage());
  }
  // #endregion
}

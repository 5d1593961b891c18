import { Body, Controller, Post } from '@nestjs/common';
import type { ClientProxy } from '@nestjs/microservices';
import { CurrentAttempt, FollowUp, Idempotent } from 'nestjs-idempotency';
import type { Attempt, FollowUpCall } from 'nestjs-idempotency';
import { lastValueFrom } from 'rxjs';
import type { EntityManager } from 'typeorm';

declare class Order {
  id: number;
  item: string;
}

@Controller('orders')
export class OrdersController {
  constructor(private readonly broker: ClientProxy) {}

  // #region create
  @Post()
  @Idempotent({ transactional: true })
  async create(@Body('item') item: string, @CurrentAttempt() attempt: Attempt<EntityManager>) {
    const order = await attempt.tx.save(Order, { item });
    await attempt.afterCommit('order-placed', { orderId: order.id });
    return order;
  }
  // #endregion

  // #region publish
  @FollowUp('order-placed')
  async publish({ data, key }: FollowUpCall<{ orderId: number }>) {
    await lastValueFrom(this.broker.emit('order.placed', { ...data, eventId: key }));
  }
  // #endregion
}

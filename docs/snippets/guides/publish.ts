// Needs: npm install @nestjs/microservices amqplib amqp-connection-manager
import { Body, Controller, Inject, Module, Post } from '@nestjs/common';
import { ClientProxy, ClientsModule, Transport } from '@nestjs/microservices';
import { CurrentAttempt, FollowUp, Idempotent } from 'nestjs-idempotency';
import type { Attempt, FollowUpCall } from 'nestjs-idempotency';
import { lastValueFrom } from 'rxjs';
import { Column, Entity, PrimaryGeneratedColumn, type EntityManager } from 'typeorm';

@Entity()
export class Order {
  @PrimaryGeneratedColumn() id!: number;
  @Column() item!: string;
}

@Controller('orders')
export class OrdersController {
  constructor(@Inject('broker') private readonly broker: ClientProxy) {}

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

// Import this in your root module, and list Order in TypeORM's entities.
@Module({
  imports: [
    ClientsModule.register([
      {
        name: 'broker',
        transport: Transport.RMQ,
        options: { urls: ['amqp://127.0.0.1'], queue: 'orders', persistent: true },
      },
    ]),
  ],
  controllers: [OrdersController],
})
export class OrdersModule {}

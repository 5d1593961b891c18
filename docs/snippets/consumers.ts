import { Injectable } from '@nestjs/common';
import { Args, Mutation, Resolver } from '@nestjs/graphql';
import { Cron } from '@nestjs/schedule';
import { IdempotencyService, Idempotent } from 'nestjs-idempotency';

declare class Order {}
declare function ship(orderId: string): Promise<Order>;
declare function sendInvoices(): Promise<void>;

// #region service
@Injectable()
export class Fulfilment {
  constructor(private readonly idempotency: IdempotencyService) {}

  fulfil(orderId: string): Promise<Order> {
    return this.idempotency.execute(orderId, () => ship(orderId), { process: 'fulfil' });
  }
}
// #endregion

@Injectable()
export class Invoicing {
  // #region method
  @Cron('0 6 * * *') // every instance fires, and one of them does the work
  @Idempotent({ key: () => new Date().toISOString().slice(0, 10), process: 'daily-invoices' })
  async invoice(): Promise<void> {
    await sendInvoices();
  }
  // #endregion
}

@Resolver()
export class OrdersResolver {
  // #region mutation
  @Mutation(() => Order)
  @Idempotent()
  shipOrder(@Args('orderId') orderId: string, @Args('idempotencyKey') _key: string) {
    return ship(orderId);
  }
  // #endregion
}

/* eslint-disable @typescript-eslint/explicit-function-return-type -- the manual quotes this, so it is kept short */
import {
  Body,
  ConflictException,
  Controller,
  Post,
  UseGuards,
  UsePipes,
  ValidationPipe,
} from '@nestjs/common';
import { CurrentAttempt, FollowUp, Idempotent } from 'nestjs-idempotency';
import type { Attempt, FollowUpCall } from 'nestjs-idempotency';
import { MoreThan, type EntityManager } from 'typeorm';
import { ApiKeyGuard } from '../tenants/api-key.guard.js';
import { Cart } from './cart.js';
import { FulfilmentQueue } from './fulfilment-queue.js';
import { PaymentProvider, type Charge } from './payment-provider.js';
import { Order, Stock } from './tables.js';

@Controller('checkout')
@UseGuards(ApiKeyGuard) // in your app, your own sign-in
@UsePipes(new ValidationPipe({ transform: true })) // or the client could set the amount
export class CheckoutController {
  constructor(
    private readonly provider: PaymentProvider,
    private readonly queue: FulfilmentQueue,
  ) {}

  // #region checkout
  @Post()
  @Idempotent({ required: true, transactional: true })
  async checkout(@Body() cart: Cart, @CurrentAttempt() attempt: Attempt<EntityManager>) {
    const pay = () => this.provider.charge(cart, attempt.deriveKey('charge'));
    const charge = await attempt.step('charge', pay, { transactional: false, undo: 'refund' });

    // After the charge, so that no row is locked while the provider works.
    const { customer, item } = cart;
    const taken = await attempt.tx.decrement(Stock, { item, units: MoreThan(0) }, 'units', 1);
    if (!taken.affected) throw new ConflictException('Sold out');
    const order = await attempt.tx.save(Order, { customer, item, charge: charge.id });
    await attempt.afterCommit('paid', { orderId: order.id });
    return order;
  }

  @FollowUp('refund') // if the checkout never commits
  async refund({ data, stepKey, key }: FollowUpCall<Charge | undefined>) {
    const charge = data ?? (await this.provider.findCharge(stepKey));
    if (charge) await this.provider.refund(charge.id, key);
  }

  @FollowUp('paid') // if it does
  async publish({ data, key }: FollowUpCall<{ orderId: number }>) {
    await this.queue.add('ship', data, { jobId: key });
  }
  // #endregion
}

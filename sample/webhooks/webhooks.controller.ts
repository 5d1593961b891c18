import { Body, Controller, HttpCode, NotFoundException, Post, UseGuards } from '@nestjs/common';
import { IsInt, IsString, Min } from 'class-validator';
import { CurrentAttempt, IdempotentWebhook, type Attempt } from 'nestjs-idempotency';
import type { EntityManager } from 'typeorm';
import { Order, Refund } from '../payments/tables.js';
import { SignatureGuard } from './signature.guard.js';

export class RefundEvent {
  @IsString() id!: string;
  @IsString() charge!: string;
  @IsInt() @Min(1) amount!: number;
}

@Controller('webhooks')
export class WebhooksController {
  @Post('refunds')
  @HttpCode(204)
  @UseGuards(SignatureGuard)
  @IdempotentWebhook({
    key: 'body.id',
    process: 'book-refund',
    tenant: false, // the provider's event ids are unique across shops
    transactional: true,
  })
  async onRefund(
    @Body() { charge, amount }: RefundEvent,
    @CurrentAttempt() { tx }: Attempt<EntityManager>,
  ): Promise<void> {
    // The event may arrive before its order is saved. A 404 is not recorded, so the next delivery runs.
    if (!(await tx.existsBy(Order, { charge }))) throw new NotFoundException();
    await tx.insert(Refund, { charge, amount });
  }
}

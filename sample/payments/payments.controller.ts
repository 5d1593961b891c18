import { Body, Controller, Post, UseGuards } from '@nestjs/common';
import { IsInt, IsNotEmpty, IsString, Max, Min, NotContains } from 'class-validator';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import type { EntityManager } from 'typeorm';
import { config } from '../config.js';
import { ApiKeyGuard } from '../tenants/api-key.guard.js';
import { charge, FakeProvider } from './fake-provider.js';
import { book, Receipt } from './ledger.js';

/** Refuses what the ledger could not hold, before any money moves. */
export class NewPayment {
  @IsString() @IsNotEmpty() @NotContains('\0') reference!: string;
  @IsInt() @Min(1) @Max(99_999_999) amount!: number;
}

@Controller('payments')
@UseGuards(ApiKeyGuard)
export class PaymentsController {
  constructor(private readonly provider: FakeProvider) {}

  // #region pay
  @Post()
  @Idempotent({
    required: true,
    transactional: true,
    type: Receipt,
    onAbandoned: config.onAbandoned, // after a crash, 'retry' resumes and 'reject' waits for an operator
  })
  async pay(
    @Body() { reference, amount }: NewPayment,
    @CurrentAttempt() attempt: Attempt<EntityManager>,
  ): Promise<Receipt> {
    // No rollback undoes a charge, so a retry skips this step. If the process dies inside it,
    // the provider recognises the derived key.
    const charged = await attempt.step(
      'charge',
      () => charge(this.provider.url, { reference, amount }, attempt.deriveKey('charge')),
      { transactional: false },
    );

    // The ledger's row and the key's record commit together, or neither does.
    return book(attempt.tx, charged);
  }
  // #endregion
}

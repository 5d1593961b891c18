import { Body, Controller, Post } from '@nestjs/common';
import { IsInt, IsNotEmpty, Min } from 'class-validator';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import type { EntityManager } from 'typeorm';
import { charge, FakeProvider } from './fake-provider.js';
import { Receipt } from './ledger.js';

export class NewPayment {
  @IsNotEmpty() reference!: string;
  @IsInt() @Min(1) amount!: number;
}

@Controller('payments')
export class PaymentsController {
  constructor(private readonly provider: FakeProvider) {}

  // #region pay
  @Post()
  @Idempotent({ required: true, transactional: true, type: Receipt })
  async pay(
    @Body() { reference, amount }: NewPayment,
    @CurrentAttempt() attempt: Attempt<EntityManager>,
  ): Promise<Receipt> {
    // No rollback undoes a charge, so a retry skips this step. If the process dies inside it,
    // the provider recognises the derived key.
    const { id } = await attempt.step(
      'charge',
      () => charge(this.provider.url, { reference, amount }, attempt.deriveKey('charge')),
      { transactional: false },
    );

    // This row and the key's record commit together, or neither does.
    return attempt.tx.save(attempt.tx.create(Receipt, { charge: id, reference, amount }));
  }
  // #endregion
}

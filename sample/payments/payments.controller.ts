import { Body, Controller, Post, type OnModuleInit } from '@nestjs/common';
import { IsInt, IsNotEmpty, Min } from 'class-validator';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import type pg from 'pg';
import { Connections } from '../connections.js';
import { charge, FakeProvider } from './fake-provider.js';
import { addToLedger, createLedger, inTransaction, type Receipt } from './ledger.js';

export class NewPayment {
  @IsNotEmpty() reference!: string;
  @IsInt() @Min(1) amount!: number;
}

@Controller('payments')
export class PaymentsController implements OnModuleInit {
  private readonly pool: pg.Pool;

  constructor(
    connections: Connections,
    private readonly provider: FakeProvider,
  ) {
    this.pool = connections.pool as pg.Pool;
  }

  onModuleInit(): Promise<void> {
    return createLedger(this.pool);
  }

  // #region pay
  @Post()
  @Idempotent({ required: true })
  async pay(@Body() payment: NewPayment, @CurrentAttempt() attempt: Attempt): Promise<Receipt> {
    // A retry skips the step. If this process dies inside it, the provider knows the derived key.
    const charged = await attempt.step('charge', () =>
      charge(this.provider.url, payment, attempt.deriveKey('charge')),
    );

    // The ledger row and the result commit together, or neither does.
    return inTransaction(this.pool, async (tx) => {
      const receipt = await addToLedger(tx, charged);
      await attempt.completeIn(tx, receipt);
      return receipt;
    });
  }
  // #endregion
}

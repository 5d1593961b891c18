import { deepStrictEqual } from 'node:assert';
import { Body, Controller, Injectable, Post } from '@nestjs/common';
import { Test } from '@nestjs/testing';
import { CurrentAttempt, Idempotent, type Attempt } from 'nestjs-idempotency';
import { createTestAttempt } from 'nestjs-idempotency/testing';

@Injectable()
export class PaymentProvider {
  charge(amount: number, key: string): Promise<{ id: string }> {
    return Promise.resolve({ id: `${key}/${amount}` });
  }
}

@Controller('payments')
export class PaymentsController {
  constructor(private readonly provider: PaymentProvider) {}

  @Post()
  @Idempotent({ required: true })
  async pay(@Body('amount') amount: number, @CurrentAttempt() attempt: Attempt) {
    const key = attempt.deriveKey('charge');
    const charge = await attempt.step('charge', () => this.provider.charge(amount, key));
    return { chargeId: charge.id };
  }
}

export async function resumesAfterTheCharge(): Promise<void> {
  // #region attempt
  const provider = { charge: () => Promise.reject(new Error('Charged twice.')) };
  const attempt = createTestAttempt({ takeover: true, steps: { charge: { id: 'ch_1' } } });

  const receipt = await new PaymentsController(provider).pay(500, attempt);
  deepStrictEqual(receipt, { chargeId: 'ch_1' });
  // #endregion
}

export async function runsUnderAMocker(): Promise<void> {
  const module = await Test.createTestingModule({ controllers: [PaymentsController] })
    .useMocker((token) => (token === PaymentProvider ? { charge: () => ({ id: 'ch_1' }) } : {}))
    .compile();

  const receipt = await module.get(PaymentsController).pay(500, createTestAttempt());
  deepStrictEqual(receipt, { chargeId: 'ch_1' });
}

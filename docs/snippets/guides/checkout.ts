import { equal, ok } from 'node:assert';
import type { INestApplication } from '@nestjs/common';
import { IdempotencyService } from 'nestjs-idempotency';
import { crashTest } from 'nestjs-idempotency/testing';
import { DataSource } from 'typeorm';
import { Order } from '../../../sample/payments/tables.js'; // in your app, your own

/** Put these in the place of the real ones with `overrideProvider(…).useValue(…)`. */
export class FakeProvider {
  private readonly charges = new Map<string, { id: string; customer: string }>();
  private readonly refunded = new Set<string>();

  charge({ customer }: { customer: string }, key: string) {
    this.charges.set(key, { id: key, customer });
    return this.findCharge(key);
  }

  findCharge(key: string) {
    return Promise.resolve(this.charges.get(key));
  }

  refund(id: string) {
    this.refunded.add(id);
  }

  unrefundedCharges(customer: string) {
    const charges = [...this.charges.values()];
    return charges.filter((each) => each.customer === customer && !this.refunded.has(each.id));
  }
}

export class FakeQueue {
  readonly jobs = new Map<string, unknown>();

  add(_name: string, data: unknown, { jobId }: { jobId: string }) {
    this.jobs.set(jobId, data);
  }
}

export async function testCheckout(
  app: INestApplication,
  provider: FakeProvider,
  queue: FakeQueue,
) {
  // #region crash-test
  const url = `${await app.getUrl()}/checkout`;
  const db = app.get(DataSource);
  await crashTest(app.get(IdempotencyService), {
    run: (key) =>
      fetch(url, {
        method: 'POST',
        headers: { 'Idempotency-Key': key, 'Content-Type': 'application/json' },
        body: JSON.stringify({ customer: key, item: 'book' }), // so that check can find its effects
      }),
    check: async (key) => {
      const orders = await db.manager.countBy(Order, { customer: key });
      ok(orders <= 1);
      equal(provider.unrefundedCharges(key).length, orders);
      equal(queue.jobs.size, await db.manager.count(Order)); // no job without its order
    },
  });
  ok((await db.manager.count(Order)) > 0, 'No checkout succeeded. Is there stock?');
  // #endregion
}

import { equal, ok } from 'node:assert';
import type { INestApplication } from '@nestjs/common';
import { IdempotencyService } from 'nestjs-idempotency';
import { crashTest } from 'nestjs-idempotency/testing';
import type { DataSource } from 'typeorm';

declare class Order {
  customer: string;
}
declare const app: INestApplication;
declare const db: DataSource;
declare const provider: { unrefundedCharges(customer: string): unknown[] };
declare const queue: { jobs: Map<string, unknown> };

// #region crash-test
const url = `${await app.getUrl()}/checkout`;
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
ok((await db.manager.count(Order)) > 0); // a checkout that always fails would pass too
// #endregion

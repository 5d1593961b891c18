import { equal, ok } from 'node:assert';
import { Processor, WorkerHost } from '@nestjs/bullmq';
import { Body, Controller, HttpCode, Post, type INestApplication } from '@nestjs/common';
import type { Job, Queue } from 'bullmq';
import { CurrentAttempt, FollowUp, IdempotencyService, Idempotent } from 'nestjs-idempotency';
import type { Attempt, FollowUpCall } from 'nestjs-idempotency';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';
import { crashTest } from 'nestjs-idempotency/testing';
import type { DataSource, EntityManager } from 'typeorm';

declare class Order {
  customer: string;
}
declare class Report {
  id: number;
  month: string;
}
declare const app: INestApplication;
declare const db: DataSource;
declare const provider: { unrefundedCharges(customer: string): unknown[] };
declare const queue: { jobs: Map<string, unknown> };
declare function buildReport(id: number): Promise<void>;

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

@Controller('reports')
export class ReportsController {
  constructor(private readonly queue: Queue) {}

  // #region accept
  @Post()
  @HttpCode(202)
  @Idempotent({ required: true, transactional: true })
  async order(@Body('month') month: string, @CurrentAttempt() attempt: Attempt<EntityManager>) {
    const { id } = await attempt.tx.save(Report, { month });
    await attempt.afterCommit('report-ordered', { id });
    return { id }; // the client polls this row
  }

  @FollowUp('report-ordered')
  async enqueue({ data, key }: FollowUpCall<{ id: number }>) {
    const backoff = { type: 'exponential', delay: 1000 };
    await this.queue.add('build', data, { jobId: key, attempts: 10, backoff });
  }
  // #endregion
}

// #region processor
@Processor('reports')
export class ReportsProcessor extends WorkerHost {
  @IdempotentJob({ key: 'data.id', process: 'build-report' })
  async process({ data }: Job<{ id: number }>) {
    await buildReport(data.id);
  }
}
// #endregion

import { Processor, WorkerHost } from '@nestjs/bullmq';
import { Body, Controller, HttpCode, Post } from '@nestjs/common';
import type { Job, Queue } from 'bullmq';
import { CurrentAttempt, FollowUp, Idempotent } from 'nestjs-idempotency';
import type { Attempt, FollowUpCall } from 'nestjs-idempotency';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';
import type { EntityManager } from 'typeorm';

declare class Report {
  id: number;
  month: string;
}
declare function buildPart(id: number, region: string): Promise<void>;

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
  @IdempotentJob({ key: 'data.id', process: 'build-report', maxRunTime: '6h' })
  async process(job: Job<{ id: number }>, _token?: string, @CurrentAttempt() attempt?: Attempt) {
    for (const region of ['north', 'south', 'west']) {
      await attempt!.step(region, () => buildPart(job.data.id, region));
    }
  }
}
// #endregion

import { setTimeout as sleep } from 'node:timers/promises';
import { BullModule, InjectQueue, Processor, WorkerHost } from '@nestjs/bullmq';
import { Body, Controller, HttpCode, Module, Post } from '@nestjs/common';
import { Queue, type Job } from 'bullmq';
import { CurrentAttempt, FollowUp, Idempotent } from 'nestjs-idempotency';
import type { Attempt, FollowUpCall } from 'nestjs-idempotency';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';
import { Column, Entity, PrimaryGeneratedColumn, type EntityManager } from 'typeorm';

@Entity()
export class Report {
  @PrimaryGeneratedColumn() id!: number;
  @Column() month!: string;
}

/** Stands for your own work. */
async function buildPart(id: number, region: string) {
  console.log(`Building ${region} of report ${id}`);
  await sleep(10_000);
}

@Controller('reports')
export class ReportsController {
  constructor(@InjectQueue('reports') private readonly queue: Queue) {}

  // #region accept
  @Post()
  @HttpCode(202)
  @Idempotent({ required: true, transactional: true })
  async order(@Body('month') month: string, @CurrentAttempt() attempt: Attempt<EntityManager>) {
    const { id } = await attempt.tx.save(Report, { month });
    await attempt.afterCommit('report-ordered', { id });
    return { id }; // the client asks for the report by this id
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

// Import this in your root module, and list Report in TypeORM's entities.
@Module({
  imports: [
    BullModule.forRoot({ connection: { host: '127.0.0.1', port: 6379 } }),
    BullModule.registerQueue({ name: 'reports' }),
  ],
  controllers: [ReportsController],
  providers: [ReportsProcessor],
})
export class ReportsModule {}

import { expect, it } from '@jest/globals';
import { Injectable } from '@nestjs/common';
import { Cron, ScheduleModule, SchedulerRegistry } from '@nestjs/schedule';
import { Idempotent } from 'nestjs-idempotency';
import { startContext } from '../../support/apps.js';

it('protects a @Cron job in either decorator order', async () => {
  const runs: string[] = [];
  @Injectable()
  class Reports {
    @Cron('0 0 1 1 *', { name: 'a', waitForCompletion: true })
    @Idempotent({ key: () => 'today' })
    async a() {
      runs.push('a');
    }
    @Idempotent({ key: () => 'today' })
    @Cron('0 0 1 1 *', { name: 'b', waitForCompletion: true })
    async b() {
      runs.push('b');
    }
  }
  const { app, events } = await startContext({
    imports: [ScheduleModule.forRoot()],
    providers: [Reports],
  });
  for (const name of 'aabb') await app.get(SchedulerRegistry).getCronJob(name).fireOnTick();
  expect({ runs, hits: events.filter(({ type }) => type === 'hit').length }).toEqual({
    runs: ['a', 'b'],
    hits: 2,
  });
});

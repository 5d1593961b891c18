import { equal } from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import type { INestApplicationContext } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { IdempotencyModule, IdempotencyService, type IdempotencyStore } from 'nestjs-idempotency';
import { startRedis } from '../test/support/servers/redis.js';
import { median } from './statistics.js';
import { createStore, ORDER, printTable } from './subject.js';

const CALLERS = 32;

export async function serviceOn(
  store: IdempotencyStore,
): Promise<[IdempotencyService, INestApplicationContext]> {
  const app = await NestFactory.createApplicationContext(IdempotencyModule.forRoot({ store }), {
    logger: false,
  });
  return [app.get(IdempotencyService), app];
}

/** Calls a second with `count` keys, having checked how many of them ran. */
export async function callRate(
  service: IdempotencyService,
  prefix: string,
  count: number,
  expectedRuns: number,
  { ttl = '24h', callers = CALLERS } = {},
): Promise<number> {
  let [next, runs] = [0, 0];
  const caller = async (): Promise<void> => {
    while (next < count) {
      await service.execute(`${prefix}-${next++}`, () => (runs++, ORDER), {
        process: 'bench',
        ttl,
      });
    }
  };
  const startedAt = performance.now();
  await Promise.all(Array.from({ length: callers }, caller));
  equal(runs, expectedRuns);
  return (count / (performance.now() - startedAt)) * 1000;
}

export async function measureService(stores: string[], rounds: number): Promise<void> {
  const { port } = await startRedis();
  const rows = [];
  for (const store of stores) {
    const [service, app] = await serviceOn(await createStore(store, `redis://127.0.0.1:${port}`));
    for (const callers of [CALLERS, 1]) {
      const count = callers === 1 ? 3000 : 20_000;
      const [firsts, replays]: [number[], number[]] = [[], []];
      for (let round = 0; round < rounds; round++) {
        const prefix = randomUUID();
        firsts.push(await callRate(service, prefix, count, count, { callers }));
        replays.push(await callRate(service, prefix, count, 0, { callers }));
      }
      rows.push({
        Store: store,
        Callers: callers,
        'First calls/s': Math.round(median(firsts)),
        'Replays/s': Math.round(median(replays)),
      });
    }
    await app.close();
  }
  printTable('IdempotencyService.execute', rows);
}

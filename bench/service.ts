import { equal } from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import type { INestApplicationContext } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { IdempotencyModule, IdempotencyService, type IdempotencyStore } from 'nestjs-idempotency';
import type { Setting } from './http.js';
import { createStore, median, ORDER, printTable } from './subject.js';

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
  ttl = '24h',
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
  await Promise.all(Array.from({ length: CALLERS }, caller));
  equal(runs, expectedRuns);
  return (count / (performance.now() - startedAt)) * 1000;
}

export async function measureService({ rounds, stores }: Setting): Promise<void> {
  const rows = [];
  for (const [store, url] of Object.entries(stores)) {
    const [service, app] = await serviceOn(await createStore(store, url));
    const count = store === 'postgres' ? 1500 : 20_000;
    const [firsts, replays]: [number[], number[]] = [[], []];
    for (let round = 0; round < rounds; round++) {
      const prefix = randomUUID();
      firsts.push(await callRate(service, prefix, count, count));
      replays.push(await callRate(service, prefix, count, 0));
    }
    await app.close();
    rows.push({
      Store: store,
      'First calls/s': Math.round(median(firsts)),
      'Replays/s': Math.round(median(replays)),
    });
  }
  printTable(`IdempotencyService.execute, ${CALLERS} callers`, rows);
}

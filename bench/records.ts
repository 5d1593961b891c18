import { ok } from 'node:assert';
import { randomUUID } from 'node:crypto';
import { monitorEventLoopDelay, PerformanceObserver } from 'node:perf_hooks';
import { setTimeout as sleep } from 'node:timers/promises';
import { MemoryStore } from 'nestjs-idempotency';
import { callRate, serviceOn } from './service.js';
import { median } from './statistics.js';
import { megabytes, memoryInUse, type Figures } from './subject.js';

const TTL_SECONDS = 45;

/** Two memory stores of different sizes take turns, so that drift cancels out. Then all expires. */
export async function manyRecords(): Promise<Figures> {
  const base = await memoryInUse();
  const startedAt = performance.now();
  const stores = [];
  for (const size of [100_000, 1_000_000]) {
    const store = new MemoryStore({ maxBytes: 2 ** 32, cleanupInterval: '2s' });
    const [service, app] = await serviceOn(store);
    const add = (count: number): Promise<number> =>
      callRate(service, randomUUID().slice(0, 29), count, count, { ttl: `${TTL_SECONDS}s` });
    await add(size);
    stores.push({ size, app, add, rates: [] as number[] });
  }
  for (let round = 0; round < 15; round++) {
    for (const { add, rates } of stores) rates.push(await add(1000));
  }
  ok(performance.now() - startedAt < TTL_SECONDS * 1000, 'Records expired before all were in.');

  const figures: Figures = {};
  for (const { size, rates } of stores) {
    const name = `A first call at ${size.toLocaleString('en')} records`;
    figures[name] = `${(1e6 / median(rates)).toFixed(1)} µs`;
  }
  const full = await memoryInUse();
  Object.assign(figures, await watchSweeps());
  const memory = [base, full, await memoryInUse()];
  figures['Memory before, full and after expiry'] = memory.map(megabytes).join(', ');
  await Promise.all(stores.map(({ app }) => app.close()));
  return figures;
}

async function watchSweeps(): Promise<Figures> {
  const delay = monitorEventLoopDelay({ resolution: 1 });
  const pauses = [0];
  const collections = new PerformanceObserver((list) => {
    pauses.push(...list.getEntries().map(({ duration }) => duration));
  });
  await sleep(100);
  collections.observe({ entryTypes: ['gc'] });
  delay.enable();
  await sleep((TTL_SECONDS + 8) * 1000);
  delay.disable();
  collections.disconnect();

  const [most, longest] = [delay.percentile(99.9), delay.max].map((time) =>
    (time / 1e6).toFixed(1),
  );
  return {
    'Event-loop delay while they are swept, p99.9 and longest': `${most} ms, ${longest} ms`,
    'Longest garbage collection in that time': `${Math.max(...pauses).toFixed(1)} ms`,
  };
}

import { deepStrictEqual } from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { createIdempotency } from 'nestjs-idempotency/core';
import { DATABASES, type Subject } from './databases.js';
import { median } from './statistics.js';
import { ORDER, printTable } from './subject.js';

type Call = (key: string, work: () => object) => Promise<unknown>;

const CASES = [
  { name: 'first calls', callers: 32, count: 3000 },
  { name: 'replays', callers: 32, count: 3000, isReplay: true },
  { name: 'first calls', callers: 1, count: 300 },
  { name: 'replays', callers: 1, count: 300, isReplay: true },
];

/** Rounds are interleaved, and each ratio is taken within its round, so that drift cancels out. */
export async function compareDatabases(names: string[], rounds: number): Promise<void> {
  const rows = [];
  for (const name of names) {
    const subject = await DATABASES[name]?.();
    if (!subject) throw new Error(`Write a database: ${Object.keys(DATABASES).join(', ')}.`);
    const idempotency = createIdempotency({ store: subject.store, storeTimeout: '1m' });
    const ours: Call = (key, work) => idempotency.execute(key, work, { process: 'default' });
    const base = leastOf(subject);

    for (const each of CASES) {
      const samples: { ours: number; base: number }[] = [];
      // The first round warms up.
      for (let round = -1; round < rounds; round++) {
        const before = round % 2 ? await rateOf(base, each) : undefined;
        const sample = {
          ours: await rateOf(ours, each),
          base: before ?? (await rateOf(base, each)),
        };
        if (round >= 0) samples.push(sample);
      }
      const ratios = samples.map((sample) => sample.ours / sample.base);
      rows.push({
        Database: name,
        Calls: each.name,
        Callers: each.callers,
        'Calls/s': Math.round(median(samples.map((sample) => sample.ours))),
        'Baseline/s': Math.round(median(samples.map((sample) => sample.base))),
        'Of baseline': `${median(ratios).toFixed(2)} (${Math.min(...ratios).toFixed(2)}–${Math.max(...ratios).toFixed(2)})`,
      });
    }
    await idempotency.close();
    await subject.close();
  }
  printTable('Service calls on each database', rows);
}

/** No lease, no fingerprint and no expiry. */
function leastOf(subject: Subject): Call {
  return async (key, work) => {
    if (!(await subject.insert(key))) return JSON.parse(await subject.read(key)) as unknown;
    return subject.update(key, JSON.stringify(work()));
  };
}

/** Calls a second, having checked how many of them ran. */
async function rateOf(
  call: Call,
  { callers, count, isReplay }: (typeof CASES)[number],
): Promise<number> {
  const prefix = randomUUID();
  const pass = async (concurrency: number, expectedRuns: number): Promise<number> => {
    let [next, runs] = [0, 0];
    const caller = async (): Promise<void> => {
      while (next < count) await call(`${prefix}-${next++}`, () => (runs++, ORDER));
    };
    const startedAt = performance.now();
    await Promise.all(Array.from({ length: concurrency }, caller));
    deepStrictEqual(runs, expectedRuns);
    return (count / (performance.now() - startedAt)) * 1000;
  };
  if (!isReplay) return pass(callers, count);
  await pass(32, count);
  return pass(callers, 0);
}

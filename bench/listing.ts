import { equal } from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import type { IdempotencyService, IdempotencyStore } from 'nestjs-idempotency';
import { startRedis } from '../test/support/servers/redis.js';
import { DATABASES } from './databases.js';
import { serviceOn } from './service.js';
import { median } from './statistics.js';
import { createStore, megabytes, memoryInUse, ORDER, printTable, type Row } from './subject.js';

const KEYS = 1_000_000;
const WRITERS = 256;
const CALL_INTERVAL = 10;

export async function measureListing(stores: string[], databases: string[]): Promise<void> {
  const { port } = await startRedis();
  const rows: Row[] = [];
  for (const name of stores) {
    rows.push(await measure(name, await createStore(name, `redis://127.0.0.1:${port}`)));
  }
  for (const [name, open] of Object.entries(DATABASES)) {
    if (!databases.includes(name)) continue;
    const database = await open();
    rows.push(await measure(name, database.store));
    await database.close();
  }
  printTable(`Listing ${KEYS.toLocaleString('en')} keys`, rows);
}

async function measure(name: string, store: IdempotencyStore): Promise<Row> {
  await fill(store);
  const [service, app] = await serviceOn(store);

  const startedAt = performance.now();
  const listing = countKeys(service);
  const callTimes = await callTimesDuring(service, listing);
  const seconds = (performance.now() - startedAt) / 1000;
  equal(await listing, KEYS);

  // A listing of its own, since a full collection would show in the times.
  const before = await memoryInUse();
  let halfway = NaN;
  await countKeys(service, async (count) => {
    if (count === KEYS / 2) halfway = await memoryInUse();
    return count === KEYS / 2;
  });
  await app.close();
  return {
    Store: name,
    'Whole listing': `${seconds.toFixed(1)} s`,
    'Memory held halfway': megabytes(halfway - before),
    'A first call meanwhile: median, longest': [median(callTimes), Math.max(...callTimes)]
      .map((time) => `${time.toFixed(1)} ms`)
      .join(', '),
  };
}

/** Straight into the store, which takes one write for each key and not two. */
async function fill(store: IdempotencyStore): Promise<void> {
  const claim = { token: 'bench', fingerprint: '', lease: 1, ttl: 86_400_000, mayTakeOver: false };
  const record = Buffer.from(JSON.stringify(ORDER));
  let count = 0;
  const write = async (): Promise<void> => {
    while (count++ < KEYS) await store.complete(`:listed:${randomUUID()}`, claim, record);
  };
  await Promise.all(Array.from({ length: WRITERS }, write));
}

async function countKeys(
  service: IdempotencyService,
  isEnough?: (count: number) => Promise<boolean>,
): Promise<number> {
  let count = 0;
  for await (const _ of service.list({ process: 'listed' })) {
    count++;
    if (isEnough && (await isEnough(count))) break;
  }
  return count;
}

/** Each time counts from when the call was due, so that a blocked event loop shows too. */
async function callTimesDuring(
  service: IdempotencyService,
  listing: Promise<unknown>,
): Promise<number[]> {
  const times: number[] = [];
  const end = listing.then(() => true);
  for (;;) {
    const dueAt = performance.now() + CALL_INTERVAL;
    if (await Promise.race([end, sleep(CALL_INTERVAL, false)])) return times;
    await service.execute(randomUUID(), () => ORDER, { process: 'bench' });
    times.push(performance.now() - dueAt);
  }
}

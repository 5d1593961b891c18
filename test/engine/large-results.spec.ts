import { expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { pass, sleep, useFakeClock } from '../support/clock.js';
import { instanceOn, keys, tally } from '../support/instances.js';
import { tampered } from '../support/tools.js';

useFakeClock();

const LARGE = 'x'.repeat(900_000);
const BYTES_PER_MILLISECOND = 10_000;

it('keeps each of 120 results of 900 kB that finish together, and take 11 seconds to write', async () => {
  const store = new MemoryStore();
  let lastWrite: Promise<unknown> = Promise.resolve();
  async function complete(key, claim, record) {
    await (lastWrite = lastWrite.then(() => sleep(record.length / BYTES_PER_MILLISECOND)));
    return store.complete(key, claim, record);
  }
  const app = instanceOn(tampered(store, { complete }));
  for (const key of keys(120)) void app.call(key, () => sleep(100).then(() => LARGE));
  await pass(20_000);

  const other = instanceOn(store, { onConflict: 'reject' });
  const retries: unknown[] = [];
  for (const key of keys(120)) {
    void other.call(key).then((answer) => retries.push(answer === LARGE ? 'large' : answer));
  }
  await pass(1500);
  expect(tally(retries)).toEqual({ large: 120 });
});

import { describe, expect, it } from '@jest/globals';
import { MemoryStore } from 'nestjs-idempotency';
import { pass, useFakeClock } from '../support/clock.js';
import { instanceOn, keys, lineTo, tally } from '../support/instances.js';
import { down, tampered } from '../support/tools.js';

useFakeClock();

const OPTIONS = { lease: '1s', storeTimeout: 200, onConflict: 'reject' };

function twoInstances(options = {}) {
  const store = new MemoryStore();
  const lines = [lineTo(store), lineTo(store)];
  const [first, second] = lines.map((line) => instanceOn(line.store, { ...OPTIONS, ...options }));
  return { store, lines, first, second };
}

describe.each(['cut', 'frozen'] as const)(
  'a line that is %s for longer than the lease',
  (fault) => {
    /** The second instance has had retries during the outage, and gets the store back first. */
    async function outage(options = {}) {
      const { lines, first, second } = twoInstances(options);
      const ends = await Promise.all(keys(20).map((key) => first.begin(key)));
      const retryAll = async () => {
        const retries = Promise.all(keys(20).map((key) => second.call(key, () => 'second')));
        await pass(200);
        return tally(await retries);
      };
      for (const line of lines) line.state = fault;
      return { lines, first, second, ends, retryAll };
    }

    it.each(['retry', 'reject'])(
      'lets finished results land before onAbandoned: %s applies',
      async (onAbandoned) => {
        const { lines, second, ends, retryAll } = await outage({ onAbandoned });
        for (const end of ends) void end();
        await pass(3000);
        expect(await retryAll()).toEqual({ STORE_UNAVAILABLE: 20 });
        lines[1].restore();
        await pass(0);
        expect(await retryAll()).toEqual({ KEY_IN_USE: 20 });
        await pass(4000);
        expect(await retryAll()).toEqual({ KEY_IN_USE: 20 });
        lines[0].restore();
        await pass(1200);
        expect(await retryAll()).toEqual({ first: 20 });
        expect(second.runs).toBe(0);
      },
    );

    it('lets work that still runs renew its lease', async () => {
      const { lines, second, ends, retryAll } = await outage();
      await pass(3000);
      await retryAll();
      for (const line of lines) line.restore();
      await pass(0);
      for (let round = 0; round < 50; round++) expect(await retryAll()).toEqual({ KEY_IN_USE: 20 });
      expect(tally(await Promise.all(ends.map((end) => end())))).toEqual({ first: 20 });
      expect(second.runs).toBe(0);
    });

    it('lets no claim that waited in it take over from work that still runs', async () => {
      const { lines, second, ends, retryAll } = await outage();
      await retryAll();
      await pass(3000);
      lines[1].restore();
      await pass(300);
      lines[0].restore();
      await pass(10_000);
      expect(await retryAll()).toEqual({ KEY_IN_USE: 20 });
      expect(tally(await Promise.all(ends.map((end) => end())))).toEqual({ first: 20 });
      expect(second.runs).toBe(0);
    });

    it('has the keys of a dead instance taken over after the takeover delay', async () => {
      const { lines, retryAll } = await outage();
      await pass(3000);
      await retryAll();
      lines[1].restore();
      await retryAll();
      await pass(6500);
      expect(await retryAll()).toEqual({ second: 20 });
    });

    it('makes an attempt that has lost its lease answer 409, and not with its result', async () => {
      const { store, lines, first } = twoInstances();
      const end = await first.begin('key');
      lines[0].state = fault;
      await pass(1500);
      const other = instanceOn(store, OPTIONS);
      expect(await other.call('key', () => 'second')).toBe('second');
      const answer = end();
      await pass(200);
      expect(await answer).toBe('KEY_IN_USE');
      lines[0].restore();
      await pass(2000);
      expect(await first.call('key')).toBe('second');
    });
  },
);

it('answers 409 if the store has said that the key is another’s, and the last write times out', async () => {
  const { lines, first, second } = twoInstances({ lease: '3s', onStoreError: 'proceed' });
  const end = await first.begin('key');
  await second.service.forget('key');
  expect(await second.call('key', () => 'second')).toBe('second');
  await pass(1000);
  lines[0].state = 'frozen';
  const answer = end();
  await pass(200);
  expect(await answer).toBe('KEY_IN_USE');
});

it('answers with the result while the lease holds, though the last write times out', async () => {
  const { lines, first } = twoInstances();
  const end = await first.begin('key');
  lines[0].state = 'frozen';
  const answer = end();
  await pass(200);
  expect(await answer).toBe('first');
});

it('renews a long lease within the takeover delay, once the store is back', async () => {
  const { lines, first, second } = twoInstances({ lease: '30s' });
  await first.begin('key');
  for (const line of lines) line.state = 'cut';
  await pass(30_500);
  await second.call('key');
  for (const line of lines) line.restore();
  await second.call('key');
  await pass(7000);
  expect(await second.call('key')).toBe('KEY_IN_USE');
});

it('holds back although renewals were all that it sent during the outage', async () => {
  const { lines, first } = twoInstances();
  await first.begin('key');
  lines[0].state = 'cut';
  await pass(1500);
  lines[0].restore();
  expect([await first.call('key'), first.runs]).toEqual(['KEY_IN_USE', 1]);
});

it('holds a key back afresh in a later outage', async () => {
  const { lines, first, second } = twoInstances();
  await first.begin('key');
  for (let outage = 0; outage < 2; outage++) {
    for (const line of lines) line.state = 'cut';
    await pass(2000);
    await second.call('key');
    lines[1].restore();
    expect(await second.call('key')).toBe('KEY_IN_USE');
    lines[0].restore();
    await pass(20_000);
  }
});

it('holds a key back for 15 seconds at most, though the store keeps failing now and then', async () => {
  const store = new MemoryStore();
  const dead = lineTo(store);
  await instanceOn(dead.store, OPTIONS).begin('key');
  dead.state = 'cut';
  await pass(1000);
  const claim = (key, bid) => (key.includes('bad') ? down() : store.claim(key, bid));
  const app = instanceOn(tampered(store, { claim }), OPTIONS);
  const answers: unknown[] = [];
  for (let second = 0; second <= 15; second++) {
    await app.call('bad');
    answers.push(await app.call('key'));
    await pass(1000);
  }
  expect(tally(answers)).toEqual({ KEY_IN_USE: 15, ran: 1 });
});

it('gives each store call the whole of storeTimeout, whatever became of those before it', async () => {
  const { lines, first } = twoInstances();
  const outcomes: Record<string, unknown> = {};
  const call = (key) => void first.call(key).then((outcome) => (outcomes[key] = outcome));
  const [line] = lines;
  line.state = 'frozen';
  call('early');
  await pass(120);
  call('late');
  await pass(0);
  line.state = 'open';
  call('answered');
  await pass(79);
  expect(outcomes).toEqual({ answered: 'ran' });
  await pass(120);
  expect(outcomes).toEqual({ answered: 'ran', early: 'STORE_UNAVAILABLE' });
  await pass(1);
  expect(outcomes.late).toBe('STORE_UNAVAILABLE');
});

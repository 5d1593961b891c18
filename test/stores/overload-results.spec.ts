import { setImmediate as nextTurn } from 'node:timers/promises';
import { expect, it, jest } from '@jest/globals';
import { sleep } from '../support/clock.js';
import { keys, tally } from '../support/instances.js';
import { until } from '../support/servers/process.js';
import { IS_LONG_RUN } from '../support/tier.js';
import { block } from '../support/tools.js';
import { describeDistant, inGroups, sqlKinds, TIME_LIMIT } from './distant.js';

jest.setTimeout(TIME_LIMIT);

const LARGE = 'x'.repeat(900_000);
const shorten = (answer) => (answer === LARGE ? 'large' : answer);

/** Calls a new key every 50 ms until `crowd` has been answered. Gives the answers that are no result. */
async function refusalsBeside(app, crowd: Promise<unknown>) {
  const calls: Promise<unknown>[] = [];
  const isOver = crowd.then(() => true);
  do calls.push(app.call(`unrelated-${calls.length}`));
  while (!(await Promise.race([isOver, sleep(50)])));
  return tally((await Promise.all(calls)).filter((answer) => answer !== 'ran'));
}

/** Counts the times that the store is asked about one key. */
function watchReads(store, key: string) {
  const reads = { count: 0 };
  for (const method of ['claim', 'get']) {
    const send = store[method].bind(store);
    store[method] = (storeKey, ...rest) => {
      if (storeKey.endsWith(`:${key}`)) reads.count++;
      return send(storeKey, ...rest);
    };
  }
  return reads;
}

describeDistant([...sqlKinds('PostgreSQL'), 'Redis'], (connect, kind) => {
  // It moves 720 MB. CI has its model, test/engine/large-results.spec.ts.
  if (IS_LONG_RUN) {
    it('keeps each of 400 results of 900 kB that finish together', async () => {
      const distant = await connect();
      const [app, observer] = await Promise.all([distant.startInstance(), distant.startObserver()]);
      const ends = await inGroups(100, keys(400), (key) => app.begin(key, LARGE));

      const answers = tally(await Promise.all(ends.map((end) => end().then(shorten))));
      await until('every key to be completed', () => app.count('complete') === 400, 120_000);
      const retries = tally(
        await inGroups(4, keys(400), (key) => observer.call(key).then(shorten)),
      );
      expect({ answers, retries }).toEqual({ answers: { large: 400 }, retries: { large: 400 } });
    });
  }

  it.each(IS_LONG_RUN ? ['this', 'another'] : ['another'])(
    'serves 1,000 callers who wait for a key that %s instance holds, and unrelated ones',
    async (holder) => {
      const distant = await connect();
      const app = await distant.startInstance();
      const end = await (holder === 'this' ? app : await distant.startObserver()).begin('key');
      const reads = watchReads(app.store, 'key');

      // By default they wait for 3.1 seconds.
      const waiters = Promise.all(keys(1000).map(() => app.call('key')));
      const [unrelated] = await Promise.all([refusalsBeside(app, waiters), sleep(2000).then(end)]);
      expect({ waiters: tally(await waiters), unrelated }).toEqual({
        waiters: { first: 1000 },
        unrelated: {},
      });
      // Each may ask once for itself, and after that they share the polls.
      expect(reads.count).toBeLessThan(2000);
    },
  );

  it('serves 300 callers who replay one result of 900 kB, and unrelated ones', async () => {
    const distant = await connect();
    const [app, observer] = await Promise.all([distant.startInstance(), distant.startObserver()]);
    await observer.call('key', () => LARGE);
    const reads = watchReads(app.store, 'key');

    const replays = Promise.all(keys(300).map(() => app.call('key').then(shorten)));
    const unrelated = await refusalsBeside(app, replays);
    expect({ replays: tally(await replays), unrelated }).toEqual({
      replays: { large: 300 },
      unrelated: {},
    });
    expect(reads.count).toBeLessThan(100);
  });

  it('takes 200 parallel steps, and replays them, in few round trips', async () => {
    const distant = await connect();
    const app = await distant.startInstance();
    let stepRuns = 0;
    async function attemptSteps(end: () => unknown) {
      const before = distant.roundTripsInARow();
      const answer = await app.call('key', async (attempt) => {
        await Promise.all(keys(200).map((name) => attempt.step(name, () => ++stepRuns)));
        return end();
      });
      return { answer, roundTrips: distant.roundTripsInARow() - before };
    }

    const first = await attemptSteps(() => Promise.reject(new Error('declined')));
    const retry = await attemptSteps(() => 'paid');
    expect([first.answer, retry.answer, stepRuns]).toEqual(['declined', 'paid', 200]);
    // A SQL store has five connections, so 200 statements that it cannot batch take 40 round trips.
    const limit = kind === 'Redis' ? 40 : 120;
    expect(first.roundTrips).toBeLessThan(limit);
    expect(retry.roundTrips).toBeLessThan(limit);
  });

  if (kind !== 'Redis') return;

  const ROWS = IS_LONG_RUN ? 10_000 : 6000;

  it(`refuses none of ${ROWS} rows that each keep the event loop busy for 1 ms`, async () => {
    const app = await (await connect()).startInstance();
    const rows = keys(ROWS).map((key) => app.call(key, () => (block(1), 'imported')));
    expect(tally(await Promise.all(rows))).toEqual({ imported: ROWS });
  });

  it('does not time out the calls that it answered during a pause of 2.03 s', async () => {
    const app = await (await connect()).startInstance();
    const pauseEnd = performance.now() + 2030;
    const calls = keys(20).map((key) => app.call(key));
    // Now the claims are on their way. After the pause, Node runs timers before it reads sockets.
    await sleep(1);
    await nextTurn();
    block(pauseEnd - performance.now());
    expect(tally(await Promise.all(calls))).toEqual({ ran: 20 });
  });
});

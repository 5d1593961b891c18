import { expect, it, jest } from '@jest/globals';
import { sleep } from '../support/clock.js';
import { keys, tally } from '../support/instances.js';
import { IS_LONG_RUN } from '../support/tier.js';
import { gate } from '../support/tools.js';
import { describeDistant, inGroups, sqlKinds, TIME_LIMIT } from './distant.js';

jest.setTimeout(TIME_LIMIT);

/** Starts a call for each key, and holds its work. The function that it gives ends them all with `end`. */
async function startAll(app, allKeys: string[], end: () => unknown) {
  const finish = gate();
  const calls: Promise<unknown>[] = [];
  await inGroups(250, allKeys, (key) => {
    const started = gate();
    const call = app.call(key, () => (started.open(), finish.pass().then(end)));
    calls.push(call);
    return Promise.race([started.pass(), call]);
  });
  return async () => (finish.open(), tally(await Promise.all(calls)));
}

/** Counts the releases that are sent while an earlier one of the same key has had no answer. */
function watchReleases(store) {
  const release = store.release.bind(store);
  const unanswered = new Set();
  const counts = { resent: 0 };
  store.release = (key, claim) => {
    if (unanswered.has(key)) counts.resent++;
    unanswered.add(key);
    return release(key, claim).finally(() => unanswered.delete(key));
  };
  return counts;
}

describeDistant(sqlKinds('PostgreSQL', 'MariaDB'), (connect) => {
  it('serves new calls, and frees every key, after 1,500 calls have thrown together', async () => {
    const distant = await connect();
    const [app, observer] = await Promise.all([distant.startInstance(), distant.startObserver()]);
    const releases = watchReleases(app.store);
    const failAll = await startAll(app, keys(1500), () => Promise.reject(new Error('declined')));

    const answers = await failAll();
    const newCalls = tally(await Promise.all(keys(20, 'new').map((key) => app.call(key))));
    const retries = tally(await inGroups(250, keys(1500), (key) => observer.call(key)));
    expect({ answers, newCalls, retries, resentReleases: releases.resent }).toEqual({
      answers: { declined: 1500 },
      newCalls: { ran: 20 },
      retries: { ran: 1500 },
      resentReleases: 0,
    });
  });

  const LONG_CALLS = IS_LONG_RUN
    ? [20, 50].map((latency) => ({ calls: 1500, work: 20_000, lease: 15_000, latency }))
    : [{ calls: 750, work: 6000, lease: 4500, latency: 50 }];

  it.each(LONG_CALLS)(
    'keeps the leases of $calls calls that outlast them, at $latency ms',
    async ({ calls, work, lease, latency }) => {
      const distant = await connect(latency);
      const [app, other] = await Promise.all([
        distant.startInstance({ lease }),
        distant.startObserver({ lease, onConflict: 'reject' }),
      ]);
      const finishAll = await startAll(app, keys(calls), () => 'first');
      await sleep(work);

      const duplicates = tally(await inGroups(250, keys(calls), (key) => other.call(key)));
      const lapsed = app.count('lease-lost');
      expect({ lapsed, duplicates, reruns: other.runs, answers: await finishAll() }).toEqual({
        lapsed: 0,
        duplicates: { KEY_IN_USE: calls },
        reruns: 0,
        answers: { first: calls },
      });
    },
  );
});

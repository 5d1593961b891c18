import { afterEach, beforeEach, describe, expect, it, jest } from '@jest/globals';
import { ClaimWriter } from '../../lib/engine/claim-writer.js';
import { Lease } from '../../lib/engine/lease.js';
import { StoreHealth } from '../../lib/engine/store-health.js';
import { useFakeClock } from '../support/clock.js';
import { down, tampered } from '../support/tools.js';
import { fakePromisedTimers, never, trackTimers } from './simulation/timers.js';

fakePromisedTimers();
const { brokenPromises } = await import('./simulation/promises.js');
const { World } = await import('./simulation/world.js');

const SEEDS = Number(process.env.SEEDS ?? 20);

const CALM = {};
const MISHAPS = { mishaps: 0.4 };
const OUTAGE = { outage: true };
const PARTITIONS = { partitions: true };
const STORM = { mishaps: 0.25, deaths: true, outage: true, partitions: true };

const STEPS = { steps: true };
const TRANSACTIONS = { transactions: true, badCommits: 0.4 };
const RESTARTS = { restarts: true };
const EVERYTHING = { ...STEPS, ...TRANSACTIONS, ...RESTARTS };
const WORST = { ...EVERYTHING, ...STORM };

const CHECKOUTS = { checkouts: true, transactions: true };
const PAUSES = { pauses: true };
const SQUALL = { mishaps: 0.1, badCommits: 0.3, deaths: true, partitions: true, ...PAUSES };

useFakeClock();
beforeEach(trackTimers);
afterEach(() => void jest.restoreAllMocks());

async function simulate(seed, weather, sabotage?) {
  const history = await new World(`${JSON.stringify(weather)} ${seed}`, weather, sabotage).play();
  jest.clearAllTimers();
  const answers = history.calls.map(({ answer }) => answer?.replace(/ \d+/, ''));
  return { broken: brokenPromises(history, weather), answers, history };
}

it.each([
  ['lost and late calls', MISHAPS],
  ['an outage', OUTAGE],
  ['instances that are cut off', PARTITIONS],
  ['deaths, and all of that', STORM],
  ['an outage, with steps', { ...STEPS, ...OUTAGE }],
  ['a storm, with steps', { ...STEPS, ...STORM }],
  ['commits that go wrong', TRANSACTIONS],
  ['lost and late calls, with transactions', { ...TRANSACTIONS, ...MISHAPS }],
  ['restarts, and lost and late calls', { ...RESTARTS, ...MISHAPS }],
  ['restarts, with steps and transactions', EVERYTHING],
  ['a storm, with restarts, steps and transactions', WORST],
])(
  'keeps its promises through %s',
  async (_, weather) => {
    const seen = new Set();
    for (let seed = 0; seed < SEEDS; seed++) {
      const { broken, answers } = await simulate(seed, weather);
      expect({ seed, broken }).toEqual({ seed, broken: [] });
      for (const answer of answers) seen.add(answer);
    }
    const refusal = weather === TRANSACTIONS ? 'rolled back' : 'STORE_UNAVAILABLE';
    const kinds = ['result', 'declined', 'KEY_IN_USE', 'KEY_REUSED', refusal];
    expect([...seen]).toEqual(expect.arrayContaining(kinds));
  },
  SEEDS * 1000,
);

it.each([
  ['retries and repairs', {}],
  ['pauses and deaths', { ...PAUSES, deaths: true }],
  ['lost and late calls', { mishaps: 0.15, badCommits: 0.4 }],
  ['a deploy', { olderInstances: true, ...PAUSES, ...RESTARTS }],
  ['a downtime that outlasts the keys', { downtime: true, ...PAUSES, olderInstances: true }],
  ['a storm, with restarts', { ...SQUALL, ...RESTARTS }],
])(
  'ends each checkout with its order or its refund through %s',
  async (_, weather) => {
    const seen = new Set();
    // A play of checkouts takes four times as long.
    for (let seed = 0; seed < SEEDS / 4; seed++) {
      const { broken, answers, history } = await simulate(seed, { ...CHECKOUTS, ...weather });
      expect({ seed, broken }).toEqual({ seed, broken: [] });
      for (const answer of answers) seen.add(answer);
      for (const { isEvent, data } of history.followUps) {
        seen.add(isEvent ? 'event' : data ? 'undo' : 'undo with no value');
      }
    }
    const kinds = ['result', 'UNDONE', 'event', 'undo', 'undo with no value'];
    expect([...seen]).toEqual(expect.arrayContaining(kinds));
  },
  SEEDS * 1000,
);

async function expectBroken(promise, weather, sabotage?) {
  const found: string[] = [];
  for (let seed = 0; seed < 600 && !found.includes(promise); seed++) {
    const { broken } = await simulate(seed, weather, sabotage);
    found.push(...broken.map((each) => each.promise));
  }
  expect(found).toContain(promise);
}

describe('the simulation finds a broken promise without', () => {
  it('the takeover delay', async () => {
    jest.spyOn(StoreHealth.prototype, 'delaysTakeover').mockReturnValue(false);
    await expectBroken('work succeeds once with no fault, or only an outage', OUTAGE);
  });

  it('renewal', async () => {
    const idle = (store) => tampered(store, { renew: async () => true });
    await expectBroken('work succeeds once with no fault, or only an outage', CALM, idle);
  });

  it('the release of claims that land late', async () => {
    jest.spyOn(ClaimWriter.prototype, 'discard').mockResolvedValue();
    await expectBroken('only a death leaves an outcome unknown', MISHAPS);
  });

  it('the check of the lease before an answer that is not recorded', async () => {
    jest.spyOn(Lease.prototype, 'state', 'get').mockReturnValue('held');
    const promise = 'a second answer comes only from work that started after the first';
    await expectBroken(promise, PARTITIONS);
  });

  it('the token check', async () => {
    const careless = (store) => tampered(store, { release: (key) => store.delete(key) });
    await expectBroken('no claim is granted after the record', MISHAPS, careless);
  });
});

describe('a store that has been tampered with breaks the promise that', () => {
  const isStep = (key) => key.includes(':step:');

  const forgetsSteps = (store) => ({
    async claim(key, claim) {
      if (isStep(key)) await store.delete(key);
      return store.claim(key, claim);
    },
  });
  const hidesTheIndex = (store) => ({
    get: async (key) => (key.includes(':slot:') ? undefined : store.get(key)),
  });
  const matchesAnyRequest = (store) => ({
    async claim(key, claim) {
      return { ...(await store.claim(key, claim)), fingerprint: claim.fingerprint };
    },
    ...hidesTheIndex(store),
  });
  const recordsNothing = () => ({ completeIn: async () => true, insertIn: async () => true });
  const recordsOutside = (store) => ({
    completeIn: (_tx, key, claim, record) => store.complete(key, claim, record),
  });
  const reportsEveryCommit = () => ({ commitStatus: async () => 'committed' });
  const refusesResults = () => ({ complete: down });
  const releasesNothing = () => ({ release: async () => undefined });
  const neverCloses = () => ({ onShutdown: never });
  const startsTimers = (store) => ({
    claim: (key, claim) => (setTimeout(() => undefined, 60_000), store.claim(key, claim)),
  });

  it.each([
    ['a recorded step never runs again', STEPS, forgetsSteps],
    ['a step succeeds once under reject, or with no fault', STEPS, forgetsSteps],
    ['a step replays one value, that of the same request', STEPS, matchesAnyRequest],
    ['a recorded step is listed', STEPS, hidesTheIndex],
    ['work that committed never commits again', TRANSACTIONS, recordsNothing],
    ['work that committed is replayed in the end', TRANSACTIONS, recordsNothing],
    ['work is reported as done only after its commit', TRANSACTIONS, reportsEveryCommit],
    ['work is replayed only after its commit', TRANSACTIONS, recordsOutside],
    ['a shutdown ends in time', RESTARTS, neverCloses],
    ['a shutdown loses no result', RESTARTS, refusesResults],
    ['a shutdown leaves no claim', RESTARTS, releasesNothing],
    ['a shutdown leaves no timer', RESTARTS, startsTimers],
  ])('%s', async (promise, weather, replace) => {
    await expectBroken(promise, weather, (store) => tampered(store, replace(store)));
  });
});

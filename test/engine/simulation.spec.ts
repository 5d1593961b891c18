import { afterEach, describe, expect, it, jest } from '@jest/globals';
import { ClaimWriter } from '../../lib/engine/claim-writer.js';
import { Lease } from '../../lib/engine/lease.js';
import { StoreHealth } from '../../lib/engine/store-health.js';
import { useFakeClock } from '../support/clock.js';
import { tampered } from '../support/tools.js';
import { brokenPromises } from './simulation/promises.js';
import { World } from './simulation/world.js';

const SEEDS = Number(process.env.SEEDS ?? 40);

const CALM = {};
const MISHAPS = { mishaps: 0.4 };
const OUTAGE = { outage: true };
const PARTITIONS = { partitions: true };
const STORM = { mishaps: 0.25, deaths: true, outage: true, partitions: true };

useFakeClock();
afterEach(() => void jest.restoreAllMocks());

async function simulate(seed, weather, sabotage?) {
  const world = new World(`${JSON.stringify(weather)} ${seed}`, weather, sabotage);
  const broken = (await world.play()).flatMap((last) => brokenPromises(world, weather, last));
  jest.clearAllTimers();
  return { broken, answers: world.entries.map(({ answer }) => answer?.replace(/ \d+/, '')) };
}

it.each([
  ['lost and late calls', MISHAPS],
  ['an outage', OUTAGE],
  ['instances that are cut off', PARTITIONS],
  ['deaths, and all of that', STORM],
])(
  'keeps its promises through %s',
  async (_, weather) => {
    const seen = new Set();
    for (let seed = 0; seed < SEEDS; seed++) {
      const { broken, answers } = await simulate(seed, weather);
      expect({ seed, broken }).toEqual({ seed, broken: [] });
      for (const answer of answers) seen.add(answer);
    }
    const kinds = ['result', 'declined', 'KEY_IN_USE', 'KEY_REUSED', 'STORE_UNAVAILABLE'];
    expect([...seen]).toEqual(expect.arrayContaining(kinds));
  },
  SEEDS * 1000,
);

describe('the simulation finds a broken promise without', () => {
  async function expectBroken(promise, weather, sabotage?) {
    const found: string[] = [];
    for (let seed = 0; seed < 300 && !found.includes(promise); seed++) {
      found.push(...(await simulate(seed, weather, sabotage)).broken);
    }
    expect(found).toContain(promise);
  }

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

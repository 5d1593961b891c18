// npm run chaos -- [redis] [failover] [postgres] [mysql] [mongodb] [overlap-redis] [overlap-postgres]
//   [--short] [--seed S] [--faults N] [--size N] [--only FAULT] [--without SAFEGUARD]
import { parseArgs } from 'node:util';
import { stopPrograms } from '../support/servers/process.js';
import { overlapCampaign, STORES } from './overlap/campaign.js';
import type { StoreName } from './overlap/settings.js';
import { paymentsCampaign } from './payments/campaign.js';
import { DATABASES } from './payments/databases.js';
import { failoverCampaign, redisCampaign, type Plan } from './redis.campaign.js';

const TIME_LIMIT = 45 * 60_000;

const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: {
    short: { type: 'boolean' },
    seed: { type: 'string' },
    faults: { type: 'string' },
    size: { type: 'string' },
    only: { type: 'string', multiple: true },
    without: { type: 'string' },
  },
});

function plan(full: [faults: number, size: number], short: [faults: number, size: number]): Plan {
  const [faults, size] = values.short ? short : full;
  return {
    seed: values.seed ?? '1',
    faults: Number(values.faults ?? faults),
    size: Number(values.size ?? size),
    without: values.without,
    only: values.only,
  };
}

/** `expected` is what the campaign must show. A control run that shows no harm proves nothing. */
async function campaign(title: string, expected: 'no harm' | 'harm', run: () => Promise<number>) {
  console.log(`\n${title}`);
  const harm = await run().finally(stopPrograms);
  const isAsExpected = harm > 0 === (expected === 'harm');
  console.log(
    `${isAsExpected ? 'Passed' : 'FAILED'}: expected ${expected}, and found ${harm > 0 ? 'harm' : 'no harm'}.`,
  );
  if (!isAsExpected) process.exitCode = 1;
}

async function payments(database: string) {
  const { title } = DATABASES[database];
  const run = (isControl: boolean) => () =>
    paymentsCampaign(plan([200, 10_000], [8, 450]), database, isControl);
  await campaign(`${title}, with transactional: true`, 'no harm', run(false));
  await campaign(`${title}, without it`, 'harm', run(true));
}

async function overlap(store: StoreName, requests: number) {
  await campaign(`${STORES[store].title}, with faults that overlap`, 'no harm', () =>
    overlapCampaign(plan([12, requests], [3, 0]), store, values.short === true),
  );
}

const MODES = {
  async redis() {
    await campaign('Redis with AOF', 'no harm', () => redisCampaign(plan([204, 100_000], [12, 0])));
  },
  async failover() {
    for (const replicas of values.short ? [2, 0] : [2, 1, 0]) {
      await campaign(
        `Sentinel, with waitForReplicas: ${replicas} of 2`,
        replicas === 2 ? 'no harm' : 'harm',
        () => failoverCampaign(plan([20, 0], [2, 0]), replicas),
      );
    }
  },
  ...Object.fromEntries(Object.keys(DATABASES).map((name) => [name, () => payments(name)])),
  'overlap-redis': () => overlap('redis', 1_000_000),
  'overlap-postgres': () => overlap('postgres', 100_000),
};

setTimeout(() => {
  console.error('The campaign ran out of time.');
  process.exit(1);
}, TIME_LIMIT).unref();

for (const mode of positionals.length > 0 ? positionals : Object.keys(MODES)) {
  if (!(mode in MODES)) throw new Error(`Write a mode: ${Object.keys(MODES).join(', ')}.`);
  await MODES[mode]();
}

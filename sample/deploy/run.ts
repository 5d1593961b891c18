// Runs one deployment from local binaries, and shows a key sent to one instance replayed by the other.
import { deepStrictEqual } from 'node:assert';
import { LOOPBACK, stopPrograms, until } from '../../test/support/servers/process.js';
import { startCluster, startRedis, startSentinelSet } from '../../test/support/servers/redis.js';
import { countRuns, placeOrder, show } from '../show.js';
import { startInstances, startNginx, startPrometheus, urlOf } from './local.js';

const sharedRedis = async (): Promise<NodeJS.ProcessEnv> => ({
  REDIS_URL: `redis://${LOOPBACK}:${(await startRedis()).port}`,
});

const STORES: Record<string, () => Promise<NodeJS.ProcessEnv>> = {
  redis: sharedRedis,
  nginx: sharedRedis,
  prometheus: sharedRedis,
  cluster: async () => ({
    REDIS_CLUSTER: (await startCluster()).map(({ port }) => `${LOOPBACK}:${port}`).join(),
  }),
  sentinel: async () => ({
    REDIS_SENTINELS: `${LOOPBACK}:${(await startSentinelSet(2)).sentinel.port}`,
  }),
};

const name = process.argv[2] ?? '';
const startStore = STORES[name];
if (!startStore) throw new Error(`Name a deployment: ${Object.keys(STORES).join(', ')}.`);

try {
  const instances = await startInstances(await startStore());
  // nginx takes the instances in turn.
  const nginx = name === 'nginx' ? await startNginx(instances) : undefined;
  const [one, other] = [urlOf(nginx ?? instances[0]), urlOf(nginx ?? instances[1])];

  const first = await show(`POST ${one}/orders`, await placeOrder(one, 'order-1', 'book'));
  const second = await show(
    `POST ${other}/orders, with the same key`,
    await placeOrder(other, 'order-1', 'book'),
  );
  const runs = await Promise.all(instances.map((instance) => countRuns(urlOf(instance))));
  const metrics = await (await fetch(`${urlOf(instances[1])}/metrics`)).text();
  const replays = Number(/^idempotency_hits_total\{.*\} (\d+)/m.exec(metrics)?.[1]);
  console.log(
    `\nHandler runs on the two instances: ${runs.join(' and ')}. Replays by the second: ${replays}.`,
  );
  deepStrictEqual(
    [first.status, second, runs, replays],
    [201, { ...first, replayed: true }, [1, 0], 1],
  );

  if (name === 'prometheus') {
    const prometheus = await startPrometheus(instances);
    for (const query of ['sum(idempotency_misses_total)', 'sum(idempotency_hits_total)']) {
      console.log(
        `Prometheus: ${query} = ${await until('a scrape', () => prometheus.query(query))}`,
      );
    }
  }
} finally {
  await stopPrograms();
}

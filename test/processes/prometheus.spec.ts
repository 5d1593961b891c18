import { expect, it } from '@jest/globals';
import { startInstances, startPrometheus, urlOf } from '../../sample/deploy/local.js';
import { countRuns } from '../../sample/show.js';
import { send } from '../support/client.js';
import { LOOPBACK, until } from '../support/servers/process.js';
import { startRedis } from '../support/servers/redis.js';
import { describeWith } from '../support/tools.js';

describeWith(['redis-server', 'prometheus'], 'the sample under Prometheus', () => {
  it('shows the exact counts of known traffic, and its configuration', async () => {
    const redis = await startRedis();
    const instances = await startInstances({ REDIS_URL: `redis://${LOOPBACK}:${redis.port}` });
    const prometheus = await startPrometheus(instances);
    const order = (instance, key, item = 'book') =>
      send(instances[instance].port, { path: '/orders', key, body: { item } });

    const firsts = Promise.all(['a', 'b', 'c'].map((key) => order(0, key)));
    await until('the handlers', async () => (await countRuns(urlOf(instances[0]))) === 3);
    // Frozen, so that the duplicates find them running however slow this machine is.
    instances[0].signal('SIGSTOP');
    const duplicates = await Promise.all([order(1, 'a'), order(1, 'b')]);
    instances[0].signal('SIGCONT');
    await firsts;
    expect(duplicates.map(({ status }) => status)).toEqual([409, 409]);
    for (const key of 'abcab') await order(1, key);
    for (const key of 'abca') await order(0, key, 'lamp');

    const expected = {
      'idempotency_misses_total{route="POST /orders"}': 3,
      idempotency_hits_total: 5,
      idempotency_contention_total: 2,
      idempotency_mismatches_total: 4,
      idempotency_skips_total: 0,
      idempotency_takeovers_total: 0,
      idempotency_lost_leases_total: 0,
      idempotency_store_errors_total: 0,
      idempotency_operation_duration_seconds_count: 3,
      'idempotency_store_duration_seconds_count{operation="claim"}': 14,
      'idempotency_store_duration_seconds_count{operation="complete"}': 3,
    };
    const trafficEnd = Date.now() / 1000;
    await until(
      'a scrape of both',
      async () => (await prometheus.query(`count(timestamp(up) > ${trafficEnd})`)) === 2,
      40_000,
    );
    const counts = await Promise.all(
      Object.keys(expected).map(async (name) => [name, await prometheus.query(`sum(${name})`)]),
    );
    expect(Object.fromEntries(counts)).toEqual(expected);

    expect(
      (await send(instances[0].port, { method: 'GET', path: '/debug/idempotency' })).json,
    ).toMatchObject({
      config: {
        ttl: '24h',
        store: { type: 'RedisStore', shared: true, atomic: true, prefix: 'orders:' },
      },
      handlers: [{ name: 'OrdersController.create', route: 'POST /orders', config: { ttl: '1h' } }],
    });
  }, 90_000);
});

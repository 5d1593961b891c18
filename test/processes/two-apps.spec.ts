import { beforeAll, expect, it } from '@jest/globals';
import { send } from '../support/client.js';
import { LOOPBACK, startNode, until, type Server } from '../support/servers/process.js';
import { ask, startRedis } from '../support/servers/redis.js';
import { describeWith, failureOf } from '../support/tools.js';

const LEASE = 2000;

describeWith(['redis-server'], 'two app processes on one Redis', () => {
  let redis: Server;
  let apps: Server[];

  beforeAll(async () => {
    redis = await startRedis();
    const env = { REDIS_URL: `redis://${LOOPBACK}:${redis.port}`, LEASE: `${LEASE}ms` };
    apps = await Promise.all(
      [1, 2].map(() => startNode('build/test/processes/programs/orders.js', env)),
    );
  });

  it('run one of 50 concurrent duplicates, and answer the rest with its bytes or a 409', async () => {
    let answered = 0;
    const requests = Array.from({ length: 50 }, (_, index) =>
      send(apps[index % 2].port, { key: 'race' }).finally(() => answered++),
    );
    await until('half of the answers', () => answered >= 25);
    await ask(redis.port, 'set', 'gate:race', 1);
    const answers = [
      ...(await Promise.all(requests)),
      ...(await Promise.all(apps.map(({ port }) => send(port, { key: 'race' })))),
    ];

    const results = answers
      .filter(({ status }) => status !== 409)
      .map(({ status, text }) => `${status} ${text}`);
    expect([...new Set(results)]).toEqual([expect.stringMatching(/^201 /)]);
    expect(results.length).toBeGreaterThanOrEqual(3);
    expect(await ask(redis.port, 'get', 'runs:race')).toBe('1');
  });

  it("free a killed process's key within the lease", async () => {
    const doomed = failureOf(send(apps[0].port, { key: 'crash' }));
    await until('the handler', () => ask(redis.port, 'get', 'runs:crash'));
    await apps[0].stop('SIGKILL');
    const killedAt = Date.now();
    await Promise.all([doomed, ask(redis.port, 'set', 'gate:crash', 1)]);

    // Judged by when each request was sent, so that a slow machine cannot fail it.
    const refusedAfter: number[] = [];
    const answer = await until('the takeover', async () => {
      const sentAfter = Date.now() - killedAt;
      const retry = await send(apps[1].port, { key: 'crash' });
      return retry.status === 409 ? void refusedAfter.push(sentAfter) : retry;
    });
    expect(Math.max(...refusedAfter)).toBeGreaterThanOrEqual(0);
    expect(Math.max(...refusedAfter)).toBeLessThanOrEqual(LEASE);
    expect({ status: answer.status, takeover: answer.json.takeover }).toEqual({
      status: 201,
      takeover: true,
    });
  });
});

import { randomUUID } from 'node:crypto';
import type { EventEmitter } from 'node:events';
import { beforeAll, describe, expect, it } from '@jest/globals';
import { Redis } from 'ioredis';
import { createIdempotency } from 'nestjs-idempotency/core';
import { createClient } from 'redis';
import { behindTwemproxy } from '../../docs/snippets/redis.js';
import { brokenCases } from '../support/store-contract.js';
import { at, storeOn } from '../support/redis-app.js';
import { LOOPBACK, type Server } from '../support/servers/process.js';
import { ask, startRedis, startTwemproxy } from '../support/servers/redis.js';
import { afterTest, describeWith, failureOf, logger, warningsOf } from '../support/tools.js';

const PLAIN = { enableReadyCheck: false, disableClientInfo: true, protocol: 2 } as const;
const CLIENTS = {
  ioredis: async (server) => new Redis({ ...at(server), ...PLAIN }),
  'node-redis': (server) =>
    createClient({ socket: at(server), RESP: 2, disableClientInfo: true }).connect(),
};

const newKeys = () => Array.from({ length: 40 }, () => randomUUID());

/** Runs 40 keys at once and then retries each alone, with no boot check. Counts the runs. */
async function runsOn(store) {
  const claim = { token: 'a', fingerprint: '', lease: 60_000, ttl: 60_000, mayTakeOver: false };
  const keys = newKeys();
  const results = await Promise.all(keys.map((key) => store.claim(key, claim)));
  for (const key of keys) results.push(await store.claim(key, { ...claim, token: 'b' }));
  return results.filter(({ state }) => state === 'acquired').length;
}

describeWith(['redis-server', 'nutcracker'], 'RedisStore behind twemproxy with two shards', () => {
  let shards: Server[], proxy: Server;
  beforeAll(async () => {
    shards = await Promise.all([
      startRedis(),
      startRedis(['--maxmemory-policy', 'allkeys-lru', '--maxmemory', '1gb']),
    ]);
    proxy = await startTwemproxy(shards);
  });

  describe.each(Object.entries(CLIENTS))('under %s', (_name, connect) => {
    it.each([{}, { batch: false }])('keeps the contract with %j', async (options) => {
      // It refuses to list here, which listing-redis.spec.ts tests.
      const open = async () =>
        Object.assign(storeOn(await connect(proxy), options), { list: undefined });
      expect(await brokenCases(await open(), await open())).toEqual([]);
    });

    it('gives each key to one claim, with no boot check', async () => {
      const store = storeOn(await connect(proxy));
      expect({ atOnce: await runsOn(store), later: await runsOn(store) }).toEqual({
        atOnce: 40,
        later: 40,
      });
    });

    it('runs once the calls that come before the boot check has answered, and after', async () => {
      const idempotency = createIdempotency({
        store: storeOn(await connect(proxy), { allowEviction: true }),
        logger,
      });
      afterTest(() => idempotency.close());
      let runs = 0;
      const call = (key) => idempotency.execute(key, () => ++runs, { process: 'default' });
      for (const keys of [newKeys(), newKeys()]) {
        await Promise.all(keys.map(call));
        for (const key of keys) await call(key);
      }
      expect(runs).toBe(80);
    });

    it("names a shard that evicts at boot, and leaves the app's connection alone", async () => {
      const client: EventEmitter & { ping(): Promise<string> } = await connect(proxy);
      let breaks = 0;
      client.on('reconnecting', () => breaks++);
      const advice = await warningsOf(storeOn(client));
      expect({ advice, pong: await client.ping(), breaks }).toEqual({
        advice: [expect.stringContaining('allkeys-lru')],
        pong: 'PONG',
        breaks: 0,
      });
    });
  });

  it('works as the docs set it up', async () => {
    const { client, store } = behindTwemproxy(`redis://${LOOPBACK}:${proxy.port}`);
    afterTest(() => client.disconnect());
    expect(await runsOn(store)).toBe(40);
  });

  it('says nothing of a proxy, unless WAIT would have to pass it', async () => {
    const adviceWith = async (options) =>
      (await warningsOf(storeOn(await CLIENTS.ioredis(proxy), options))).slice(1);
    expect({
      undeclared: await adviceWith({}),
      declared: await adviceWith({ batch: false }),
      waiting: await adviceWith({ batch: false, waitForReplicas: 1 }),
    }).toEqual({
      undeclared: [],
      declared: [],
      waiting: [expect.stringContaining('waitForReplicas')],
    });
  });

  it('does not take a proxy for one server while its other shard is down', async () => {
    const pair = await Promise.all([startRedis(), startRedis()]);
    const store = storeOn(await CLIENTS.ioredis(await startTwemproxy(pair)));
    await pair[1].stop();
    await failureOf(store.check());
    await pair[1].start();
    expect(await runsOn(store)).toBe(40);
  });

  it('gives each key to one claim when a proxy has taken the place of one server', async () => {
    const client = await CLIENTS.ioredis(shards[0]);
    const store = storeOn(client);
    await store.check();
    client.options.port = proxy.port;
    client.disconnect(true);
    await new Promise((resolve) => client.once('ready', resolve));
    expect({ atOnce: await runsOn(store), later: await runsOn(store) }).toEqual({
      atOnce: 40,
      later: 40,
    });
  });
});

describeWith(['redis-server'], 'RedisStore on one server', () => {
  let server: Server;
  beforeAll(async () => void (server = await startRedis()));

  it('works, and warns, for a user who may not run INFO', async () => {
    await ask(server.port, 'acl', 'setuser', 'app', 'on', '>secret', '~idem:*', '+@all', '-info');
    const user = { username: 'app', password: 'secret', enableReadyCheck: false };
    const store = storeOn(new Redis({ ...at(server), ...user }));
    expect({ advice: await warningsOf(store), runs: await runsOn(store) }).toEqual({
      advice: [expect.stringContaining('does not tell its eviction policy')],
      runs: 40,
    });
  });

  it('gives up the boot check when the server does not answer', async () => {
    const store = storeOn(new Redis(at(server)));
    server.signal('SIGSTOP');
    afterTest(() => server.signal('SIGCONT'));
    expect((await failureOf(store.check())).message).toContain('did not answer INFO');
  });

  it('refuses a batch option that is not true or false', () => {
    expect(() => storeOn(new Redis(at(server)), { batch: 'false' })).toThrow('RedisStore.batch');
  });
});

import { inspect } from 'node:util';
import { expect, it } from '@jest/globals';
import { Redis } from 'ioredis';
import { fill } from '../support/listing.js';
import { appOn, at, scriptCallsOf } from '../support/redis-app.js';
import { until } from '../support/servers/process.js';
import { ask, startRedis } from '../support/servers/redis.js';
import { describeWith, failureOf, logged, warningsOf } from '../support/tools.js';

const UNAVAILABLE = 'IDEMPOTENCY_STORE_UNAVAILABLE';

describeWith(['redis-server'], 'RedisStore', () => {
  it("keeps one Redis key for each record, under the client's prefix and its own, and leaves the client open", async () => {
    const server = await startRedis();
    const { app, call, client } = await appOn(new Redis({ ...at(server), keyPrefix: 'app:' }), {
      prefix: 'orders:',
    });
    await call('a {b}');
    await app.close();
    expect(await client.keys('*')).toEqual(['app:orders::default:a%0020%007bb%007d']);
    expect(logged('log')).toContain(
      'log: Results are kept in RedisStore under "orders:" for 24 hours.',
    );
  });

  it('makes two round trips for a first call and one for a replay, and shares them among concurrent calls', async () => {
    const server = await startRedis();
    const { call, store } = await appOn(new Redis(at(server)));
    await Promise.all([call('warm'), store.check()]);
    const trips = (action) => scriptCallsOf(server, action);
    const many = () => Promise.all(Array.from({ length: 50 }, (_, index) => call(`${index}`)));
    expect({ first: await trips(call), replay: await trips(call) }).toEqual({
      first: 2,
      replay: 1,
    });
    expect(await trips(many)).toBeLessThanOrEqual(25);
  });

  it('keeps apart the records of one batch, whatever bytes they hold', async () => {
    const server = await startRedis();
    const { store } = await appOn(new Redis(at(server)));
    await store.check();
    const claim = { token: 'one', fingerprint: '', lease: 5000, ttl: 5000, mayTakeOver: false };
    const records = ['', '\0', 'delete\0one  \0', '\xff\r\n'.repeat(30_000), ' '].map((text) =>
      Buffer.from(text, 'latin1'),
    );
    const calls = await scriptCallsOf(server, () =>
      Promise.all(records.map((record, index) => store.complete(`${index}`, claim, record))),
    );
    const entries = await Promise.all(records.map((_, index) => store.get(`${index}`)));
    expect({ calls, entries }).toEqual({
      calls: 1,
      entries: records.map((record) => ({ state: 'completed', fingerprint: '', record })),
    });
  });

  it('keeps results that together are more than Redis takes in one argument', async () => {
    const server = await startRedis(['--proto-max-bulk-len', '1mb']);
    const { store } = await appOn(new Redis({ ...at(server), maxRetriesPerRequest: 0 }));
    await store.check();
    const claim = { token: 'one', fingerprint: '', lease: 5000, ttl: 5000, mayTakeOver: false };
    const sizes = [1_000_000, ...Array(24).fill(60_000), ...Array(300).fill(4096), 1_000_000];
    const stored = sizes.map((size, index) =>
      store.complete(`${index}`, claim, Buffer.alloc(size)),
    );
    expect(await Promise.all(stored)).toEqual(sizes.map(() => true));
  });

  it('puts at most 256 KiB of results in one call, since its arguments count towards maxmemory', async () => {
    const server = await startRedis();
    const { store } = await appOn(new Redis(at(server)));
    await Promise.all([store.check(), store.get('loads the script')]);
    const callsFor = (size) => scriptCallsOf(server, () => fill(store, 8, Buffer.alloc(size)));
    expect({ fourFit: await callsFor(65_536), threeFit: await callsFor(65_537) }).toEqual({
      fourFit: 2,
      threeFit: 3,
    });
  });

  it('replays from a full Redis, even in one batch with a new key', async () => {
    const server = await startRedis();
    const app = await appOn(new Redis(at(server)));
    await Promise.all([app.call('old'), app.store.check()]);
    await ask(server.port, 'config', 'set', 'maxmemory', '1');
    const [replay, refusal] = await Promise.all([app.call('old'), failureOf(app.call('new'))]);
    expect({ replay, refusal: refusal.code, runs: app.runs }).toEqual({
      replay: 1,
      refusal: UNAVAILABLE,
      runs: 1,
    });
  });

  it("takes a foreign value for an unreadable record, and lets the batch's other calls through", async () => {
    const { call, client } = await appOn(new Redis(at(await startRedis())));
    await client.set('idem::default:text', 'foreign');
    await client.hset('idem::default:hash', 'a', 1);
    const [text, hash, good] = await Promise.all([
      failureOf(call('text')),
      failureOf(call('hash')),
      call('good'),
    ]);
    expect({ text: text.code, hash: hash.code, good }).toEqual({
      text: 'IDEMPOTENCY_RECORD_UNREADABLE',
      hash: 'IDEMPOTENCY_RECORD_UNREADABLE',
      good: 1,
    });
  });

  it('sends keys one by one where a proxy in front of a cluster refuses to mix them', async () => {
    const server = await startRedis(['--cluster-enabled', 'yes']);
    await ask(server.port, 'cluster', 'addslotsrange', 0, 16383);
    await until('the cluster', async () =>
      String(await ask(server.port, 'cluster', 'info')).includes('state:ok'),
    );
    const { call, store } = await appOn(new Redis(at(server)));
    await store.check();
    expect((await Promise.all([call('a'), call('b')])).sort()).toEqual([1, 2]);
  });

  it('mixes keys no more after a CROSSSLOT error that starts with ERR', async () => {
    const client = new Redis(at(await startRedis()));
    const send = (...args) => client.callBuffer('evalsha', args);
    let refusals = 0;
    Object.assign(client, {
      evalshaBuffer(sha, count, ...rest) {
        if (count === 1) return send(sha, count, ...rest);
        refusals++;
        return Promise.reject(new Error("ERR CROSSSLOT Keys don't hash to the same slot"));
      },
    });
    const app = await appOn(client);
    await app.store.check();
    await Promise.all([app.call('a'), app.call('b')]);
    await Promise.all([app.call('a'), app.call('b')]);
    expect({ refusals, runs: app.runs }).toEqual({ refusals: 1, runs: 2 });
  });

  it('keeps the result out of the error when Redis refuses a write', async () => {
    const server = await startRedis();
    const { service, seen } = await appOn(new Redis(at(server)));
    await service.execute(
      'key',
      () => ask(server.port, 'config', 'set', 'maxmemory', 1).then(() => 'card 4242'),
      { process: 'default' },
    );
    const error = inspect(await seen('error'), { depth: 9 });
    expect(error).toContain('OOM');
    expect(error).not.toMatch(/4242|Buffer/);
    await ask(server.port, 'config', 'set', 'maxmemory', 0);
    await seen('complete');
  });

  const EVICTS = ['--maxmemory-policy', 'volatile-lru', '--maxmemory', '1gb'];

  it.each([{}, { replyMapping: 'resp3' } as const])(
    'stops the boot if Redis evicts, unless that is allowed (%j)',
    async (options) => {
      const evicting = { ...at(await startRedis(EVICTS)), ...options };
      await expect(appOn(new Redis(evicting))).rejects.toThrow(
        /volatile-lru.*noeviction.*allowEviction/,
      );
      const { call } = await appOn(new Redis(evicting), { allowEviction: true });
      expect({ value: await call(), warnings: logged('warn') }).toEqual({ value: 1, warnings: [] });
    },
  );

  it('reads the eviction policy where CONFIG is forbidden, as on managed Redis', async () => {
    const managed = await startRedis([...EVICTS, '--rename-command', 'CONFIG', '']);
    await expect(appOn(new Redis(at(managed)))).rejects.toThrow('volatile-lru');
  });

  it('boots under any policy if there is no memory limit', async () => {
    const { store } = await appOn(new Redis(at(await startRedis(EVICTS.slice(0, 2)))));
    expect(await warningsOf(store)).toEqual([]);
  });

  it('stays quiet about a server that evicts nothing', async () => {
    const { store } = await appOn(new Redis(at(await startRedis())));
    expect({
      advice: await warningsOf(store),
      warnings: logged('warn'),
      errors: logged('error'),
    }).toEqual({ advice: [], warnings: [], errors: [] });
  });

  it('sends large results in one call under waitForReplicas, since each call may wait out replicaTimeout', async () => {
    const server = await startRedis();
    const { store } = await appOn(new Redis(at(server)), {
      waitForReplicas: 1,
      replicaTimeout: 50,
    });
    await store.check();
    const claim = { token: 'one', fingerprint: '', lease: 5000, ttl: 5000, mayTakeOver: false };
    const complete = (index) => failureOf(store.complete(`${index}`, claim, Buffer.alloc(150_000)));
    await complete('loads the script');
    const calls = await scriptCallsOf(server, () => Promise.all([1, 2, 3, 4, 5].map(complete)));
    expect({ calls, keys: await ask(server.port, 'dbsize') }).toEqual({ calls: 1, keys: 6 });
  });
});

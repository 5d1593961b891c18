import { inspect } from 'node:util';
import { expect, it } from '@jest/globals';
import { Redis } from 'ioredis';
import { keys } from '../support/instances.js';
import { appOn, at, trafficOf } from '../support/redis-app.js';
import { ask, startLoneCluster, startRedis } from '../support/servers/redis.js';
import { claimOf } from '../support/store-contract.js';
import { block, describeWith, failureOf, logged, warningsOf } from '../support/tools.js';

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
      'log: Results are kept in RedisStore under "orders:", by default for 24 hours.',
    );
  });

  it('makes two round trips for a first call and one for a replay, and shares them among concurrent calls', async () => {
    const server = await startRedis();
    const { call, store } = await appOn(new Redis(at(server)));
    await Promise.all([call('warm'), store.check()]);
    const trips = async (action) => (await trafficOf(server, action)).scripts;
    const many = () => Promise.all(Array.from({ length: 50 }, (_, index) => call(`${index}`)));
    expect({ first: await trips(call), replay: await trips(call) }).toEqual({
      first: 2,
      replay: 1,
    });
    expect((await trafficOf(server, many)).reads).toBeLessThanOrEqual(25);
  });

  it('makes three more round trips for each step', async () => {
    const server = await startRedis();
    const { service, store } = await appOn(new Redis(at(server)));
    const trips = async (key, steps) => {
      const work = async (attempt) => {
        for (const name of keys(steps)) await attempt.step(name, () => name);
      };
      const call = () => service.execute(key, work, { process: 'default' });
      return (await trafficOf(server, call)).scripts;
    };
    await Promise.all([trips('warm', 1), store.check()]);
    expect([await trips('one', 1), await trips('three', 3)]).toEqual([2 + 3, 2 + 9]);
  });

  it('keeps apart concurrent records, whatever bytes they hold', async () => {
    const server = await startRedis();
    const { store } = await appOn(new Redis(at(server)));
    await store.check();
    const claim = { token: 'one', fingerprint: '', lease: 5000, ttl: 5000, mayTakeOver: false };
    const records = ['', '\0', 'delete\0one  \0', '\xff\r\n'.repeat(30_000), ' '].map((text) =>
      Buffer.from(text, 'latin1'),
    );
    await Promise.all(records.map((record, index) => store.complete(`${index}`, claim, record)));
    const entries = await Promise.all(records.map((_, index) => store.get(`${index}`)));
    expect(entries).toEqual(
      records.map((record) => ({ state: 'completed', fingerprint: '', record })),
    );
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

  it('gives each large result its own command, since arguments count towards maxmemory', async () => {
    const server = await startRedis(['--client-query-buffer-limit', '2mb']);
    const { store } = await appOn(new Redis({ ...at(server), maxRetriesPerRequest: 0 }));
    const complete = (index) => store.complete(`${index}`, claimOf('one'), Buffer.alloc(900_000));
    const { scripts } = await trafficOf(server, () => Promise.all(keys(40).map(complete)));
    expect({ scripts, keys: await ask(server.port, 'dbsize') }).toEqual({ scripts: 40, keys: 40 });
  });

  it('renews, completes and releases claims in a full Redis, but takes no large result', async () => {
    const server = await startRedis();
    const { store } = await appOn(new Redis(at(server)));
    const claim = claimOf('one');
    for (const key of ['small', 'large']) await store.claim(key, claim);
    await ask(server.port, 'config', 'set', 'maxmemory', '1');
    expect({
      renewed: await store.renew('small', claim),
      small: await store.complete('small', claim, Buffer.alloc(1024)),
      large: (await failureOf(store.complete('large', claim, Buffer.alloc(1025)))).message,
      released: await store.release('large', claim).then(() => store.get('large')),
    }).toEqual({ renewed: true, small: true, large: expect.stringContaining('OOM') });
  });

  it('replays from a full Redis, even beside a new key', async () => {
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

  it('takes a foreign value for an unreadable record, and lets other calls through', async () => {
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

  it('works through a proxy in front of a cluster, which refuses to mix keys', async () => {
    const server = await startLoneCluster();
    const { call, store } = await appOn(new Redis(at(server)));
    await store.check();
    expect((await Promise.all([call('a'), call('b')])).sort()).toEqual([1, 2]);
  });

  it('keeps the result out of the error when Redis refuses a write', async () => {
    const server = await startRedis();
    const { service, seen } = await appOn(new Redis(at(server)));
    await service.execute(
      'key',
      () => ask(server.port, 'config', 'set', 'maxmemory', 1).then(() => 'card 4242'.repeat(200)),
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

  it('stops the boot if Redis evicts, although the event loop stalls during the check', async () => {
    const client = new Redis(at(await startRedis(EVICTS)));
    await client.ping();
    // After the stall, Node runs the timers before it reads what Redis has answered.
    client.stream.once('data', () => setImmediate(block, 3100));
    await expect(appOn(client)).rejects.toThrow('volatile-lru');
  });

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

  it('shares one WAIT among concurrent results, since each WAIT may wait out replicaTimeout', async () => {
    const server = await startRedis();
    const { store } = await appOn(new Redis(at(server)), {
      waitForReplicas: 1,
      replicaTimeout: 50,
    });
    await store.check();
    const claim = { token: 'one', fingerprint: '', lease: 5000, ttl: 5000, mayTakeOver: false };
    const complete = (index) => failureOf(store.complete(`${index}`, claim, Buffer.alloc(150_000)));
    const { waits } = await trafficOf(server, () => Promise.all([1, 2, 3, 4, 5].map(complete)));
    expect({ waits, keys: await ask(server.port, 'dbsize') }).toEqual({ waits: 1, keys: 5 });
  });
});

import { beforeAll, expect, it } from '@jest/globals';
import { Redis } from 'ioredis';
import { MongoClient } from 'mongodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import { instanceOn, keys, lineTo, tally } from '../support/instances.js';
import { MONGOD, startMongo } from '../support/servers/mongodb.js';
import { MARIADB, startMysql } from '../support/servers/mysql.js';
import { startPostgres } from '../support/servers/postgres.js';
import { LOOPBACK, until, type Server } from '../support/servers/process.js';
import { ask, startRedis } from '../support/servers/redis.js';
import { poolFor } from '../support/stores.js';
import { afterTest, describeWith } from '../support/tools.js';

function freeze(server: Server) {
  const thaw = () => server.signal('SIGCONT');
  server.signal('SIGSTOP');
  afterTest(thaw);
  return thaw;
}

function redisStore({ port }: Server) {
  const client = new Redis(port, LOOPBACK).on('error', () => undefined);
  afterTest(() => client.disconnect());
  return new RedisStore(client);
}

async function migrated(store) {
  afterTest(() => store.onShutdown?.());
  await store.migrate();
  return store;
}

/** Each starts a store. `stall` makes it answer nothing until the function that it gives is called. */
const STALLS: [string, string, () => Promise<{ store; stall }>][] = [
  [
    'PostgreSQL with its table locked',
    'postgres',
    async () => {
      const { url } = await startPostgres();
      const pool = poolFor(url, { max: 1 });
      afterTest(() => pool.end());
      const stall = async () => {
        await pool.query('BEGIN; LOCK TABLE records');
        return () => pool.query('COMMIT');
      };
      return { store: await migrated(new PostgresStore(url, { table: 'records' })), stall };
    },
  ],
  [
    'a frozen Redis',
    'redis-server',
    async () => {
      const server = await startRedis();
      return { store: redisStore(server), stall: () => freeze(server) };
    },
  ],
  [
    'a frozen MariaDB',
    MARIADB,
    async () => {
      const server = await startMysql(MARIADB);
      return { store: await migrated(new MysqlStore(server.url)), stall: () => freeze(server) };
    },
  ],
  [
    'a frozen MongoDB',
    MONGOD,
    async () => {
      const server = await startMongo();
      const client = new MongoClient(server.url);
      afterTest(() => client.close());
      return { store: await migrated(new MongoStore(client.db())), stall: () => freeze(server) };
    },
  ],
];

for (const [name, program, start] of STALLS) {
  describeWith([program], name, () => {
    it('gets no backlog, and is left with no claim that nobody runs', async () => {
      const { store, stall } = await start();
      const line = lineTo(store);
      const app = instanceOn(line.store, { storeTimeout: 200 });
      const other = instanceOn(store, { storeTimeout: '20s', onAbandoned: 'reject' });
      const end = await stall();
      const all: string[] = [];
      for (let wave = 0; wave < 8; wave++) {
        const waveKeys = keys(400, `wave-${wave}`);
        all.push(...waveKeys);
        const answers = await Promise.all(waveKeys.map((key) => app.call(key)));
        expect(tally(answers)).toEqual({ STORE_UNAVAILABLE: 400 });
      }
      expect(line.sent.length).toBeLessThan(300);

      await end();
      await until('service', async () => (await app.call('after')) === 'ran');
      const claimed = new Set(line.sent.map(({ key }) => key.split(':').at(-1)));
      const wait = { retries: 100, interval: '100ms', multiplier: 1 };
      const retries = all
        .filter((key) => claimed.has(key))
        .map((key) => other.call(key, undefined, { wait }));
      expect(tally(await Promise.all(retries))).toEqual({ ran: retries.length });
      expect(retries.length).toBeGreaterThan(200);
    }, 60_000);
  });
}

const infoOf = async ({ port }: Server, field) =>
  Number(new RegExp(`^${field}:(\\d+)`, 'm').exec(String(await ask(port, 'info')))?.[1]);

describeWith(['redis-server'], 'Redis', () => {
  it('is sent each large result once, however long it is frozen', async () => {
    const server = await startRedis();
    const app = instanceOn(redisStore(server), { storeTimeout: 200 });
    const ends: (() => Promise<unknown>)[] = [];
    for (const key of keys(30)) ends.push(await app.begin(key, 'x'.repeat(1_000_000)));
    const thaw = freeze(server);
    await Promise.all(ends.map((end) => end()));
    const count = (type) => app.events.filter((event) => event.type === type).length;
    await until('four tries of each', () => count('error') >= 120);
    thaw();
    await until('the results', () => count('complete') === 30);
    expect(app.events).not.toContainEqual(expect.objectContaining({ kept: false }));
    expect(await infoOf(server, 'total_net_input_bytes')).toBeLessThan(31_000_000);
  });

  it('has the finished results before any takeover, after an outage past the lease', async () => {
    const server = await startRedis(['--appendonly', 'yes', '--appendfsync', 'always']);
    const options = { lease: '1s', onConflict: 'reject', storeTimeout: 500 };
    const late = lineTo(redisStore(server));
    const [first, second] = [
      instanceOn(late.store, options),
      instanceOn(redisStore(server), options),
    ];
    const ends = await Promise.all(keys(20).map((key) => first.begin(key)));
    const retryAll = async () => tally(await Promise.all(keys(20).map((key) => second.call(key))));

    await server.stop();
    late.state = 'cut';
    await first.seen('lease-lost');
    await Promise.all(ends.map((end) => end()));
    expect(await retryAll()).toEqual({ STORE_UNAVAILABLE: 20 });
    await server.start();
    await until(
      'the second instance to be back',
      async () => !(await retryAll()).STORE_UNAVAILABLE,
    );
    late.restore();
    await until('the replays', async () => (await retryAll()).first === 20 || second.runs > 0);
    expect(second.runs).toBe(0);
  });
});

for (const binary of [
  'redis-server',
  ...['redis-6.2', 'redis-8', 'valkey-9'].map((name) => `.tools/${name}/bin/redis-server`),
]) {
  describeWith([binary], `${binary} near maxmemory`, () => {
    let server: Server;
    beforeAll(async () => void (server = await startRedis([], binary)));

    async function leaveRoom(bytes) {
      afterTest(() => ask(server.port, 'config', 'set', 'maxmemory', 0));
      const limit = (await infoOf(server, 'used_memory')) + bytes;
      await ask(server.port, 'config', 'set', 'maxmemory', limit);
    }

    it.each([
      ['400 kB short of it', 400_000],
      ['past it', -300_000],
    ])('records a result of 900 kB as done when %s', async (key, room) => {
      const store = redisStore(server);
      const app = instanceOn(store);
      const end = await app.begin(key, 'x'.repeat(900_000));
      await leaveRoom(room);
      expect(await end()).toHaveLength(900_000);
      // As if the process had ended here.
      const next = instanceOn(store);
      expect(await next.service.inspect(key)).toMatchObject({ state: 'completed' });
      expect([await next.call(key), next.runs]).toEqual(['RESULT_UNAVAILABLE', 0]);
    });

    it('refuses new work when full, and lets running work renew, finish and fail', async () => {
      const store = redisStore(server);
      const app = instanceOn(store);
      const end = await app.begin('small', 'paid');
      const claim = { token: 't', fingerprint: '', lease: 9000, ttl: 9000, mayTakeOver: true };
      await store.claim('held', claim);
      await store.complete('old', claim, Buffer.from('result'));
      await leaveRoom(-300_000);
      expect(await app.call('new')).toBe('STORE_UNAVAILABLE');
      expect(
        await store.replaceRecord('old', Buffer.from('result'), { record: Buffer.of(1, 0) }),
      ).toBe(true);
      expect(await store.renew('held', claim)).toBe(true);
      await store.release('held', claim);
      expect(await store.get('held')).toBeUndefined();
      await end();
      await app.seen('complete');
      expect(await app.call('small')).toBe('paid');
    });
  });
}

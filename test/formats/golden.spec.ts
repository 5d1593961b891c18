// What released versions have stored. The fixtures are never rewritten: a changed hash would rerun
// or refuse retries across a deploy. A new format gets a new folder beside the old.
import { readFileSync } from 'node:fs';
import { describe, expect, it } from '@jest/globals';
import { keyValueStore, MemoryStore } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import { Redis } from 'ioredis';
import { startContext } from '../support/apps.js';
import { startPostgres } from '../support/servers/postgres.js';
import { LOOPBACK } from '../support/servers/process.js';
import { startRedis } from '../support/servers/redis.js';
import { poolFor } from '../support/stores.js';
import { afterTest, describeWith, tampered } from '../support/tools.js';
import { fixture, golden } from './released.js';
import { SCENARIOS } from './scenarios.js';

const claim = {
  token: 'token',
  fingerprint: 'print',
  lease: 60_000,
  ttl: 60_000,
  mayTakeOver: true,
};

describe.each(Object.entries(SCENARIOS))('%s', (name, { run, isRandom }) => {
  it('is written with the same store keys, fingerprints and bytes', async () => {
    const store = new MemoryStore();
    const writes: object[] = [];
    const complete = (key, given, record) => {
      writes.push({
        key,
        fingerprint: given.fingerprint,
        record: isRandom ? expect.any(String) : record.toString('base64'),
      });
      return store.complete(key, given, record);
    };
    const answer = await run(tampered(store, { complete }), (work) => work());
    expect(golden[name]).toEqual({ writes, answer });
  });

  it('is replayed from the stored bytes', async () => {
    const store = new MemoryStore();
    for (const { key, fingerprint, record } of golden[name].writes) {
      await store.complete(key, { ...claim, fingerprint }, Buffer.from(record, 'base64'));
    }
    expect(await run(store, () => Promise.reject(new Error('It ran again.')))).toEqual(
      golden[name].answer,
    );
  });
});

const stored = JSON.parse(fixture('stores.json'));
const COMPLETED = { state: 'completed', fingerprint: 'print', record: Buffer.from('bytes') };

it("reads and reproduces a key-value cache's entry", async () => {
  const cache = new Map([['old', stored.keyValue]]);
  const store = keyValueStore(cache);
  await store.complete('new', claim, COMPLETED.record);
  expect({
    read: await store.get('old'),
    written: cache.get('new').replace(/"expiresAt":\d+/, '"expiresAt":32503680000000'),
  }).toEqual({ read: COMPLETED, written: stored.keyValue });
});

describeWith(['redis-server'], 'Redis', () => {
  it('has the same values under the same keys', async () => {
    const client = new Redis((await startRedis()).port, LOOPBACK);
    afterTest(() => client.disconnect());
    const store = new RedisStore(client);
    await store.claim('running', claim);
    await store.complete('completed', claim, COMPLETED.record);
    await client.set('idem:takeover', stored.redis['idem:running'], 'PX', 30_000);
    expect(await store.claim('takeover', { ...claim, token: 'heir' })).toEqual({
      state: 'acquired',
      takeover: true,
    });
    expect(await client.mget(Object.keys(stored.redis))).toEqual(Object.values(stored.redis));
    expect({
      completed: await store.get('completed'),
      runningState: (await store.get('running'))?.state,
    }).toEqual({ completed: COMPLETED, runningState: 'running' });
  });
});

describeWith(['postgres'], 'PostgreSQL', () => {
  it('opens the released schema and its rows, and makes the same schema', async () => {
    const pool = poolFor((await startPostgres()).url);
    afterTest(() => pool.end());
    await pool.query(fixture('postgres.sql') + stored.postgres);
    const store = new PostgresStore(pool);
    await store.migrate();
    expect({
      completed: await store.get('completed'),
      renewedState: (await store.get('renewed'))?.state,
    }).toEqual({ completed: COMPLETED, renewedState: 'running' });
    expect(
      await (await startContext({ module: { store } })).service.execute('key', () => 'works'),
    ).toBe('works');
    expect(readFileSync('postgres.sql', 'utf8')).toBe(fixture('postgres.sql'));
  });
});

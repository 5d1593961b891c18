// What released versions have stored in each database. The scenarios are in test/formats.
import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, expect, it } from '@jest/globals';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import { describeFrozenFollowUps } from '../formats/follow-ups/suite.js';
import { DynamoDb, Mongo, Mysql, Postgres, Redis } from '../formats/frozen/databases.js';
import type { Database } from '../formats/frozen/fixture.js';
import { describeFrozen, describeFrozenSchema } from '../formats/frozen/suite.js';
import { claim, COMPLETED, stored } from '../formats/golden.js';
import { fixture } from '../formats/released.js';
import { startContext } from '../support/apps.js';
import { MONGOD } from '../support/servers/mongodb.js';
import { MARIADB, MYSQL } from '../support/servers/mysql.js';
import { describeWith } from '../support/tools.js';

function started<T extends Database>(database: T) {
  beforeAll(() => database.start?.(), 90_000);
  afterAll(() => database.stop?.());
  return database;
}

describeWith(['redis-server'], 'Redis', () => {
  const database = started(new Redis());
  describeFrozen(database);

  it('has the same values under the same keys', async () => {
    const { client } = database;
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
  const database = started(new Postgres());
  describeFrozen(database);
  describeFrozenSchema(database);
  describeFrozenFollowUps(database);

  it('opens the released schema and its rows, and makes the same schema', async () => {
    const { pool } = database;
    await database.create({});
    await pool.query(fixture('postgres.sql') + stored.postgres);
    const store = new PostgresStore(pool);
    await store.migrate();
    expect({
      completed: await store.get('completed'),
      renewedState: (await store.get('renewed'))?.state,
    }).toEqual({ completed: COMPLETED, renewedState: 'running' });
    const { service } = await startContext({ module: { store } });
    expect(await service.execute('key', () => 'works', { process: 'pay' })).toBe('works');
    expect(readFileSync('postgres.sql', 'utf8')).toContain(fixture('postgres.sql'));
  });
});

for (const [name, programs, database] of [
  ['MySQL', [MYSQL], new Mysql(MYSQL)],
  ['MariaDB', [MARIADB], new Mysql(MARIADB)],
  ['MongoDB', [MONGOD], new Mongo()],
  ['DynamoDB', [], new DynamoDb()],
] as const) {
  describeWith([...programs], name, () => {
    describeFrozen(started(database));
    describeFrozenSchema(database);
    if (name !== 'DynamoDB') describeFrozenFollowUps(database);
  });
}

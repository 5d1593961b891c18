import { beforeAll } from '@jest/globals';
import { Redis } from 'ioredis';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { keepsTheContract } from '../support/store-contract.js';
import { at, storeOn } from '../support/redis-app.js';
import { startPgBouncer, startPostgres } from '../support/servers/postgres.js';
import { startRedis } from '../support/servers/redis.js';
import { poolFor } from '../support/stores.js';
import { afterTest, describeWith } from '../support/tools.js';

// Debian's own Redis is in ioredis.spec.ts.
for (const name of ['redis-6.2', 'redis-8', 'valkey-9']) {
  const binary = `.tools/${name}/bin/redis-server`;
  describeWith([binary], name, () => {
    let server;
    beforeAll(async () => void (server = await startRedis([], binary)));
    keepsTheContract('ioredis', () => storeOn(new Redis(at(server))));
  });
}

describeWith(['postgres', 'pgbouncer'], 'PostgreSQL', () => {
  let database, bouncer;
  beforeAll(async () => void (bouncer = await startPgBouncer((database = await startPostgres()))));

  const connect = async (url, options) => {
    const pool = poolFor(url, options);
    afterTest(() => pool.end());
    const store = new PostgresStore(pool);
    await store.migrate();
    return store;
  };
  keepsTheContract('a pool of ten', () => connect(database.url, {}));
  keepsTheContract('a pool of two', () => connect(database.url, { max: 2 }));
  keepsTheContract('PgBouncer in transaction mode', () => connect(bouncer.url, {}));
  keepsTheContract('a serializable default', () =>
    connect(database.url, { options: '-c default_transaction_isolation=serializable' }),
  );
});

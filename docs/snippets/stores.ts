import { Redis } from 'ioredis';
import { IdempotencyModule } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import { Pool } from 'pg';

declare const url: string;

// #region redis
IdempotencyModule.forRoot({ store: new RedisStore(new Redis(url), { prefix: 'orders:' }) });
// #endregion

// #region postgres
IdempotencyModule.forRootAsync({
  inject: [Pool],
  useFactory: async (pool: Pool) => {
    const store = new PostgresStore(pool);
    await store.migrate();
    return { store };
  },
});
// #endregion

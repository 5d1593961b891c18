import { Redis } from 'ioredis';
import { IdempotencyModule } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';

declare const url: string;

// #region redis
IdempotencyModule.forRoot({ store: new RedisStore(new Redis(url), { prefix: 'orders:' }) });
// #endregion

// #region postgres
IdempotencyModule.forRootAsync({
  useFactory: async () => {
    const store = new PostgresStore(url);
    await store.migrate();
    return { store };
  },
});
// #endregion

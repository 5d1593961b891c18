import { Redis } from 'ioredis';
import { allowedKeyHeaders, any, IdempotencyModule, maxTtl, minTtl } from 'nestjs-idempotency';
import { RedisStore } from 'nestjs-idempotency/redis';

// #region async
IdempotencyModule.forRootAsync({
  inject: [Redis], // your own provider: export it from a global module, or list that in `imports`
  useFactory: (redis: Redis) => ({ store: new RedisStore(redis, { prefix: 'orders:' }) }),
});
// #endregion

// #region validators
IdempotencyModule.forRoot({
  validators: [
    minTtl('1h'),
    allowedKeyHeaders('Idempotency-Key'),
    any(maxTtl('24h'), ({ encryption }) => encryption !== false).withMessage(
      'Encrypt what is kept for longer than a day.',
    ),
    ({ onStoreError }) => onStoreError === 'reject' || 'Payments never run unprotected.',
  ],
});
// #endregion

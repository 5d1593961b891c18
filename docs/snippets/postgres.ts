import type { DynamicModule } from '@nestjs/common';
import { IdempotencyModule } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';

export const idempotencyOn = (url: string): DynamicModule =>
  IdempotencyModule.forRootAsync({
    useFactory: async () => {
      const store = new PostgresStore(url);
      await store.migrate();
      return { store };
    },
  });

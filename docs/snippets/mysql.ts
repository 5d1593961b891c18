import type { DynamicModule } from '@nestjs/common';
import type { PoolConnection } from 'mysql2/promise';
import { IdempotencyModule, type Attempt, type IdempotencyService } from 'nestjs-idempotency';
import { MysqlStore } from 'nestjs-idempotency/mysql';

export const idempotencyOn = (url: string): DynamicModule =>
  IdempotencyModule.forRootAsync({
    useFactory: async () => {
      const store = new MysqlStore(url);
      await store.migrate();
      return { store };
    },
  });

export const book = (idempotency: IdempotencyService, order: string): Promise<string> =>
  idempotency.execute(
    order,
    async ({ tx }: Attempt<PoolConnection>) => {
      await tx.query('INSERT INTO bookings (reference) VALUES (?)', [order]);
      return 'booked';
    },
    { process: 'book', transactional: true },
  );

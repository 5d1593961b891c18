import type { DynamicModule } from '@nestjs/common';
import type { MongoClient } from 'mongodb';
import type { Connection } from 'mongoose';
import { IdempotencyModule, type IdempotencyOptions } from 'nestjs-idempotency';
import { MongoStore } from 'nestjs-idempotency/mongodb';

export function withDriver(client: MongoClient): DynamicModule {
  // #region driver
  return IdempotencyModule.forRootAsync({
    useFactory: async () => {
      const store = new MongoStore(client.db());
      await store.migrate();
      return { store };
    },
  });
  // #endregion
}

// #region mongoose
export async function withMongoose(connection: Connection): Promise<IdempotencyOptions> {
  const store = new MongoStore(connection.db);
  await store.migrate();
  return {
    store,
    transactions: {
      run: (work) =>
        connection.transaction(work, {
          readPreference: 'primary',
          writeConcern: { w: 'majority' },
        }),
    },
  };
}
// #endregion

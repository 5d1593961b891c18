import type { MikroORM } from '@mikro-orm/mongodb';
import type { DynamicModule } from '@nestjs/common';
import type { MongoClient } from 'mongodb';
import type { Connection } from 'mongoose';
import { IdempotencyModule, type Attempt, type IdempotencyOptions } from 'nestjs-idempotency';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import type { DataSource } from 'typeorm';

export function withDriver(client: MongoClient): DynamicModule {
  return IdempotencyModule.forRootAsync({
    useFactory: async () => {
      const store = new MongoStore(client.db());
      await store.migrate();
      return { store };
    },
  });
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

/** Do not add a retry loop to `run`: a rollback does not undo changes to the request's entities. */
export async function withMikroOrm({ em }: MikroORM): Promise<IdempotencyOptions> {
  const store = new MongoStore(em.getConnection().getDb());
  await store.migrate();
  return {
    store,
    transactions: {
      run: (work) =>
        em.transactional(work, { readPreference: 'primary', writeConcern: { w: 'majority' } }),
      current: () => (em.isInTransaction() ? em.getContext() : undefined),
    },
  };
}

export async function withTypeOrm(db: DataSource): Promise<IdempotencyOptions> {
  const client = db.mongoManager.mongoQueryRunner.databaseConnection;
  const store = new MongoStore(client.db(db.driver.database));
  await store.migrate();
  return { store }; // with no transactions.run, attempt.tx is a session
}

/** Use a method that takes a session. `save()` takes none, so it writes outside the transaction. */
export function pay(db: DataSource, payment: object, { tx }: Attempt) {
  // TypeORM has its own copy of the driver's types, which the driver's session does not match.
  return db.getMongoRepository('Payment').insertOne(payment, { session: tx as never });
}

import { IdempotencyModule } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { DataSource } from 'typeorm';

export const idempotencyModule = IdempotencyModule.forRootAsync({
  inject: [DataSource],
  useFactory: async (db: DataSource) => {
    const store = new PostgresStore(process.env.DATABASE_URL);
    await store.migrate(); // creates the library's own tables
    return { store, transactions: { run: (work) => db.transaction(work) } };
  },
});

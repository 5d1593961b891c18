import { IdempotencyModule } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';

// Import this in place of IdempotencyModule.forRoot().
export const idempotencyModule = IdempotencyModule.forRootAsync({
  useFactory: async () => {
    const store = new PostgresStore(process.env.DATABASE_URL);
    await store.migrate(); // creates the library's own tables
    return { store };
  },
});

import { Module } from '@nestjs/common';
import { IdempotencyModule } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';

@Module({
  imports: [
    IdempotencyModule.forRootAsync({
      useFactory: async () => {
        const store = new PostgresStore(process.env.DATABASE_URL);
        await store.migrate(); // creates the library's own tables
        return { store };
      },
    }),
  ],
})
export class AppModule {}

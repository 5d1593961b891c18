import { Body, Controller, Module, Post } from '@nestjs/common';
import { CurrentAttempt, IdempotencyModule, Idempotent, type Attempt } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import type { PoolClient } from 'pg';

@Controller('orders')
class OrdersController {
  // Needs: CREATE TABLE orders (id serial PRIMARY KEY, item text NOT NULL)
  @Post()
  @Idempotent({ required: true, transactional: true })
  async create(@Body('item') item: string, @CurrentAttempt() { tx }: Attempt<PoolClient>) {
    const sql = 'INSERT INTO orders (item) VALUES ($1) RETURNING id, item';
    const { rows } = await tx.query<{ id: number; item: string }>(sql, [item]);
    return rows[0]; // this row and the key commit together, or neither does
  }
}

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
  controllers: [OrdersController],
})
export class AppModule {}

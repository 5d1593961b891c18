import { Module } from '@nestjs/common';
import { IdempotencyModule, type CallContext } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { OrdersController } from './orders.controller.js';
import type { SignedIn } from './sign-in.guard.js';

function tenantOf(context?: CallContext) {
  if (context?.getType() !== 'http') return undefined;
  return context.switchToHttp().getRequest<Partial<SignedIn>>().user?.tenant;
}

@Module({
  imports: [
    IdempotencyModule.forRootAsync({
      useFactory: async () => {
        const store = new PostgresStore(process.env.DATABASE_URL);
        await store.migrate(); // creates the library's own tables
        return { store, tenant: tenantOf };
      },
    }),
  ],
  controllers: [OrdersController],
})
export class AppModule {}

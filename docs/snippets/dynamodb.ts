import type { DynamoDBClient } from '@aws-sdk/client-dynamodb';
import type { DynamicModule } from '@nestjs/common';
import { IdempotencyModule } from 'nestjs-idempotency';
import { DynamoDbStore } from 'nestjs-idempotency/dynamodb';

export function idempotencyOn(client: DynamoDBClient): DynamicModule {
  return IdempotencyModule.forRootAsync({
    useFactory: async () => {
      const store = new DynamoDbStore(client, { table: 'orders-idempotency' });
      await store.migrate();
      return { store };
    },
  });
}

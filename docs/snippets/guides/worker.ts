import { createIdempotency, type Attempt } from 'nestjs-idempotency/core';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import type { PoolClient } from 'pg';

const store = new PostgresStore(process.env.DATABASE_URL);
await store.migrate(); // creates the library's own tables
export const idempotency = createIdempotency({ store });

export function ship(orderId: string): Promise<void> {
  const work = async ({ tx }: Attempt<PoolClient>) => {
    await tx.query('INSERT INTO shipments (order_id) VALUES ($1)', [orderId]);
  };
  return idempotency.execute(orderId, work, { process: 'ship', transactional: true });
}

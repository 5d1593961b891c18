import type { TransactionHost } from '@nestjs-cls/transactional';
import type { IdempotencyOptions } from 'nestjs-idempotency';
import type { DataSource, EntityManager } from 'typeorm';

export const withNamedConnection = (orders: TransactionHost): IdempotencyOptions => ({
  transactions: { run: (work) => orders.withTransaction(() => work(orders.tx)) },
});

// #region interceptor
// Your interceptor opens the transaction, and puts its manager at `request.manager`.
export const withInterceptor = (db: DataSource): IdempotencyOptions => ({
  transactions: {
    run: (work) => db.transaction(work),
    current: (context) =>
      context?.getType() === 'http'
        ? context.switchToHttp().getRequest<{ manager?: EntityManager }>().manager
        : undefined,
  },
});
// #endregion

import type { TransactionHost } from '@nestjs-cls/transactional';
import type { IdempotencyOptions } from 'nestjs-idempotency';
import type { DataSource, EntityManager } from 'typeorm';
import { runInTransaction } from 'typeorm-transactional';

// #region nestjs-cls
export const withNestjsCls = (host: TransactionHost): IdempotencyOptions => ({
  transactions: {
    run: (work) => host.withTransaction(() => work(host.tx)),
    current: () => (host.isTransactionActive() ? host.tx : undefined),
  },
});
// #endregion

// #region typeorm-transactional
export const withTypeOrmTransactional = (db: DataSource): IdempotencyOptions => ({
  transactions: {
    run: (work) => runInTransaction(() => work(db.manager)),
    current: () => (db.manager.queryRunner ? db.manager : undefined),
  },
});
// #endregion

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

import type { DynamicModule } from '@nestjs/common';
import type { IdempotencyOptions } from 'nestjs-idempotency';
import type { DataSource, EntityManager } from 'typeorm';
import {
  addTransactionalDataSource,
  initializeTransactionalContext,
  runInTransaction,
  StorageDriver,
  Transactional,
} from 'typeorm-transactional';
import { withNestjsCls, withTypeOrmTransactional } from '../../../docs/snippets/ambient.js';
import { letCommonJsRequireNest } from '../common-js.js';

/** A library that keeps the open transaction in async context, so that no code passes it on. */
export interface Ambient {
  imports: DynamicModule[];
  /** The module's options, as the manual gives them. */
  options: IdempotencyOptions;
  Transactional(): MethodDecorator;
  transaction(work: () => Promise<unknown>): Promise<unknown>;
  /** What the app writes with: the open transaction's manager, or else the root one. */
  manager(): EntityManager;
}

export async function nestjsCls(db: DataSource): Promise<Ambient> {
  await letCommonJsRequireNest();
  const { ClsModule } = await import('nestjs-cls');
  const cls = await import('@nestjs-cls/transactional');
  const { TransactionalAdapterTypeOrm } = await import('@nestjs-cls/transactional-adapter-typeorm');

  const providers = [{ provide: 'db', useValue: db }];
  const plugin = new cls.ClsPluginTransactional({
    imports: [{ module: class DatabaseModule {}, providers, exports: providers }],
    adapter: new TransactionalAdapterTypeOrm({ dataSourceToken: 'db' }),
  });
  // Each app makes a host of its own, after the module's options have been given.
  const host = () => cls.TransactionHost.getInstance();
  const setUp = () => withNestjsCls(host()).transactions!;
  return {
    imports: [ClsModule.forRoot({ global: true, plugins: [plugin] })],
    options: {
      transactions: { run: (work) => setUp().run!(work), current: () => setUp().current!() },
    },
    Transactional: cls.Transactional,
    transaction: (work) => host().withTransaction(work),
    manager: () => host().tx,
  };
}

export async function typeOrmTransactional(db: DataSource): Promise<Ambient> {
  initializeTransactionalContext({ storageDriver: StorageDriver.ASYNC_LOCAL_STORAGE });
  addTransactionalDataSource(db);
  return {
    imports: [],
    options: withTypeOrmTransactional(db),
    Transactional,
    transaction: runInTransaction,
    manager: () => db.manager,
  };
}

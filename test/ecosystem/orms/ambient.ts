import type { DynamicModule } from '@nestjs/common';
import type { DataSource, EntityManager } from 'typeorm';
import {
  addTransactionalDataSource,
  deleteDataSourceByName,
  initializeTransactionalContext,
  Propagation,
  runInTransaction,
  StorageDriver,
  Transactional,
} from 'typeorm-transactional';
import { letCommonJsRequireNest } from '../common-js.js';

export interface Opening {
  propagation?: 'NESTED' | 'REQUIRES_NEW';
  isolationLevel?: 'REPEATABLE READ' | 'SERIALIZABLE';
}

/** A library that keeps the open transaction in async context, so that no code passes it on. */
export interface Ambient {
  imports: DynamicModule[];
  Transactional(): MethodDecorator;
  transaction(work: () => Promise<unknown>, opening?: Opening): Promise<unknown>;
  /** What the app writes with: the open transaction's manager, or else the root one. */
  manager(): EntityManager;
  uninstall(): void;
}

/** nestjs-cls with one connection for each of the plugin's options. */
export async function clsWith(...connections) {
  await letCommonJsRequireNest();
  const { ClsModule } = await import('nestjs-cls');
  const cls = await import('@nestjs-cls/transactional');
  const plugins = connections.map((options) => new cls.ClsPluginTransactional(options));
  return {
    imports: [ClsModule.forRoot({ global: true, plugins })],
    Transactional: cls.Transactional,
    // Each app makes hosts of its own.
    host: (name?: string) => cls.TransactionHost.getInstance(name),
  };
}

export async function clsService() {
  await letCommonJsRequireNest();
  return (await import('nestjs-cls')).ClsServiceManager.getClsService();
}

export async function typeOrmConnection(db: DataSource, connectionName?: string) {
  await letCommonJsRequireNest();
  const { TransactionalAdapterTypeOrm } = await import('@nestjs-cls/transactional-adapter-typeorm');
  const providers = [{ provide: 'db', useValue: db }];
  return {
    connectionName,
    imports: [{ module: class DatabaseModule {}, providers, exports: providers }],
    adapter: new TransactionalAdapterTypeOrm({ dataSourceToken: 'db' }),
  };
}

export async function nestjsCls(db: DataSource): Promise<Ambient> {
  const { imports, Transactional, host } = await clsWith(await typeOrmConnection(db));
  return {
    imports,
    Transactional,
    transaction: (work, { propagation = 'REQUIRED', ...options } = {}) =>
      host().withTransaction(propagation as never, options as never, work),
    manager: () => host().tx,
    uninstall: () => undefined,
  };
}

/** The DataSource is no provider, as in an app that imports it from a file. */
export async function typeOrmTransactional(db: DataSource): Promise<Ambient> {
  initializeTransactionalContext({ storageDriver: StorageDriver.ASYNC_LOCAL_STORAGE });
  addTransactionalDataSource(db);
  return {
    imports: [],
    Transactional,
    transaction: (work, { propagation, isolationLevel } = {}) =>
      runInTransaction(work, {
        propagation: propagation && Propagation[propagation],
        isolationLevel: isolationLevel as never,
      }),
    manager: () => db.manager,
    uninstall: () => void deleteDataSourceByName('default'),
  };
}

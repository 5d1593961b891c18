// The sample's own payment handler, in TypeORM's transactions.
import type { Attempt } from 'nestjs-idempotency';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { DataSource, type EntityManager } from 'typeorm';
import type { FakeProvider } from '../../../sample/payments/fake-provider.js';
import { Receipt } from '../../../sample/payments/ledger.js';
import { PaymentsController } from '../../../sample/payments/payments.controller.js';
import { until } from '../../support/servers/process.js';
import type { AppSettings, Client } from '../workloads.js';

export async function connect({ storeUrl, appUrl, providerUrl }: AppSettings): Promise<Client> {
  const type = appUrl.startsWith('mysql:') ? 'mysql' : 'postgres';
  // An instance may start in the middle of an outage.
  const database = await until(
    'the database',
    () => new DataSource({ type, url: appUrl, entities: [Receipt] }).initialize(),
    60_000,
  );
  const payments = new PaymentsController({ url: providerUrl } as FakeProvider);
  return {
    store: type === 'mysql' ? new MysqlStore(storeUrl) : new PostgresStore(storeUrl),
    transaction: (work) => database.transaction(work),
    // Called by hand, a route's method is only its body.
    pay: (payment, attempt) => payments.pay(payment, attempt as Attempt<EntityManager>),
  };
}

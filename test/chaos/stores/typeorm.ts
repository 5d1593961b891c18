// The sample's own checkout, in TypeORM's transactions.
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { DataSource } from 'typeorm';
import { CheckoutController } from '../../../sample/payments/checkout.controller.js';
import { Order, Stock } from '../../../sample/payments/tables.js';
import { until } from '../../support/servers/process.js';
import type { AppSettings, Client } from '../workloads.js';

export async function connect({ storeUrl, appUrl }: AppSettings): Promise<Client> {
  const type = appUrl.startsWith('mysql:') ? 'mysql' : 'postgres';
  // An instance may start in the middle of an outage.
  const database = await until(
    'the database',
    () => new DataSource({ type, url: appUrl, entities: [Order, Stock] }).initialize(),
    60_000,
  );
  return {
    store: type === 'mysql' ? new MysqlStore(storeUrl) : new PostgresStore(storeUrl),
    transaction: (work) => database.transaction(work),
    // Called by hand, a route's method is only its body.
    openShop: (provider, queue) => new CheckoutController(provider, queue),
  };
}

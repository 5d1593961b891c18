import type * as PostgresEntry from 'nestjs-idempotency/postgres';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { FakeProvider } from '../../../sample/payments/fake-provider.js';
import { openLedger } from '../../../sample/payments/ledger.js';
import type { Exchange } from '../history.js';
import { settled } from '../payments/campaign.js';
import { byReference, examine } from '../payments/checker.js';
import { postgres, query } from '../payments/postgres.js';
import { importFirstRelease } from './first-release.js';
import { Link } from './link.js';
import type { Result } from './settings.js';
import type { Audit, Stage } from './stage.js';

export async function postgresStage(): Promise<Stage> {
  const server = await postgres.start();
  await createTables(server.url);
  const link = await Link.open(server.port);
  const storeUrls = link.proxies.map(
    ({ port }) => Object.assign(new URL(server.url), { port }).href,
  );
  const provider = Object.assign(new FakeProvider(), { latency: 5 });
  await provider.onModuleInit();

  return {
    server,
    link,
    settings: { store: 'postgres', storeUrls, providerUrl: provider.url },
    bandwidth: 250_000,
    clients: 18,
    pace: 100,
    strictShare: 0,
    // Each of its backends leads a process group of its own, so no one signal stops them all.
    freeze: (during) => link.frozen(during),
    // What a managed PostgreSQL does when its disk is nearly full.
    async setFull(isFull) {
      await query(server.url, `ALTER SYSTEM SET default_transaction_read_only = ${isFull}`);
      return query(server.url, 'SELECT pg_reload_conf()');
    },
    isCommit: (request) => postgres.isCommit(request),
    audit: () => audit(server.url, provider),
    close() {
      link.close();
      provider.onApplicationShutdown();
    },
  };
}

/** As in a deploy: the first release has made the tables, and the current one upgrades them. */
async function createTables(url: string): Promise<void> {
  const first = await importFirstRelease<typeof PostgresEntry>('lib/stores/postgres/index');
  const pool = new pg.Pool({ connectionString: url });
  await new first.PostgresStore(pool).migrate();
  await new PostgresStore(pool).migrate();
  await pool.end();
  await (await openLedger(url)).destroy();
}

async function audit(url: string, provider: FakeProvider): Promise<Audit> {
  const leftOpen = await settled(() => postgres.countOpenTransactions(url));
  const rows = byReference(await postgres.readLedger(url));
  const charges = byReference([...provider.charges.values()]);
  const withReceipt = (exchange: Exchange): Exchange => ({
    ...exchange,
    body: exchange.body && JSON.stringify((JSON.parse(exchange.body) as Result).receipt),
  });
  return {
    leftOpen,
    examine: ({ id, isStrict, exchanges }) =>
      examine(
        { id, isStrict, exchanges: exchanges.map(withReceipt) },
        rows.get(id) ?? [],
        charges.get(id) ?? [],
      ),
  };
}

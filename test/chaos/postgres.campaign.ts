import { setTimeout as sleep } from 'node:timers/promises';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { FakeProvider } from '../../sample/payments/fake-provider.js';
import { createLedger, type Receipt } from '../../sample/payments/ledger.js';
import { startPostgres } from '../support/servers/postgres.js';
import type { Operation } from './history.js';
import type { Plan } from './redis.campaign.js';
import { Rig } from './rig.js';

/** Returns how many payments went wrong. `isNaive` leaves out `step`, `deriveKey` and `completeIn`. */
export async function postgresCampaign(
  { seed, faults, size }: Plan,
  isNaive: boolean,
): Promise<number> {
  const database = await startPostgres([]);
  const pool = new pg.Pool({ connectionString: database.url }).on('error', () => undefined);
  const provider = new FakeProvider();
  await Promise.all([
    new PostgresStore(pool).migrate(),
    createLedger(pool),
    provider.onModuleInit(),
  ]);
  const rig = await Rig.start({
    seed,
    lease: 1000,
    storeTimeout: 1000,
    postgres: database.url,
    provider: provider.url,
    isNaive,
  });

  const payments: Promise<void>[] = [];
  const pay = async (count: number) => {
    while (rig.operations.length < count) {
      const operation: Operation = {
        id: `payment-${rig.operations.length}`,
        isStrict: false,
        exchanges: [],
      };
      rig.operations.push(operation);
      payments.push(
        rig.perform(operation, {
          path: '/payments',
          key: operation.id,
          body: { reference: operation.id, amount: 100 },
        }),
      );
      await sleep(15);
    }
  };

  const processFaults = Object.entries(rig.processFaults);
  const schedule = Array.from(
    { length: faults },
    (_, index) => processFaults[index % processFaults.length],
  );
  schedule.splice(Math.floor(faults / 2), 0, [
    'database crash and restart',
    () => database.stop().then(() => database.start()),
  ]);
  // Each fault strikes in the middle of its share of the payments.
  for (const [index, fault] of schedule.entries()) {
    await Promise.all([
      pay(Math.round((size * (index + 1)) / schedule.length)),
      rig.inject(...fault),
    ]);
  }
  await Promise.all(payments);
  rig.close();

  const { rows } = await pool.query<Receipt>('SELECT * FROM ledger');
  await pool.end();
  provider.onApplicationShutdown();
  const [entries, charges] = [byReference(rows), byReference([...provider.charges.values()])];
  const count = (isSo: (operation: Operation) => boolean) => rig.operations.filter(isSo).length;
  const hasReceipt = ({ id, exchanges }: Operation) => {
    const receipts = new Set(exchanges.flatMap(({ body }) => body ?? []));
    return (
      receipts.size === 1 &&
      (entries.get(id) ?? []).some(
        (entry) =>
          receipts.has(JSON.stringify(entry)) &&
          charges.get(id)?.some((made) => made.id === entry.charge),
      )
    );
  };
  const wrong = {
    'with no ledger row': count(({ id }) => !entries.has(id)),
    'with more than one ledger row': count(({ id }) => (entries.get(id)?.length ?? 0) > 1),
    'with no charge': count(({ id }) => !charges.has(id)),
    'with more than one charge': count(({ id }) => (charges.get(id)?.length ?? 0) > 1),
    'without their one receipt': count((operation) => !hasReceipt(operation)),
    'with a request that hung': count(({ exchanges }) =>
      exchanges.some(({ outcome }) => outcome === 'hung'),
    ),
  };

  const injected = Object.fromEntries(
    rig.faults.map(({ name }) => [name, rig.faults.filter((fault) => fault.name === name).length]),
  );
  console.table({ ...injected, requests: rig.requests, payments: rig.operations.length, ...wrong });
  const duplicates = Math.min(
    wrong['with more than one ledger row'],
    wrong['with more than one charge'],
  );
  return isNaive ? duplicates : Object.values(wrong).reduce((total, each) => total + each);
}

function byReference<T extends { reference: string }>(items: T[]): Map<string, T[]> {
  const groups = new Map<string, T[]>();
  for (const item of items) {
    groups.set(item.reference, [...(groups.get(item.reference) ?? []), item]);
  }
  return groups;
}

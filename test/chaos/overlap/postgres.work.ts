import { setTimeout as sleep } from 'node:timers/promises';
import type { Attempt } from 'nestjs-idempotency';
import type * as PostgresEntry from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { charge, type Charge } from '../../../sample/payments/fake-provider.js';
import { chance } from '../../support/random.js';
import { importFirstRelease } from './first-release.js';
import type { Release, Result } from './settings.js';
import type { Work } from './work.js';

/** The first release's sample, which writes the same table as today's and needs no ORM. */
interface Ledger {
  addToLedger(tx: unknown, charge: Charge): Promise<object>;
  inTransaction<T>(pool: pg.Pool, work: (tx: pg.PoolClient) => Promise<T>): Promise<T>;
}

/** The effects are a charge and a ledger row. A control writes the row in a transaction that the library does not know of. */
export async function postgresWork(
  release: Release,
  url: string,
  providerUrl: string,
  isControl: boolean,
): Promise<Work> {
  const ledger = await importFirstRelease<Ledger>('sample/payments/ledger');
  const { PostgresStore } = await (release === 'first'
    ? importFirstRelease<typeof PostgresEntry>('lib/stores/postgres/index')
    : import('nestjs-idempotency/postgres'));

  const pay = ({ operation }: Result, attempt: Attempt) =>
    attempt.step('charge', () =>
      charge(providerUrl, { reference: operation, amount: 100 }, attempt.deriveKey('charge')),
    );
  const book = async (tx: unknown, charged: Charge, result: Result): Promise<Result> => {
    const receipt = await ledger.addToLedger(tx, charged);
    await sleep(chance(result.operation, 'after') * 10);
    return { ...result, receipt };
  };

  if (release === 'current' && !isControl) {
    return {
      store: new PostgresStore(url),
      options: { transactional: true },
      perform: async (result, attempt) => book(attempt.tx, await pay(result, attempt), result),
    };
  }

  const pool = new pg.Pool({ connectionString: url }).on('error', () => undefined);
  return {
    store: new PostgresStore(pool),
    options: {},
    async perform(result, attempt) {
      const charged = await pay(result, attempt);
      return ledger.inTransaction(pool, async (tx) => {
        const booked = await book(tx, charged, result);
        if (release === 'first') await attempt.completeIn(tx, booked);
        return booked;
      });
    },
  };
}

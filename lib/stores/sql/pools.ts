import { settlesWithin } from '../../time.js';
import { Semaphore } from 'async-mutex';

/** Where connections come from. Transactions must never take those that claims and renewals need. */
export interface SqlPools<Pool> {
  forStore(): Pool | Promise<Pool>;
  forTransaction<T>(use: (pool: Pool) => Promise<T>): Promise<T>;
  close(): void | Promise<void>;
}

const STORE_CONNECTIONS = 5;
const TRANSACTION_CONNECTIONS = 10;
const CLOSE_WAIT = 1000;

/** The app's pool stays open, and transactions leave one of its connections free. */
export function sharePool<Pool>(pool: Pool, size: number): SqlPools<Pool> {
  const turns = new Semaphore(Math.max(1, size - 1));
  return {
    forStore: () => pool,
    forTransaction: (use) => turns.runExclusive(() => use(pool)),
    close: () => undefined,
  };
}

/** Two pools, each opened when it is first needed. */
export function openPools<Pool extends { end(): Promise<void> }>(
  open: (size: number, purpose: 'store' | 'transactions') => Promise<Pool>,
): SqlPools<Pool> {
  let pools: { store?: Promise<Pool>; transactions?: Promise<Pool> } = {};
  return {
    forStore: () => (pools.store ??= open(STORE_CONNECTIONS, 'store')),
    forTransaction: async (use) =>
      use(await (pools.transactions ??= open(TRANSACTION_CONNECTIONS, 'transactions'))),
    async close(): Promise<void> {
      const ended = Object.values(pools).map(async (pool) => (await pool).end());
      pools = {};
      // `end()` waits for every connection that is in use, and a hung one must not hold up the shutdown.
      await settlesWithin(Promise.all(ended), CLOSE_WAIT);
    },
  };
}

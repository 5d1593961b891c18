import { transactOn } from '../sql/transaction.js';
import type { PostgresPool } from './pools.js';

type Client = Awaited<ReturnType<PostgresPool['connect']>>;

/** Runs `work` between `begin` and COMMIT. If `signal` aborts, the connection is closed, which rolls back. */
export async function inTransaction<T>(
  pool: PostgresPool,
  begin: string,
  work: (client: Client) => Promise<T>,
  signal?: AbortSignal,
): Promise<T> {
  const client = await pool.connect();
  const giveBack = (isBroken: boolean): void => client.release(isBroken);
  return transactOn({ client, giveBack }, begin, work, signal);
}

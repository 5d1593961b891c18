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
  // A lost connection also fails the next query, and without a listener it would end the process.
  const ignore = (): void => undefined;
  client.on('error', ignore);
  let isReleased = false;
  const release = (isBroken: boolean): void => {
    if (isReleased) return;
    isReleased = true;
    client.release(isBroken);
    if (!isBroken) client.off('error', ignore);
  };
  const destroy = (): void => release(true);
  signal?.addEventListener('abort', destroy);
  try {
    await client.query(begin);
    const result = await work(client);
    await client.query('COMMIT');
    return result;
  } catch (error) {
    await client.query('ROLLBACK').catch(destroy);
    throw error;
  } finally {
    signal?.removeEventListener('abort', destroy);
    release(false);
  }
}

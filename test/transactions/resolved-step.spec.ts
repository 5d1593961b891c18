import { expect, it, jest } from '@jest/globals';
import { startContext } from '../support/apps.js';
import { startPostgres } from '../support/servers/postgres.js';
import { inTransaction, migratedStore, poolFor } from '../support/stores.js';
import { afterTest, describeWith, failureOf } from '../support/tools.js';
import { never, PAY } from '../on-call/support.js';

describeWith(['postgres'], 'a transactional step', () => {
  it('does not commit if its key was resolved while its process stood still', async () => {
    const pool = poolFor((await startPostgres()).url);
    afterTest(() => pool.end());
    await pool.query('CREATE TABLE ledger (amount int)');
    const store = await migratedStore(pool);
    const transactions = { run: (work) => inTransaction(pool, work) };
    const { service } = await startContext({ module: { store, transactions } });
    const book = async (tx) => {
      await tx.query('INSERT INTO ledger VALUES (1)');
      // What a pause leaves: the lease has lapsed, and none of its timers has fired.
      await pool.query(`UPDATE "${store.info.prefix}" SET lease_end = now() WHERE record IS NULL`);
      await service.resolve('key', { value: 'by hand' }, PAY);
      const clock = jest.spyOn(performance, 'now').mockReturnValue(performance.now() + 60_000);
      afterTest(() => clock.mockRestore());
    };
    const work = (attempt) => attempt.step('book', book, { transactional: true });
    await failureOf(service.execute('key', work, PAY));
    expect({
      rows: (await pool.query('SELECT FROM ledger')).rowCount,
      retry: await service.execute('key', never, PAY),
    }).toEqual({ rows: 0, retry: 'by hand' });
  });
});

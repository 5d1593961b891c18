import { expect, it } from '@jest/globals';
import type { Attempt } from 'nestjs-idempotency';
import { POSTGRES } from '../support/databases/index.js';
import { startPostgresServer } from '../support/databases/postgres/server.js';
import { describeLibrary, useServer } from '../support/databases/suites.js';
import { afterTest, describeWith } from '../support/tools.js';
import {
  describeFailure,
  expectOnce,
  expectRolledBack,
  transactional,
} from './library-contract.js';

describeWith(POSTGRES.programs, 'what only PostgreSQL does to a transaction', () => {
  const server = useServer(startPostgresServer);

  describeLibrary<unknown>(POSTGRES.driver, server, (rig) => {
    it('frees the key after a serialization failure in the work', async () => {
      const { service } = await rig.startAppAt('REPEATABLE READ');
      const credit = 'UPDATE balances SET amount = amount + 1';
      const collide = async ({ tx }: Attempt) => {
        await rig.pay(tx);
        await server().pool.query(credit);
        await rig.client.execute(tx, credit);
      };
      expect(await describeFailure(service.run('key', collide, transactional))).toContain('40001');
      await expectRolledBack(rig, service);
    });

    it('frees the key after a serialization failure at COMMIT', async () => {
      const rival = await server().pool.connect();
      afterTest(() => rival.release());
      // Each transaction reads what the other writes, so the second to commit fails.
      await rival.query(`BEGIN ISOLATION LEVEL SERIALIZABLE;
          SELECT FROM effects; UPDATE balances SET amount = amount + 1`);
      let rivalsCommit;
      const rivalCommitsFirst = (work) => async (tx) => {
        const result = await work(tx);
        await (rivalsCommit ??= rival.query('COMMIT'));
        return result;
      };
      const { service } = await rig.startApp({
        transactions: {
          run: (work) => rig.client.transaction(rivalCommitsFirst(work), 'SERIALIZABLE'),
        },
      });
      const call = service.run(
        'key',
        async ({ tx }: Attempt) => {
          await rig.pay(tx);
          await rig.client.execute(tx, 'SELECT amount FROM balances');
        },
        transactional,
      );
      expect(await describeFailure(call)).toContain('40001');
      await expectRolledBack(rig, service);
    });

    it("finds the store's table after SET LOCAL search_path", async () => {
      const { service } = await rig.startApp();
      await expectOnce(rig, service, async (attempt: Attempt) => {
        await rig.pay(attempt.tx);
        await rig.client.execute(attempt.tx, 'SET LOCAL search_path = tenant');
        return attempt.step('book', () => 'receipt', { transactional: true });
      });
    });
  });
});

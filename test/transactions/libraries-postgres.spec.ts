import { randomUUID } from 'node:crypto';
import { inspect } from 'node:util';
import type { EntityManager } from '@mikro-orm/postgresql';
import { expect, it } from '@jest/globals';
import type { Attempt } from 'nestjs-idempotency';
import { POSTGRES } from '../support/databases/postgres/index.js';
import { Effect, mikroOrmLibrary } from '../support/databases/postgres/mikro-orm.js';
import { BREAK_AT_COMMIT, startPostgresServer } from '../support/databases/postgres/server.js';
import { describeLibrary, useServer } from '../support/databases/suites.js';
import { afterTest, describeWith, failureOf, logged } from '../support/tools.js';

const transactional = { transactional: true };

/** The failure, with the errors that a library wraps in it. */
const describeFailure = async (call: Promise<unknown>) =>
  inspect(await failureOf(call), { depth: 4 });

describeWith(POSTGRES.programs, 'what only PostgreSQL does to a transaction', () => {
  const server = useServer(startPostgresServer);

  for (const library of POSTGRES.libraries) {
    describeLibrary<unknown>(library, server, (rig) => {
      const pay = ({ tx }: Attempt) => rig.pay(tx);
      const payAnd =
        (statement: string) =>
        async ({ tx }: Attempt) => {
          await rig.pay(tx);
          await rig.client.execute(tx, statement);
          return 'receipt';
        };

      async function expectRolledBack(service) {
        expect({
          effects: await server().effects(),
          retry: await service.run('key', pay, transactional),
        }).toEqual({ effects: [], retry: { value: 'receipt', replayed: false } });
      }

      async function expectOnce(service, work) {
        expect({
          first: await service.run('key', work, transactional),
          retry: await service.run('key', work, transactional),
          effects: await server().effects(),
          errors: logged('error'),
        }).toEqual({
          first: { value: 'receipt', replayed: false },
          retry: { value: 'receipt', replayed: true },
          effects: ['payment'],
          errors: [],
        });
      }

      it('frees the key after a serialization failure in the work', async () => {
        const { service } = await rig.startAppAt('REPEATABLE READ');
        const credit = 'UPDATE balances SET amount = amount + 1';
        const collide = async ({ tx }: Attempt) => {
          await rig.pay(tx);
          await server().pool.query(credit);
          await rig.client.execute(tx, credit);
        };
        expect(await describeFailure(service.run('key', collide, transactional))).toContain(
          '40001',
        );
        await expectRolledBack(service);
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
        const call = service.run('key', payAnd('SELECT amount FROM balances'), transactional);
        expect(await describeFailure(call)).toContain('40001');
        await expectRolledBack(service);
      });

      it('frees the key when a deferred constraint fails at COMMIT', async () => {
        const { service } = await rig.startApp();
        const call = service.run('key', payAnd(BREAK_AT_COMMIT), transactional);
        expect(await describeFailure(call)).toContain('deferred_id_key');
        await expectRolledBack(service);
      });

      it('fails if the work swallows an error that aborted the transaction', async () => {
        const { service } = await rig.startApp();
        const swallow = (attempt) => payAnd('SELECT 1 / 0')(attempt).catch(() => 'receipt');
        await failureOf(service.run('key', swallow, transactional));
        await expectRolledBack(service);
      });

      it("finds the store's table after SET LOCAL search_path", async () => {
        const { service } = await rig.startApp();
        await expectOnce(service, async (attempt: Attempt) => {
          await payAnd('SET LOCAL search_path = tenant')(attempt);
          return attempt.step('book', () => 'receipt', { transactional: true });
        });
      });

      it('records in a table whose name holds placeholders and quotes', async () => {
        const table = `tenant.${randomUUID().slice(0, 8)} ? ?? \\? $1 $$ $a :b "c" 'd --`;
        const { service } = await rig.startApp({ store: await server().newStore({ table }) });
        await expectOnce(service, (attempt: Attempt) =>
          attempt.step('book', (tx) => rig.pay(tx), { transactional: true }),
        );
      });
    });
  }

  describeLibrary(mikroOrmLibrary, server, (rig) => {
    it('flushes entities that were only persisted, so that the record holds their ids', async () => {
      const { service } = await rig.startApp();
      const persist = ({ tx }: Attempt<EntityManager>) => {
        const effect = new Effect('payment');
        tx.persist(effect);
        return effect;
      };
      const options = { ...transactional, type: Effect };
      const first = await service.execute('key', persist, options);
      const retry = await service.execute('key', persist, options);
      const { rows } = await server().pool.query('SELECT id, name FROM effects');
      expect({ first: [{ ...first }], retry: [{ ...retry }] }).toEqual({
        first: rows,
        retry: rows,
      });
    });

    it('frees the key if an entity that was only persisted cannot be written', async () => {
      const { service } = await rig.startApp();
      const persist = ({ tx }: Attempt<EntityManager>) => void tx.persist(new Effect('\0'));
      await failureOf(service.run('key', persist, transactional));
      expect({ entry: await service.inspect('key'), effects: await server().effects() }).toEqual({
        entry: undefined,
        effects: [],
      });
    });
  });
});

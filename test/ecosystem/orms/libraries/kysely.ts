import { Kysely, PostgresDialect, sql, type Transaction } from 'kysely';
import { withKysely } from '../../../../docs/snippets/orms.js';
import { viaKysely } from '../../../../docs/snippets/transactions.js';
import { poolFor } from '../../../support/stores.js';
import type { Library } from '../../../support/databases/database.js';
import { checkedOutOf } from '../../../support/databases/postgres/pg.js';

interface Tables {
  effects: { name: string };
}

const LEVELS = {
  'READ COMMITTED': 'read committed',
  'REPEATABLE READ': 'repeatable read',
  SERIALIZABLE: 'serializable',
} as const;

export const kyselyLibrary: Library<Transaction<Tables>> = {
  name: 'Kysely',
  hasSavepoints: true,
  bridge: viaKysely,
  async connect(url, max) {
    const pool = poolFor(url, { max });
    const db = new Kysely<Tables>({ dialect: new PostgresDialect({ pool }) });
    return {
      options: withKysely(db),
      nonTransactions: { db },
      transaction(work, isolation) {
        const builder = db.transaction();
        return (isolation ? builder.setIsolationLevel(LEVELS[isolation]) : builder).execute(work);
      },
      // Kysely has `savepoint()` only on a transaction that is committed by hand.
      async savepoint(tx, work) {
        await sql`SAVEPOINT nested`.execute(tx);
        try {
          const result = await work(tx);
          await sql`RELEASE nested`.execute(tx);
          return result;
        } catch (error) {
          await sql`ROLLBACK TO nested`.execute(tx);
          throw error;
        }
      },
      insert: (tx, name) => tx.insertInto('effects').values({ name }).execute(),
      execute: (tx, statement) => sql.raw(statement).execute(tx),
      checkedOut: () => checkedOutOf(pool),
      close: () => pool.end(),
    };
  },
};

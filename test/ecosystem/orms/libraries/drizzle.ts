import { drizzle, type NodePgDatabase } from 'drizzle-orm/node-postgres';
import { pgTable, text } from 'drizzle-orm/pg-core';
import { withDrizzle } from '../../../../docs/snippets/orms.js';
import { viaDrizzle } from '../../../../docs/snippets/transactions.js';
import { poolFor } from '../../../support/stores.js';
import type { Library } from '../../../support/databases/database.js';
import { checkedOutOf } from '../../../support/databases/postgres/pg.js';

export type DrizzleTransaction = Parameters<Parameters<NodePgDatabase['transaction']>[0]>[0];

const effects = pgTable('effects', { name: text() });

const LEVELS = {
  'READ COMMITTED': 'read committed',
  'REPEATABLE READ': 'repeatable read',
  SERIALIZABLE: 'serializable',
} as const;

export const drizzleLibrary: Library<DrizzleTransaction> = {
  name: 'Drizzle',
  hasSavepoints: true,
  bridge: viaDrizzle,
  async connect(url, max) {
    const pool = poolFor(url, { max });
    const db = drizzle(pool);
    return {
      options: withDrizzle(db),
      nonTransactions: { db },
      transaction: (work, isolation) =>
        db.transaction(work, isolation && { isolationLevel: LEVELS[isolation] }),
      savepoint: (tx, work) => tx.transaction(work),
      insert: (tx, name) => tx.insert(effects).values({ name }),
      execute: (tx, statement) => tx.execute(statement),
      checkedOut: () => checkedOutOf(pool),
      close: () => pool.end(),
    };
  },
};

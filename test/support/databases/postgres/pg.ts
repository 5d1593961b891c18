import type pg from 'pg';
import { inTransaction } from '../../../../sample/payments/ledger.js';
import { poolFor } from '../../stores.js';
import type { Library } from '../database.js';

export const checkedOutOf = ({ totalCount, idleCount }: pg.Pool) => totalCount - idleCount;

export const pgLibrary: Library<pg.PoolClient> = {
  name: 'pg',
  hasSavepoints: true,
  async connect(url, max) {
    const pool = poolFor(url, { max });
    return {
      options: { transactions: { run: (work) => inTransaction(pool, work) } },
      nonTransactions: { pool },
      transaction: (work, isolation) =>
        inTransaction(pool, async (tx) => {
          if (isolation) await tx.query(`SET TRANSACTION ISOLATION LEVEL ${isolation}`);
          return work(tx);
        }),
      async savepoint(tx, work) {
        await tx.query('SAVEPOINT nested');
        try {
          const result = await work(tx);
          await tx.query('RELEASE nested');
          return result;
        } catch (error) {
          await tx.query('ROLLBACK TO nested');
          throw error;
        }
      },
      insert: (tx, name) => tx.query('INSERT INTO effects (name) VALUES ($1)', [name]),
      execute: (tx, statement) => tx.query(statement),
      checkedOut: () => checkedOutOf(pool),
      close: () => pool.end(),
    };
  },
};

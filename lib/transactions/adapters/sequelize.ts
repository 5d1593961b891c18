import type { Adapter } from './adapter.js';

interface Transaction {
  readonly sequelize: { query(sql: string, options: object): Promise<unknown> };
  commit(): unknown;
}

/** Sequelize's own placeholder is `$1` on every database. */
export const sequelize: Adapter<Transaction> = {
  recognizes: (tx) => tx.sequelize !== undefined && typeof tx.commit === 'function',
  execute(transaction, statement) {
    const sql = statement.text(
      (position) => `$${position}`,
      (part) => part.replace(/\B\$/g, '$$$$'),
    );
    return transaction.sequelize.query(sql, { bind: statement.values, transaction, type: 'RAW' });
  },
};

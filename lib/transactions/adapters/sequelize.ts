import type { Adapter } from './adapter.js';

interface Sequelize {
  query(sql: string, options: object): Promise<unknown>;
  getDialect(): string;
}

interface Transaction {
  readonly sequelize: Sequelize;
  readonly connection: unknown;
  commit(): unknown;
}

/**
 * Sequelize's own placeholder is `$1` on every database. Its root object is taken too, so that the
 * server can tell that no transaction is open.
 */
export const sequelize: Adapter<Transaction | Sequelize> = {
  recognizes: (tx: Partial<Transaction & Sequelize>) =>
    (tx.sequelize !== undefined && typeof tx.commit === 'function') ||
    typeof tx.getDialect === 'function',
  isTransaction: (tx) => 'commit' in tx,
  execute(tx, statement) {
    const sql = statement.text(
      (position) => `$${position}`,
      (part) => part.replace(/\B\$/g, '$$$$'),
    );
    const [root, transaction] = 'commit' in tx ? [tx.sequelize, tx] : [tx];
    return root.query(sql, {
      bind: statement.values,
      transaction,
      // As RAW, the mariadb dialect deletes a property of the rows, which connector 3 does not allow.
      type: sql.startsWith('SELECT') ? 'SELECT' : 'RAW',
      // `prependSearchPath` would send two statements, which take no parameters and run as a transaction.
      supportsSearchPath: false,
    });
  },
  clientOf: (tx) => 'commit' in tx && tx.connection,
};

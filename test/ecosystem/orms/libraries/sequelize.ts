import { DataTypes, Sequelize, Transaction } from 'sequelize';
import { withSequelize } from '../../../../docs/snippets/orms.js';
import type { Library } from '../../../support/databases/database.js';

const LEVELS = {
  'READ COMMITTED': Transaction.ISOLATION_LEVELS.READ_COMMITTED,
  'REPEATABLE READ': Transaction.ISOLATION_LEVELS.REPEATABLE_READ,
  SERIALIZABLE: Transaction.ISOLATION_LEVELS.SERIALIZABLE,
};

export const sequelizeLibrary: Library<Transaction> = {
  name: 'Sequelize',
  hasSavepoints: true,
  async connect(url, max) {
    const sequelize = new Sequelize(url, { logging: false, pool: { max } });
    const Effect = sequelize.define('effect', { name: DataTypes.TEXT }, { timestamps: false });
    return {
      options: withSequelize(sequelize),
      nonTransactions: { sequelize },
      transaction: (work, isolation) =>
        sequelize.transaction({ isolationLevel: isolation && LEVELS[isolation] }, work),
      savepoint: (transaction, work) => sequelize.transaction({ transaction }, work),
      insert: (transaction, name) => Effect.create({ name }, { transaction }),
      execute: (transaction, statement) => sequelize.query(statement, { transaction }),
      checkedOut: () => Reflect.get(sequelize.connectionManager, 'pool').using,
      close: () => sequelize.close(),
    };
  },
};

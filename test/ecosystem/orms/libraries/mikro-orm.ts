import { EntitySchema, IsolationLevel, MikroORM, type EntityManager } from '@mikro-orm/postgresql';
import { withMikroOrm } from '../../../../docs/snippets/orms.js';
import type { Library } from '../../../support/databases/database.js';

export class Effect {
  id!: number;
  constructor(public name: string) {}
}

const schema = new EntitySchema({
  class: Effect,
  tableName: 'effects',
  properties: { id: { type: 'number', primary: true }, name: { type: 'string' } },
});

const LEVELS = {
  'READ COMMITTED': IsolationLevel.READ_COMMITTED,
  'REPEATABLE READ': IsolationLevel.REPEATABLE_READ,
  SERIALIZABLE: IsolationLevel.SERIALIZABLE,
};

export const mikroOrmLibrary: Library<EntityManager> = {
  name: 'MikroORM',
  hasSavepoints: true,
  async connect(clientUrl, max) {
    const orm = await MikroORM.init({ clientUrl, entities: [schema], pool: { min: 0, max } });
    return {
      options: withMikroOrm(orm),
      nonTransactions: { em: orm.em, fork: orm.em.fork(), orm },
      transaction: (work, isolation) =>
        orm.em.transactional(work, { isolationLevel: isolation && LEVELS[isolation] }),
      savepoint: (tx, work) => tx.transactional(work),
      insert: (tx, name) => tx.persist(new Effect(name)).flush(),
      execute: (tx, statement) => tx.execute(statement),
      checkedOut: () => orm.em.getKnex().client.pool.numUsed(),
      close: () => orm.close(),
    };
  },
};

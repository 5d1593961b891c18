import { notATransaction, type Adapter } from './adapter.js';
import { knex } from './knex.js';
import { kysely } from './kysely.js';

interface EntityManager {
  getTransactionContext(): object | undefined;
  flush(): Promise<void>;
}

/** Its transaction is Knex's underneath, or Kysely's from version 7. */
export const mikroOrm: Adapter<EntityManager> = {
  recognizes: (em) => typeof em.getTransactionContext === 'function',
  execute(em, statement) {
    const inner = em.getTransactionContext() ?? {};
    const adapter: Adapter | undefined = [knex, kysely].find((each) => each.recognizes(inner));
    if (!adapter) throw notATransaction();
    return adapter.execute(inner as never, statement);
  },
  flush: (em) => em.flush(),
};

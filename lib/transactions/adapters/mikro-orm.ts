import { notATransaction, type Adapter } from './adapter.js';
import { knex } from './knex.js';
import { kysely } from './kysely.js';

interface EntityManager {
  getTransactionContext(): object | undefined;
  getDriver(): { convertException(error: unknown): Error };
  flush(): Promise<void>;
}

/** Its transaction is Knex's underneath, or Kysely's from version 7. */
export const mikroOrm: Adapter<EntityManager> = {
  recognizes: (em) => typeof em.getTransactionContext === 'function',
  isTransaction: (em) => em.getTransactionContext() !== undefined,
  async execute(em, statement) {
    const inner = em.getTransactionContext() ?? {};
    const adapter: Adapter | undefined = [knex, kysely].find((each) => each.recognizes(inner));
    if (!adapter) throw notATransaction();
    try {
      return await adapter.execute(inner as never, statement);
    } catch (error) {
      // An app knows what to try again by MikroORM's own classes, such as DeadlockException.
      throw em.getDriver().convertException(error);
    }
  },
  flush: (em) => em.flush(),
  clientOf(em) {
    const inner = (em.getTransactionContext() ?? {}) as never;
    return knex.recognizes(inner) && knex.clientOf?.(inner);
  },
};

// Never run. It compiles only if `Attempt<Tx>` gives each library's own type, and takes it back.
import type { EntityManager as MikroManager } from '@mikro-orm/postgresql';
import type { Knex } from 'knex';
import type { Transaction as KyselyTransaction } from 'kysely';
import type { Attempt } from 'nestjs-idempotency';
import type pg from 'pg';
import type { Transaction as SequelizeTransaction } from 'sequelize';
import type { EntityManager, QueryRunner } from 'typeorm';
import type { DrizzleTransaction } from './libraries/drizzle.js';

interface Tables {
  effects: { name: string };
}

type Native =
  | pg.PoolClient
  | EntityManager
  | QueryRunner
  | DrizzleTransaction
  | KyselyTransaction<Tables>
  | Knex.Transaction
  | SequelizeTransaction
  | MikroManager;

export const givesItsTransaction = [
  ({ tx }: Attempt<pg.PoolClient>) => tx.query('SELECT 1'),
  ({ tx }: Attempt<EntityManager>) => tx.count('effects'),
  ({ tx }: Attempt<QueryRunner>) => tx.manager,
  ({ tx }: Attempt<DrizzleTransaction>) => tx.select(),
  ({ tx }: Attempt<KyselyTransaction<Tables>>) => tx.selectFrom('effects').select('name'),
  ({ tx }: Attempt<Knex.Transaction>) => tx('effects').select(),
  ({ tx }: Attempt<SequelizeTransaction>) => tx.afterCommit(() => undefined),
  ({ tx }: Attempt<MikroManager>) => tx.flush(),
];

export const givesItToAStep = (attempt: Attempt<EntityManager>): Promise<number> =>
  attempt.step('count', (tx) => tx.count('effects'), { transactional: true });

export const takesAnyTransaction = (attempt: Attempt, tx: Native) => attempt.completeIn(tx, 1);

export const isAPlainAttempt = (attempt: Attempt<EntityManager>): Attempt => attempt;

export const takesAnyFunctionForAPlainStep = (attempt: Attempt) => [
  attempt.step('id', crypto.randomUUID.bind(crypto)),
  attempt.step('tries', (tries = 3) => tries + 1),
];

export const canBeWrittenByHand: Attempt = {
  key: 'key',
  takeover: false,
  signal: AbortSignal.abort(),
  deriveKey: (name) => name,
  step: async (_name, fn) => fn(),
  afterCommit: async () => undefined,
  completeIn: async () => undefined,
};

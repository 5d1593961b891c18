import mysql from 'mysql2';
import pg from 'pg';
import { DataSource, EntitySchema, type EntityManager, type QueryRunner } from 'typeorm';
import { withTypeOrm } from '../../../../docs/snippets/orms.js';
import type { Client, Isolation, Library } from '../../../support/databases/database.js';
import { checkedOutOf as checkedOutOfMysql } from '../../../support/databases/mysql/mysql2.js';
import { checkedOutOf } from '../../../support/databases/postgres/pg.js';

export const Effect = new EntitySchema<{ id: number; name: string }>({
  name: 'effects',
  columns: { id: { type: 'integer', primary: true, generated: true }, name: { type: 'text' } },
});

export function connectTypeOrm(url: string, poolSize: number) {
  const db = new DataSource({ type: 'postgres', url, driver: pg, poolSize, entities: [Effect] });
  return db.initialize();
}

export const checkedOutOfTypeOrm = (db: DataSource) =>
  checkedOutOf(Reflect.get(db.driver, 'master'));

export function managerClient(db: DataSource, checkedOut: () => number): Client<EntityManager> {
  return {
    options: withTypeOrm(db),
    nonTransactions: { dataSource: db, manager: db.manager },
    transaction: (work, isolation) =>
      isolation ? db.transaction(isolation, work) : db.transaction(work),
    savepoint: (tx, work) => tx.transaction(work),
    insert: (tx, name) => tx.save(Effect, { name }),
    execute: (tx, statement) => tx.query(statement),
    checkedOut,
    close: () => db.destroy(),
  };
}

export const typeOrmLibrary: Library<EntityManager> = {
  name: "TypeORM's manager",
  hasSavepoints: true,
  async connect(url, poolSize) {
    const db = await connectTypeOrm(url, poolSize);
    return managerClient(db, () => checkedOutOfTypeOrm(db));
  },
};

/** A runner that is already in a transaction makes a savepoint. */
async function transactOn<T>(
  runner: QueryRunner,
  work: (tx: QueryRunner) => Promise<T>,
  isolation?: Isolation,
) {
  await runner.startTransaction(isolation);
  try {
    const result = await work(runner);
    await runner.commitTransaction();
    return result;
  } catch (error) {
    await runner.rollbackTransaction();
    throw error;
  }
}

export const typeOrmRunnerLibrary: Library<QueryRunner> = {
  name: "TypeORM's query runner",
  hasSavepoints: true,
  async connect(url, poolSize) {
    const db = await connectTypeOrm(url, poolSize);
    // A runner keeps the connection of its first query, so this one stays off the app's pool.
    const other = await connectTypeOrm(url, 1);
    const idle = other.createQueryRunner();
    function transaction<T>(work: (tx: QueryRunner) => Promise<T>, isolation?: Isolation) {
      const runner = db.createQueryRunner();
      return transactOn(runner, work, isolation).finally(() => runner.release());
    }
    return {
      options: { transactions: { run: transaction } },
      nonTransactions: { runner: idle, runnersManager: idle.manager },
      transaction,
      savepoint: transactOn,
      insert: (tx, name) => tx.manager.save(Effect, { name }),
      execute: (tx, statement) => tx.query(statement),
      checkedOut: () => checkedOutOfTypeOrm(db),
      close: () => Promise.all([db.destroy(), other.destroy()]),
    };
  },
};

export const typeOrmOnMysql: Library<EntityManager> = {
  name: "TypeORM's manager",
  hasSavepoints: true,
  async connect(url, poolSize) {
    const db = new DataSource({ type: 'mysql', url, driver: mysql, poolSize, entities: [Effect] });
    return managerClient(await db.initialize(), () =>
      checkedOutOfMysql(Reflect.get(db.driver, 'pool')),
    );
  },
};

import mysql, { type Pool, type PoolConnection } from 'mysql2/promise';
import type { Isolation, Library } from '../database.js';

/** Of a callback pool. mysql2 has no public count. */
export const checkedOutOf = (pool: object): number =>
  Reflect.get(pool, '_allConnections').length - Reflect.get(pool, '_freeConnections').length;

export async function inTransaction<T>(
  pool: Pool,
  work: (tx: PoolConnection) => Promise<T>,
  isolation?: Isolation,
) {
  const tx = await pool.getConnection();
  try {
    if (isolation) await tx.query(`SET TRANSACTION ISOLATION LEVEL ${isolation}`);
    await tx.beginTransaction();
    const result = await work(tx);
    await tx.commit();
    return result;
  } catch (error) {
    await tx.rollback().catch(() => tx.destroy());
    throw error;
  } finally {
    tx.release();
  }
}

export const mysql2Library: Library<PoolConnection> = {
  name: 'mysql2',
  hasSavepoints: true,
  async connect(uri, connectionLimit) {
    const pool = mysql.createPool({ uri, connectionLimit });
    return {
      options: { transactions: { run: (work) => inTransaction(pool, work) } },
      nonTransactions: { pool, callbackPool: pool.pool },
      transaction: (work, isolation) => inTransaction(pool, work, isolation),
      async savepoint(tx, work) {
        await tx.query('SAVEPOINT nested');
        try {
          const result = await work(tx);
          await tx.query('RELEASE SAVEPOINT nested');
          return result;
        } catch (error) {
          await tx.query('ROLLBACK TO nested');
          throw error;
        }
      },
      insert: (tx, name) => tx.query('INSERT INTO effects (name) VALUES (?)', [name]),
      execute: (tx, statement) => tx.query(statement),
      checkedOut: () => checkedOutOf(pool.pool),
      close: () => pool.end(),
    };
  },
};

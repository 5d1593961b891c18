import driver, { type RowDataPacket } from 'mysql2/promise';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { DataSource } from 'typeorm';
import { Receipt } from '../../../sample/payments/ledger.js';
import { MYSQL, startMysql } from '../../support/servers/mysql.js';
import type { Database } from './database.js';

export const mysql: Database = {
  title: 'MySQL',
  // The default settings, so with fsync and the binary log.
  start: () => startMysql(MYSQL, []),
  // A query's text is the end of its packet.
  isCommit: (request) => request.toString('latin1').endsWith('COMMIT'),

  async connect(url, storeUrl) {
    const database = await new DataSource({ type: 'mysql', url, entities: [Receipt] }).initialize();
    await database.query(`CREATE TABLE IF NOT EXISTS ledger
      (entry integer AUTO_INCREMENT PRIMARY KEY, charge text, reference text, amount integer)`);
    const store = new MysqlStore(storeUrl);
    await store.migrate();
    return { store, transaction: (work) => database.transaction(work) };
  },

  readLedger: (url) => query<Receipt>(url, 'SELECT * FROM ledger'),

  async countOpenTransactions(url) {
    const sql = 'SELECT 1 FROM information_schema.innodb_trx WHERE trx_mysql_thread_id <> 0';
    return (await query(url, sql)).length;
  },
};

/** On a new connection each time, which no earlier crash can have broken. */
async function query<Row>(url: string, sql: string): Promise<Row[]> {
  const connection = await driver.createConnection(url);
  return (await connection.query<(Row & RowDataPacket)[]>(sql).finally(() => connection.end()))[0];
}

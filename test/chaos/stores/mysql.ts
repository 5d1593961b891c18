import driver, { type RowDataPacket } from 'mysql2/promise';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { MYSQL, startMysql } from '../../support/servers/mysql.js';
import { SQL_TABLES } from '../shop.js';
import type { Backend } from '../workloads.js';

const OPEN_TRANSACTIONS = `SELECT concat(trx_id, ' ', trx_started) AS id
  FROM information_schema.innodb_trx WHERE trx_mysql_thread_id <> 0`;

export async function start(): Promise<Backend> {
  // The default settings, so with fsync and the binary log.
  const server = await startMysql(MYSQL, []);
  const { url } = server;
  const store = new MysqlStore(url);
  await store.migrate().finally(() => store.onShutdown());
  for (const sql of SQL_TABLES) await query(url, sql);

  return {
    server,
    url,
    ledger: {
      read: () => query(url, 'SELECT * FROM orders'),
      // A query's text is the end of its packet.
      isCommit: (request) => request.toString('latin1').endsWith('COMMIT'),
      listOpenTransactions: async () =>
        (await query<{ id: string }>(url, OPEN_TRANSACTIONS)).map(({ id }) => id),
    },
  };
}

/** On a new connection each time, which no earlier crash can have broken. */
async function query<Row>(url: string, sql: string): Promise<Row[]> {
  const connection = await driver.createConnection(url);
  return (await connection.query<(Row & RowDataPacket)[]>(sql).finally(() => connection.end()))[0];
}

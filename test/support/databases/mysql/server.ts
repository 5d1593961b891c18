import { randomUUID } from 'node:crypto';
import mysql, { type RowDataPacket } from 'mysql2/promise';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { startMysql } from '../../servers/mysql.js';
import type { Server } from '../database.js';

export async function startMysqlServer(program: string) {
  const { url } = await startMysql(program);
  const pool = mysql.createPool(url);
  const select = async (sql: string) => (await pool.query<RowDataPacket[]>(sql))[0];
  await pool.query('CREATE TABLE effects (id serial PRIMARY KEY, name text NOT NULL)');

  const server: Server = {
    url,
    async newStore({ table = `t${randomUUID()}` } = {}) {
      const store = new MysqlStore(url, { table });
      await store.migrate();
      return store;
    },
    effects: async () =>
      (await select('SELECT name FROM effects ORDER BY name')).map(({ name }) => name),
    clearEffects: () => pool.query('DELETE FROM effects'),
    async openTransactions() {
      // information_schema.innodb_trx is a cache, which is not refreshed while it is being polled.
      const [{ Status }] = await select('SHOW ENGINE INNODB STATUS');
      return Status.match(/^---TRANSACTION .*, ACTIVE/gm)?.length ?? 0;
    },
    close: () => pool.end(),
  };
  return { ...server, pool, select };
}

export type MysqlServer = Awaited<ReturnType<typeof startMysqlServer>>;

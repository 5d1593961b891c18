// Each database store, beside the least that could do its job on a pool of the same size.
import { MongoClient } from 'mongodb';
import mysql from 'mysql2/promise';
import type { IdempotencyStore } from 'nestjs-idempotency';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { startMongo } from '../test/support/servers/mongodb.js';
import { MYSQL, startMysql } from '../test/support/servers/mysql.js';
import { startPostgres } from '../test/support/servers/postgres.js';

export const POOL_SIZE = 10;

export interface Subject {
  readonly store: IdempotencyStore;
  /** Inserts a key unless it is there, and says whether it did. */
  insert(key: string): Promise<boolean>;
  update(key: string, result: string): Promise<unknown>;
  read(key: string): Promise<string>;
  close(): Promise<unknown>;
}

/** The servers run with their default durability. */
export const DATABASES: Record<string, () => Promise<Subject>> = {
  async postgres() {
    const { url } = await startPostgres([]);
    const [pool, storePool] = [1, 2].map(
      () => new pg.Pool({ connectionString: url, max: POOL_SIZE }),
    ) as [pg.Pool, pg.Pool];
    const store = new PostgresStore(storePool);
    await store.migrate();
    await pool.query('CREATE TABLE least (key text PRIMARY KEY, result text)');
    return {
      store,
      insert: async (key) =>
        (await pool.query('INSERT INTO least VALUES ($1) ON CONFLICT DO NOTHING', [key]))
          .rowCount === 1,
      update: (key, result) =>
        pool.query('UPDATE least SET result = $2 WHERE key = $1', [key, result]),
      read: async (key) =>
        (await pool.query<{ result: string }>('SELECT result FROM least WHERE key = $1', [key]))
          .rows[0]?.result ?? '',
      close: () => Promise.all([pool.end(), storePool.end()]),
    };
  },

  async mysql() {
    const { url } = await startMysql(MYSQL, []);
    // Without FOUND_ROWS, so that a duplicate counts as no row.
    const pool = mysql.createPool({ uri: url, connectionLimit: POOL_SIZE, flags: ['-FOUND_ROWS'] });
    const storePool = mysql.createPool({ uri: url, connectionLimit: POOL_SIZE });
    const store = new MysqlStore(storePool);
    await store.migrate();
    await pool.query('CREATE TABLE least (id varbinary(255) PRIMARY KEY, result text)');
    return {
      store,
      insert: async (key) => {
        const sql = 'INSERT INTO least (id) VALUES (?) ON DUPLICATE KEY UPDATE id = id';
        return (await pool.query<mysql.ResultSetHeader>(sql, [key]))[0].affectedRows === 1;
      },
      update: (key, result) =>
        pool.query('UPDATE least SET result = ? WHERE id = ?', [result, key]),
      read: async (key) => {
        const sql = 'SELECT result FROM least WHERE id = ?';
        return String((await pool.query<mysql.RowDataPacket[]>(sql, [key]))[0][0]?.result);
      },
      close: () => Promise.all([pool.end(), storePool.end()]),
    };
  },

  async mongodb() {
    const { url } = await startMongo();
    const [client, storeClient] = [1, 2].map(
      () => new MongoClient(url, { maxPoolSize: POOL_SIZE, w: 'majority' }),
    ) as [MongoClient, MongoClient];
    const store = new MongoStore(storeClient.db());
    await store.migrate();
    const least = await client.db().createCollection<{ _id: string; result: string }>('least');
    return {
      store,
      insert: async (_id) =>
        (await least.updateOne({ _id }, { $setOnInsert: { result: '' } }, { upsert: true }))
          .upsertedCount === 1,
      update: (_id, result) => least.updateOne({ _id }, { $set: { result } }),
      read: async (_id) => (await least.findOne({ _id }))?.result ?? '',
      close: () => Promise.all([client.close(), storeClient.close()]),
    };
  },
};

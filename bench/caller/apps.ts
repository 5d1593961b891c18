// An app's own use of its database: a transaction that inserts one row, and a hand-written inbox.
import { createRequire } from 'node:module';
import type { PrismaClient } from '@prisma/client';
import knex, { type Knex } from 'knex';
import { MongoClient, type ClientSession } from 'mongodb';
import type { IdempotencyStore } from 'nestjs-idempotency/core';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { POOL_SIZE } from '../databases.js';

export interface App<Tx = unknown> {
  readonly store: IdempotencyStore & { migrate(): Promise<void> };
  transaction(this: void, work: (tx: Tx) => Promise<unknown>): Promise<unknown>;
  write(tx: Tx): Promise<unknown>;
  /** Inserts a key into the inbox unless it is there, and says whether it did. */
  receive(tx: Tx, key: string): Promise<boolean>;
  answer(tx: Tx, key: string, result: string): Promise<unknown>;
}

const load = createRequire(import.meta.url);

const TABLES = [
  'CREATE TABLE IF NOT EXISTS effects (id serial PRIMARY KEY, name text)',
  'CREATE TABLE IF NOT EXISTS inbox (id varchar(255) PRIMARY KEY, result text)',
];

export const APPS: Record<string, (url: string) => Promise<App>> = {
  'PostgreSQL, Knex': (url) =>
    withKnex('pg', url, new PostgresStore(url), ({ rowCount }: { rowCount: number }) => rowCount),

  async 'PostgreSQL, Prisma'(url): Promise<App<PrismaClient>> {
    const prisma = connectPrisma(url);
    for (const table of TABLES) await prisma.$executeRawUnsafe(table);
    return {
      store: new PostgresStore(url),
      transaction: (work) => prisma.$transaction((tx) => work(tx as PrismaClient)),
      write: (tx) => tx.effect.create({ data: { name: 'payment' } }),
      receive: async (tx, key) =>
        (await tx.$executeRaw`INSERT INTO inbox VALUES (${key}) ON CONFLICT DO NOTHING`) === 1,
      answer: (tx, key, result) =>
        tx.$executeRaw`UPDATE inbox SET result = ${result} WHERE id = ${key}`,
    };
  },

  'MySQL, Knex': (url) =>
    withKnex(
      'mysql2',
      url,
      new MysqlStore(url),
      ([header]: [{ affectedRows: number }]) => header.affectedRows,
    ),

  async MongoDB(url): Promise<App<ClientSession>> {
    const db = new MongoClient(url, { maxPoolSize: POOL_SIZE, w: 'majority' }).db();
    const store = new MongoStore(db);
    const effects = await db.createCollection('effects');
    const inbox = await db.createCollection<{ _id: string; result: string }>('inbox');
    return {
      store,
      transaction: (work) => store.transaction((session) => work(session as ClientSession)),
      write: (session) => effects.insertOne({ name: 'payment' }, { session }),
      receive: async (session, _id) => {
        const update = { $setOnInsert: { result: '' } };
        return (
          (await inbox.updateOne({ _id }, update, { session, upsert: true })).upsertedCount > 0
        );
      },
      answer: (session, _id, result) => inbox.updateOne({ _id }, { $set: { result } }, { session }),
    };
  },
};

/** Its client is the one that `npm run ecosystem` generates. */
export function connectPrisma(connectionString: string): PrismaClient {
  const { PrismaPg } = load('@prisma/adapter-pg') as typeof import('@prisma/adapter-pg');
  const { PrismaClient } = load('@prisma/client') as typeof import('@prisma/client');
  return new PrismaClient({ adapter: new PrismaPg({ connectionString, max: POOL_SIZE }) });
}

async function withKnex(
  client: string,
  connection: string,
  store: App['store'],
  countRows: (answer: never) => number,
): Promise<App<Knex>> {
  const db = knex({ client, connection, pool: { max: POOL_SIZE } });
  for (const table of TABLES) await db.raw(table);
  return {
    store,
    transaction: (work) => db.transaction(work),
    write: (tx) => tx('effects').insert({ name: 'payment' }),
    // The query builder would not give MySQL's count of rows.
    receive: async (tx, id) => {
      const { sql, bindings } = tx('inbox').insert({ id }).onConflict().ignore().toSQL();
      return countRows(await tx.raw<never>(sql, bindings)) === 1;
    },
    answer: (tx, id, result) => tx('inbox').where({ id }).update({ result }),
  };
}

// The recipes of docs/reference/stores.md.
import { copyFileSync, readFileSync } from 'node:fs';
import { afterAll, beforeAll, expect, it } from '@jest/globals';
import { EntitySchema, MikroORM } from '@mikro-orm/mongodb';
import mysql from 'mysql2/promise';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { startContext } from '../../support/apps.js';
import { startMongoServer } from '../../support/databases/mongodb/server.js';
import { MONGOD } from '../../support/servers/mongodb.js';
import { MYSQL, startMysql } from '../../support/servers/mysql.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { poolFor } from '../../support/stores.js';
import { IS_LONG_RUN } from '../../support/tier.js';
import { afterTest, describeWith, failureOf, warningsOf } from '../../support/tools.js';
import { openDrizzleKit, openMikroOrm, openPrisma, TOOLS } from './tools.js';

const KEPT = { runs: 1, replayed: true, warnings: [] };

/** Stores a key, and gives a function that retries it. */
async function pay(store) {
  const { service } = await startContext({ module: { store } });
  let runs = 0;
  const call = () => service.run('order', () => ++runs, { process: 'pay', transactional: true });
  await call();
  return async () => ({
    replayed: (await call()).replayed,
    runs,
    warnings: await warningsOf(store),
  });
}

for (const { name, program, start, connect, Store } of [
  {
    name: 'PostgreSQL',
    program: 'postgres',
    start: () => startPostgres(),
    connect: poolFor,
    Store: PostgresStore,
  },
  {
    name: 'MySQL',
    program: MYSQL,
    start: () => startMysql(MYSQL),
    connect: (url) => mysql.createPool(url),
    Store: MysqlStore,
  },
]) {
  describeWith([program], `schema tools on ${name}`, () => {
    let serverUrl: string, root;
    let databases = 0;
    beforeAll(async () => {
      root = connect((serverUrl = (await start()).url));
      // For postgres.sql to close the tables to.
      if (Store === PostgresStore) await root.query('CREATE ROLE anon');
    });
    afterAll(() => root.end());

    async function createDatabase() {
      await root.query(`CREATE DATABASE d${++databases}`);
      const url = new URL(`d${databases}`, serverUrl).href;
      const pool = connect(url);
      afterTest(() => pool.end());
      return { url, store: new Store(url), query: (sql) => (pool as typeof root).query(sql) };
    }

    it.each(TOOLS)(
      "%s makes the app's table, and leaves the store's alone",
      async (_tool, open) => {
        const { url, store, query } = await createDatabase();
        await store.migrate();
        await query('CREATE TABLE idempotency_records_later (id int PRIMARY KEY)');
        const retry = await pay(store);
        const tool = await open(url);
        await tool.sync();
        await query(
          'SELECT 1 FROM orders, idempotency_records_leases, idempotency_records_outbox, idempotency_records_later',
        );
        expect({ drift: await tool.findDrift(), ...(await retry()) }).toEqual({
          drift: '',
          ...KEPT,
        });
      },
    );

    if (Store === PostgresStore || IS_LONG_RUN) {
      it.each([
        ['MikroORM', openMikroOrm],
        ['drizzle-kit', openDrizzleKit],
      ])('%s drops the tables without its setting, and the store says so', async (_tool, open) => {
        const { url, store } = await createDatabase();
        const tool = await open(url, {});
        // With the app's table yet to make, drizzle-kit would ask whether the store's was renamed.
        await tool.sync();
        await store.migrate();
        await tool.sync();
        expect(await warningsOf(store)).toEqual([
          expect.stringContaining('"idempotency_records" does not exist'),
        ]);
        await store.onShutdown();
      });
    }

    if (Store !== PostgresStore) return;

    it.each([
      ['db push', /about to drop the `idempotency_records` table/],
      ['migrate dev --name orders', /idempotency_records[^]*We need to reset/],
    ])(
      "prisma %s would drop the store's tables, and leaves them alone with its setting",
      async (command, threat) => {
        const { url, store, query } = await createDatabase();
        const shadow = await createDatabase();
        await store.migrate();
        const retry = await pay(store);
        const { stdout, stderr } = await failureOf(openPrisma(url, shadow.url, {})(command));
        expect(stdout + stderr).toMatch(threat);

        await openPrisma(url, shadow.url)(command);
        await query('SELECT 1 FROM orders, idempotency_records_leases, idempotency_records_outbox');
        expect(await retry()).toEqual(KEPT);
      },
    );

    it("drizzle-kit makes the store's tables from postgres.sql, and keeps them out of its migrations", async () => {
      const { url, store, query } = await createDatabase();
      await query('ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon');
      const kit = openDrizzleKit(url);
      copyFileSync('postgres.sql', await kit.generate('--custom'));
      await kit.run('migrate');
      const retry = await pay(store);
      const next = readFileSync(await kit.generate(), 'utf8');
      await kit.run('migrate');
      const { rows } = await query(
        `SELECT has_table_privilege('anon', 'idempotency_records', 'SELECT')
          OR has_table_privilege('anon', 'idempotency_records_outbox', 'SELECT') AS open`,
      );
      expect({
        named: next.match(/orders|idempotency/g),
        isOpen: rows[0].open,
        ...(await retry()),
      }).toEqual({
        named: ['orders'],
        isOpen: false,
        ...KEPT,
      });
    });
  });
}

describeWith([MONGOD], 'schema tools on MongoDB', () => {
  it("MikroORM leaves the store's collections and indexes alone, with no setting", async () => {
    const server = await startMongoServer();
    afterTest(() => server.close());
    const retry = await pay(await server.newStore());
    const order = new EntitySchema<{ _id: object; item: string }>({
      name: 'orders',
      properties: {
        _id: { type: 'ObjectId', primary: true },
        item: { type: 'string', index: true },
      },
    });
    const db = server.client.db();
    const orm = await MikroORM.init({
      clientUrl: server.url,
      dbName: db.databaseName,
      entities: [order],
    });
    afterTest(() => orm.close());
    await orm.schema.updateSchema();
    expect({
      isIndexed: await db.collection('orders').indexExists('item_1'),
      ...(await retry()),
    }).toEqual({ isIndexed: true, ...KEPT });
  });
});

import { execFile } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { promisify } from 'node:util';
import { describe, expect, it } from '@jest/globals';
import mysql from 'mysql2/promise';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { MIGRATIONS as MYSQL_MIGRATIONS } from '../../lib/stores/mysql/schema.js';
import { MIGRATIONS as POSTGRES_MIGRATIONS } from '../../lib/stores/postgres/schema.js';
import { startContext } from '../support/apps.js';
import { MYSQL_DATABASES, POSTGRES } from '../support/databases/index.js';
import { inTransaction as inMysqlTransaction } from '../support/databases/mysql/mysql2.js';
import { useServer } from '../support/databases/suites.js';
import { until, within } from '../support/servers/process.js';
import { claimOf } from '../support/store-contract.js';
import { inTransaction, poolFor } from '../support/stores.js';
import { afterTest, describeWith, failureOf, gate, warningsOf } from '../support/tools.js';

const newTable = () => `t${randomUUID().replaceAll('-', '')}`;

const ON_POSTGRES = {
  entry: 'postgres',
  Store: PostgresStore,
  newPool: (url, max = 10) => poolFor(url, { max }),
  noLimit: Infinity,
  transactOn: inTransaction,
  rowsOf: (answer) => answer.rows,
  migrations: POSTGRES_MIGRATIONS,
  toMigration: (sql: string) => () => sql,
};

const ON_MYSQL = {
  entry: 'mysql',
  Store: MysqlStore,
  newPool: (uri, connectionLimit = 10) => mysql.createPool({ uri, connectionLimit }),
  noLimit: 0,
  transactOn: inMysqlTransaction,
  rowsOf: (answer) => answer[0],
  migrations: MYSQL_MIGRATIONS,
  toMigration: (sql: string) => () => [sql],
};

for (const database of [POSTGRES, ...MYSQL_DATABASES]) {
  const kind = database === POSTGRES ? ON_POSTGRES : ON_MYSQL;

  describeWith(database.programs, `on ${database.name}`, () => {
    const server = useServer(async () => database.start());

    function newPool(size?: number) {
      const pool = kind.newPool(server().url, size);
      afterTest(() => pool.end());
      return pool;
    }

    function newStore(table: string, pool: unknown = server().url) {
      const store = new kind.Store(pool as never, { table });
      afterTest(() => store.onShutdown());
      return store;
    }

    const query = (sql: string) => (server().pool as { query(sql: string) }).query(sql);
    const countOf = async (table: string) =>
      kind.rowsOf(await query(`SELECT 1 FROM ${table}`)).length;

    describe('expired rows', () => {
      async function tableWithExpired(count: number) {
        const table = newTable();
        await newStore(table).migrate();
        const past = `'2001-01-01'`;
        const rows = Array.from(
          { length: count },
          (_, n) => `('${n}', '', '', false, ${past}, ${past})`,
        );
        const key = database === POSTGRES ? 'key' : 'id';
        await query(
          `INSERT INTO ${table} (${key}, token, fingerprint, takeover, lease_end, expires_at) VALUES ${rows.join()}`,
        );
        return table;
      }

      it('go after the first call, long before cleanupInterval', async () => {
        const table = await tableWithExpired(2500);
        await newStore(table).claim('key', claimOf('token'));
        await until('the pruning', async () => (await countOf(table)) === 1, 10_000);
      });

      it('are pruned by a script that makes one call, which exits without finishing the backlog', async () => {
        const table = await tableWithExpired(10_000);
        const script = `
          const { ${kind.Store.name}: Store } = await import('nestjs-idempotency/${kind.entry}');
          const store = new Store('${server().url}', { table: '${table}' });
          await store.claim('key', ${JSON.stringify(claimOf('token'))});
          await store.onShutdown();`;
        await promisify(execFile)(process.execPath, ['--input-type=module', '-e', script], {
          timeout: 20_000,
        });
        await until('some rows to go', async () => (await countOf(table)) < 10_000, 5000);
        expect(await countOf(table)).toBeGreaterThan(5000);
      });

      it('hold up neither a call nor the shutdown while their pruning hangs', async () => {
        const [table, pool, hung] = [await tableWithExpired(1), newPool(), gate()];
        const send = async (statement, values) => {
          if (/expires_at <= .* LIMIT \d{3}/.test(statement.sql ?? statement)) await hung.pass();
          return (pool as { query(...given) }).query(statement, values);
        };
        const store = newStore(table, Object.assign(Object.create(pool), { query: send }));
        await store.claim('key', claimOf('token'));
        await within('the pruning to start', () => hung.reached, 5000);
        expect(await store.complete('key', claimOf('token'), Buffer.from('receipt'))).toBe(true);
        await store.onShutdown();
      });
    });

    it('opens transactions on a pool that has no limit', async () => {
      const store = newStore(newTable(), newPool(kind.noLimit));
      expect(await store.transaction(async () => 'paid')).toBe('paid');
    });

    it('keeps few connections for a chain of transactions, each of which starts the next', async () => {
      const store = newStore(newTable());
      const chain = (left: number) =>
        new Promise((resolve, reject) => {
          store.transaction(async () => resolve(left > 0 ? chain(left - 1) : 'done')).catch(reject);
        });
      // More than the server allows at once.
      expect(await chain(200)).toBe('done');
    });

    it('has no deadlock when a transaction that has outlived its handler opens a second', async () => {
      // Each level of nesting gets one connection.
      const store = newStore(newTable(), newPool(4));
      const [followUp, handler] = [gate(), gate()];
      const second = () => store.transaction(async () => 'done');
      let outlived!: Promise<unknown>;
      await store.transaction(async () => {
        outlived = store.transaction(() => followUp.pass().then(second));
        await followUp.reached;
      });
      const next = store.transaction(() => handler.pass().then(second));
      await handler.reached;
      handler.open();
      followUp.open();
      expect(await within('both', () => Promise.all([outlived, next]), 10_000)).toEqual([
        'done',
        'done',
      ]);
    });

    it.each([
      ["the store's own pools", 'store.transaction()'],
      ["the app's pool of ten", 'store.transaction()'],
      ["the app's pool of ten", 'the pool'],
    ])('on %s, twelve handlers each open a second transaction by %s', async (pools, opener) => {
      const pool = newPool();
      const store = newStore(newTable(), pools.includes('app') ? pool : undefined);
      await store.migrate();
      const { service } = await startContext({ module: { store } });
      const open = (work) =>
        opener === 'the pool' ? kind.transactOn(pool as never, work) : store.transaction(work);
      const crowded = gate();
      let runs = 0;
      const handler = async (attempt) => {
        runs++;
        await crowded.pass();
        await open(async (second) => {
          // The step needs a third connection, for the store.
          await attempt.step('charge', () => 'charged', { transactional: false });
          await second.query(`INSERT INTO effects (name) VALUES ('audit')`);
        });
      };
      const calls = Array.from({ length: 12 }, (_, key) =>
        service.execute(key, handler, { process: 'pay', transactional: true }),
      );
      // Fewer may be let in, and then this is the time that they get to take every connection.
      await crowded.reached;
      await until('ten handlers', () => runs >= 10, 1000).catch(() => undefined);
      crowded.open();
      await within('the handlers', () => Promise.all(calls), 15_000);
      expect({ runs, effects: (await server().effects()).length }).toEqual({
        runs: 12,
        effects: 12,
      });
    });

    it('upgrades its tables by a migration that a later release appends, and then refuses this release', async () => {
      const [table, migrations] = [newTable(), kind.migrations as unknown[]];
      const current = newStore(table);
      await current.migrate();
      await current.complete('key', claimOf('token'), Buffer.from('receipt'));

      const released = migrations.length;
      const goBack = () => (migrations.length = released);
      afterTest(goBack);
      migrations.push(kind.toMigration(`CREATE TABLE IF NOT EXISTS ${table}_more (id integer)`));
      const later = [newStore(table), newStore(table), newStore(table)];
      const before = await warningsOf(later[0]);
      await Promise.all(later.map((store) => store.migrate()));
      const upgraded = {
        after: await warningsOf(later[0]),
        added: await countOf(`${table}_more`),
        key: (await later[0].get('key'))?.state,
      };

      goBack();
      expect({
        before,
        ...upgraded,
        refusal: (await failureOf(newStore(table).migrate())).message,
      }).toEqual({
        before: [expect.stringContaining('store.migrate()')],
        after: [],
        added: 0,
        key: 'completed',
        refusal: expect.stringContaining('from a later release'),
      });
    });
  });
}

import { randomUUID } from 'node:crypto';
import { inspect } from 'node:util';
import { describe, expect, it } from '@jest/globals';
import { NestFactory } from '@nestjs/core';
import mysql, { type PoolOptions } from 'mysql2';
import type { PoolConnection } from 'mysql2/promise';
import { IdempotencyService, type Attempt, type Claim } from 'nestjs-idempotency';
import { MysqlStore, type MysqlStoreOptions } from 'nestjs-idempotency/mysql';
import { book, idempotencyOn } from '../../docs/snippets/mysql.js';
import { NoOutboxError, type OutboxRow } from '../../lib/follow-ups/outbox.js';
import { startContext } from '../support/apps.js';
import { MYSQL_DATABASES } from '../support/databases/index.js';
import { inTransaction } from '../support/databases/mysql/mysql2.js';
import { brokenCases } from '../support/store-contract.js';
import { useServer } from '../support/databases/suites.js';
import { chance } from '../support/random.js';
import { until } from '../support/servers/process.js';
import { startProxy } from '../support/servers/proxy.js';
import { IS_LONG_RUN } from '../support/tier.js';
import { afterTest, describeWith, down, failureOf, gate, warningsOf } from '../support/tools.js';

const RECORD = Buffer.from('secret');
const ACQUIRED = { state: 'acquired', takeover: false };
const RUNNING = { state: 'running', fingerprint: 'same' };
const transactional = { process: 'default', transactional: true };

const newTable = () => `t${randomUUID()}`;
const keys = (count: number) => Array.from({ length: count }, (_, index) => `key-${index}`);
const newClaim = (fields: Partial<Claim> = {}): Claim => ({
  token: randomUUID(),
  fingerprint: 'same',
  lease: 60_000,
  ttl: 60_000,
  mayTakeOver: true,
  ...fields,
});
const newRow = (fields: Partial<OutboxRow> = {}): OutboxRow => ({
  key: 'key',
  id: 'id',
  version: 'first',
  name: 'paid',
  dueIn: 0,
  state: '{}',
  data: Buffer.from([0, 39, 92, 255]),
  ...fields,
});
/** A claim starts the store's own pruning. The app's pool stays open. */
const stopPruning = (store: MysqlStore) => store.onShutdown();
const pay = (tx: PoolConnection, name = 'payment') =>
  tx.query(`INSERT INTO app.effects (name) VALUES ('${name}')`).then(() => 'receipt');

/** Each pool's settings, and what it sets on a new connection. */
const POOLS: [string, PoolOptions, string?][] = [
  [
    'no FOUND_ROWS, its own typeCast, rows as arrays and named placeholders',
    { flags: ['-FOUND_ROWS'], typeCast: () => 'cast', rowsAsArray: true, namedPlaceholders: true },
  ],
  [
    'a queryFormat, nested tables, latin1, a time zone, a lax SQL mode and SERIALIZABLE',
    { queryFormat: (sql) => sql, nestTables: true, charset: 'latin1', timezone: '+09:00' },
    `SET time_zone = '-07:00', sql_mode = 'NO_BACKSLASH_ESCAPES,ANSI', sql_safe_updates = 1;
     SET SESSION TRANSACTION ISOLATION LEVEL SERIALIZABLE`,
  ],
];

describe('new MysqlStore()', () => {
  it.each([
    [undefined],
    ['postgres://app:hunter2@localhost/app'],
    ['mysql://app:hunter2@[/app'],
    [{ password: 'hunter2', query: down }],
  ])('refuses %j, and quotes no password', (pool) => {
    const make = async () => Reflect.construct(MysqlStore, [pool]);
    return failureOf(make()).then((error) => {
      expect(error.message).toContain('MysqlStore.pool');
      expect(inspect(error)).not.toContain('hunter2');
    });
  });

  it.each(['', 'a.b.c', "a'b", 'a`b', 'x'.repeat(58)])('refuses the table %j', (table) => {
    expect(() => new MysqlStore('mysql://localhost/app', { table })).toThrow('MysqlStore.table');
  });
});

for (const database of MYSQL_DATABASES) {
  describeWith(database.programs, `MysqlStore on ${database.name}`, () => {
    const server = useServer(database.start);

    function poolWith(options: PoolOptions = {}, session = '') {
      const pool = mysql.createPool({ uri: server().url, ...options });
      pool.on('connection', (connection) => {
        for (const sql of session.split(';').filter(Boolean)) connection.query(sql);
      });
      afterTest(() => pool.promise().end());
      return pool;
    }

    function storeOn(
      pool: ConstructorParameters<typeof MysqlStore>[0],
      options: MysqlStoreOptions,
    ) {
      const store = new MysqlStore(pool, options);
      afterTest(() => store.onShutdown());
      return store;
    }

    /** On an app's pool, where a wait for a lock would outlast the test. */
    async function newStore(pool = poolWith(), options: MysqlStoreOptions = {}) {
      const table = newTable();
      const store = storeOn(pool, { table, ...options });
      await store.migrate();
      return Object.assign(store, { table: `\`${table}\`` });
    }

    async function begin() {
      const tx = await server().pool.getConnection();
      afterTest(() => tx.destroy());
      await tx.beginTransaction();
      return tx;
    }

    it('does not remove an abandoned key that is taken over just before the DELETE arrives', async () => {
      const url = new URL(server().url);
      const proxy = await startProxy(Number(url.port));
      afterTest(() => proxy.close());
      url.port = String(proxy.port);
      const table = newTable();
      const [slow, heir] = [storeOn(url.href, { table }), storeOn(server().url, { table })];
      await heir.migrate();
      await heir.claim('key', newClaim({ lease: 0 }));

      const held = gate();
      let isDelete = false;
      proxy.dropsRequest = (request) => ((isDelete = request.includes('NOWAIT) free')), false);
      proxy.delay = (_bytes, forward) => (isDelete ? void held.pass().then(forward) : forward());
      const removing = slow.deleteIf('key', 'abandoned');
      await held.reached;
      await heir.claim('key', newClaim());
      held.open();
      expect({ isRemoved: await removing, entry: await heir.get('key') }).toEqual({
        isRemoved: false,
        entry: RUNNING,
      });
    });

    async function brokenRules(pool: () => ConstructorParameters<typeof MysqlStore>[0]) {
      const table = newTable();
      const [store, peer] = [storeOn(pool(), { table }), storeOn(pool(), { table })];
      await Promise.all([store.migrate(), peer.migrate()]);
      return brokenCases(store, peer, 500);
    }

    it("runs the manual's set-up", async () => {
      await server().pool.query('CREATE TABLE bookings (reference text)');
      const app = await NestFactory.createApplicationContext(idempotencyOn(server().url));
      afterTest(() => app.close());
      const service = app.get(IdempotencyService);
      expect({
        answers: [await book(service, 'order'), await book(service, 'order')],
        rows: await server().select('SELECT * FROM bookings'),
      }).toEqual({ answers: ['booked', 'booked'], rows: [{ reference: 'order' }] });
    });

    it('commits its writes after the app has left autocommit off on a connection', async () => {
      const pool = poolWith({ connectionLimit: 1 });
      const store = await newStore(pool);
      await store.claim('first', newClaim());
      await pool.promise().query('SET autocommit = 0');
      await store.claim('key', newClaim());
      const peer = storeOn(server().url, { table: store.info.prefix });
      expect(await peer.get('key')).toEqual(RUNNING);
    });

    it("finds a peer's result after the app has left a transaction open on a connection", async () => {
      const pool = poolWith({ connectionLimit: 1 });
      const store = await newStore(pool);
      await pool.promise().query('START TRANSACTION WITH CONSISTENT SNAPSHOT');
      await storeOn(server().url, { table: store.info.prefix }).complete('key', newClaim(), RECORD);
      expect(await store.claim('key', newClaim())).toMatchObject({ state: 'completed' });
    });

    it('keeps the contract with a URL', async () => {
      expect(await brokenRules(() => server().url)).toEqual([]);
    });

    describe.each(POOLS.map(([name, options, session]) => ({ name, options, session })))(
      'on a pool with $name',
      ({ options, session }) => {
        it('keeps the contract', async () => {
          expect(await brokenRules(() => poolWith(options, session))).toEqual([]);
        });

        it('keeps follow-ups, and replaces a record', async () => {
          const store = await newStore(poolWith(options, session));
          const { outbox } = store;
          const row = newRow({ key: `a'\\?:b`, name: '🧾'.repeat(100), state: '"é?"' });
          await store.transaction((tx) => store.insertIn(tx, row.key, newClaim(), RECORD, [row]));
          const change = { version: 'second', name: 'É ', state: '[]' };
          expect({
            rows: await outbox.read(row.key),
            isUpdated: await outbox.update(row, change),
            names: await outbox.names(),
            due: (await outbox.due(['É ', 'É', 'é '], 10)).length,
            isRemoved: await outbox.remove({ ...row, ...change }),
            isReplaced: await store.replaceRecord(row.key, RECORD, { record: RECORD }),
          }).toEqual({
            rows: [{ ...row, dueIn: expect.any(Number) }],
            isUpdated: true,
            names: ['É '],
            due: 1,
            isRemoved: true,
            isReplaced: true,
          });
        });

        it('records in a transaction, and prunes', async () => {
          const store = await newStore(poolWith(options, session));
          const [key, claim] = [`a'\\?:b`, newClaim()];
          await store.claim(key, claim);
          await stopPruning(store);
          await store.complete('old', newClaim({ ttl: 0 }), RECORD);
          await store.transaction((tx) => store.completeIn(tx, key, claim, RECORD));
          expect({
            pruned: await store.prune(),
            entry: await store.get(key),
            warnings: await warningsOf(store),
          }).toEqual({
            pruned: 1,
            entry: { state: 'completed', fingerprint: 'same', record: RECORD },
            warnings: [],
          });
        });
      },
    );

    describe('set-up', () => {
      it('migrates from many instances at once', async () => {
        const [table, pool] = [`app.${newTable()}`, poolWith().promise()];
        const stores = keys(6).map(() => storeOn(pool, { table }));
        await Promise.all(stores.map((store) => store.migrate()));
        expect(await stores[0].claim('key', newClaim())).toEqual(ACQUIRED);
      });

      it("refuses another library's table by name", async () => {
        await server().pool.query('CREATE TABLE theirs (id integer)');
        const store = storeOn(server().url, { table: 'theirs' });
        const refusal = expect.stringContaining('"theirs" is not one that MysqlStore made');
        expect({
          migrate: (await failureOf(store.migrate())).message,
          claim: (await failureOf(store.claim('key', newClaim()))).message,
          warnings: await warningsOf(store),
        }).toEqual({ migrate: refusal, claim: refusal, warnings: [refusal] });
      });

      it('warns of a missing table, and of a missing right', async () => {
        const table = newTable();
        const store = storeOn(server().url, { table });
        expect(await warningsOf(store)).toEqual([expect.stringContaining('store.migrate()')]);
        await store.migrate();
        await server().pool.query("CREATE USER clerk@'127.0.0.1'");
        await server().pool.query("GRANT SELECT, INSERT, UPDATE ON app.* TO clerk@'127.0.0.1'");
        const clerks = storeOn(server().url.replace('root@', 'clerk@'), { table });
        await clerks.migrate();
        expect(await warningsOf(clerks)).toEqual([
          expect.stringContaining('DELETE command denied'),
        ]);
      });

      it('adds the outbox beside records that a transaction holds, and leaves their table as it is', async () => {
        const [old, tx] = [await newStore(), await begin()];
        await server().pool.query(`DROP TABLE \`${old.info.prefix}_outbox\``);
        await old.complete('key', newClaim(), RECORD);
        await old.insertIn(tx, 'step', newClaim(), RECORD);
        const definition = () => server().select(`SHOW CREATE TABLE ${old.table}`);
        const before = await definition();
        const store = storeOn(server().url, { table: old.info.prefix });
        await expect(store.outbox.names()).rejects.toThrow('store.migrate()');
        await store.migrate();
        expect({
          definition: await definition(),
          comment: /COMMENT='(.*)'/.exec(before[0]['Create Table'])?.[1],
          entry: await store.get('key'),
          isInserted: await store.outbox.insert(newRow()),
        }).toEqual({
          definition: before,
          comment: 'nestjs-idempotency 1',
          entry: { state: 'completed', fingerprint: 'same', record: RECORD },
          isInserted: true,
        });
      });

      it.each([
        { outbox: 'missing', change: 'DROP TABLE $outbox', advice: 'store.migrate()' },
        { outbox: 'denied', change: 'DO 0', advice: 'grant' },
        {
          outbox: 'partly denied',
          change: 'GRANT SELECT, INSERT, UPDATE ON $outbox TO $user',
          advice: 'DELETE',
        },
        {
          outbox: 'foreign',
          change:
            "ALTER TABLE $outbox COMMENT 'nestjs-idempotency 1'; GRANT ALL ON $outbox TO $user",
          advice: 'Rename it',
        },
      ])('with an outbox that is $outbox, only follow-ups fail', async ({ change, advice }) => {
        const table = (await newStore()).info.prefix!;
        const name = table.slice(0, 20);
        const script =
          `CREATE USER $user; GRANT SELECT, INSERT, UPDATE, DELETE ON \`${table}\` TO $user;
          GRANT SELECT, INSERT, UPDATE, DELETE ON \`${table}_leases\` TO $user; ${change}`
            .replaceAll('$user', `'${name}'@'127.0.0.1'`)
            .replaceAll('$outbox', `\`${table}_outbox\``);
        for (const sql of script.split(';')) await server().pool.query(sql);
        const store = storeOn(server().url.replace('root@', `${name}@`), { table });
        await store.migrate();
        const tx = await begin();
        await pay(tx);
        const errors = [
          await failureOf(store.outbox.read('key')),
          await failureOf(store.insertIn(tx, 'key', newClaim(), RECORD, [newRow()])),
        ];
        await failureOf(tx.commit());
        expect({
          advice: errors.map((error) => error instanceof NoOutboxError && error.message),
          effects: await server().effects(),
          warnings: await warningsOf(store),
          isWritten: await store.transaction((tx) => store.insertIn(tx, 'key', newClaim(), RECORD)),
        }).toEqual({
          advice: Array(2).fill(expect.stringContaining(advice)),
          effects: [],
          warnings: [],
          isWritten: true,
        });
      });

      it.each(['SET autocommit = 0', 'SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED'])(
        'refuses a pool after %s',
        async (session) => {
          const error = await failureOf(newStore(poolWith({}, session)));
          expect(error.message).toContain('needs connections with autocommit on');
        },
      );
    });

    it('prunes expired rows, but not one that is renewed or locked', async () => {
      const store = await newStore();
      const brief = newClaim({ ttl: 0 });
      const renewed = newClaim();
      await store.claim('renewed', renewed);
      await stopPruning(store);
      await Promise.all(keys(3).map((key) => store.complete(key, brief, RECORD)));
      await store.renew('renewed', renewed);
      await server().pool.query(`UPDATE ${store.table} SET expires_at = '2001-01-01'`);
      await store.insertIn(await begin(), 'key-1', newClaim(), RECORD);
      expect({ pruned: await store.prune(), renewed: await store.get('renewed') }).toEqual({
        pruned: 2,
        renewed: RUNNING,
      });
    });

    it('claims an expired key that is locked for a moment, as by pruning', async () => {
      const [pool, tx] = [poolWith().promise(), await begin()];
      const store = await newStore(pool.pool);
      await store.complete('key', newClaim({ ttl: 0 }), RECORD);
      await tx.query(`SELECT 1 FROM ${store.table} FOR UPDATE`);
      // The lock goes once the store has met it.
      const query = (options: { sql: string }) =>
        pool.query(options).finally(() => options.sql.includes('NOWAIT') && tx.commit());
      const watched = Object.assign(Object.create(pool), { query });
      const peer = storeOn(watched, { table: store.info.prefix });
      expect(await peer.claim('key', newClaim())).toEqual(ACQUIRED);
    });

    it('prunes by itself', async () => {
      const store = await newStore(poolWith(), { cleanupInterval: 20 });
      await store.claim('key', newClaim({ lease: 1, ttl: 1 }));
      const isEmpty = async () => !(await server().select(`SELECT 1 FROM ${store.table}`)).length;
      await until('the row to go', isEmpty);
    });

    it("stores a record of maxRecordSize, which follows the server's packet limit", async () => {
      await server().pool.query('SET GLOBAL max_allowed_packet = 262144');
      afterTest(() => server().pool.query('SET GLOBAL max_allowed_packet = DEFAULT'));
      const store = await newStore();
      const record = Buffer.alloc(store.maxRecordSize!, "'");
      const stored = keys(3).map((key) => store.complete(key, newClaim(), record));
      expect({ size: record.length, stored: await Promise.all(stored) }).toEqual({
        size: 126_976,
        stored: [true, true, true],
      });
    });

    it('replaces a record of maxRecordSize, and refuses follow-ups that no packet holds', async () => {
      await server().pool.query('SET GLOBAL max_allowed_packet = 262144');
      afterTest(() => server().pool.query('SET GLOBAL max_allowed_packet = DEFAULT'));
      const store = await newStore();
      const [old, record] = ['a', 'b'].map((fill) => Buffer.alloc(store.maxRecordSize!, fill));
      const write = (key: string, ids: string[]) => {
        const rows = ids.map((id) => newRow({ key, id, data: old }));
        return store.transaction((tx) => store.insertIn(tx, key, newClaim(), old, rows));
      };
      expect({
        isWritten: await write('key', ['one']),
        isReplaced: await store.replaceRecord('key', old, { record, token: 'new', ttl: 60_000 }),
        refusal: (await failureOf(write('other', ['one', 'two']))).message,
        other: await store.get('other'),
      }).toEqual({
        isWritten: true,
        isReplaced: true,
        refusal: expect.stringContaining('max_allowed_packet is 262144'),
        other: undefined,
      });
    });

    it(
      'finds due rows and names in a large outbox with as few reads as in a small one',
      async () => {
        const pool = poolWith({ connectionLimit: 1 }).promise();
        const { outbox, info } = await newStore(pool.pool);
        const table = `\`${info.prefix}_outbox\``;
        // The statistics stay those of an empty table, until they are asked for.
        await pool.query(`ALTER TABLE ${table} STATS_AUTO_RECALC = 0`);
        const fill = (prefix: string, thousands: number, each: number) => {
          const numbers = (count: number) =>
            `JSON_TABLE('${JSON.stringify(keys(count))}', '$[*]' COLUMNS (n FOR ORDINALITY))`;
          // Half are not due, and half are due under another name.
          return pool.query(`INSERT INTO ${table} (store_key, id, version, name, due_at, state, data)
          SELECT CONCAT('${prefix}', LPAD(a.n, 4, '0')), LPAD(b.n, 4, '0'), '', IF(b.n % 2, 'paid', 'other'),
            IF(b.n % 2, '2999-01-01', '2001-01-01'), '{}', ''
          FROM ${numbers(thousands)} a STRAIGHT_JOIN ${numbers(each)} b`);
        };
        async function readsOf(action: () => Promise<unknown[]>) {
          const count = async () => {
            const [rows] = await pool.query(`SHOW SESSION STATUS WHERE Variable_name
            RLIKE '^Handler_(read_(first|key|next|prev|last)|icp_attempts)$'`);
            return (rows as { Value: string }[]).reduce((sum, { Value }) => sum + Number(Value), 0);
          };
          const before = await count();
          return { found: (await action()).length, reads: (await count()) - before };
        }
        const costs = async () => ({
          due: await readsOf(() => outbox.due(['paid', 'refund'], 5)),
          limited: await readsOf(() => outbox.due(['other'], 3)),
          names: await readsOf(() => outbox.names()),
        });
        await outbox.insert(newRow());
        await fill('a', 1, 10);
        const small = await costs();
        await fill('b', IS_LONG_RUN ? 2000 : 50, 1000);
        const stale = await costs();
        await pool.query(`ANALYZE TABLE ${table}`);
        const page = await readsOf(() => outbox.page({ key: 'b0040', id: '0900' }));
        expect({ stale, fresh: await costs() }).toEqual({ stale: small, fresh: small });
        expect([small.due.found, small.names.found, page.found]).toEqual([1, 2, 500]);
        expect(Math.max(small.due.reads, page.reads - page.found)).toBeLessThan(10);
      },
      IS_LONG_RUN ? 240_000 : undefined,
    );

    it('fails only the key at fault in a batch, and quotes no record', async () => {
      const store = await newStore();
      await server().pool.query(
        `ALTER TABLE ${store.table} ADD CHECK (id <> 'key-1' OR record IS NULL)`,
      );
      const claim = newClaim();
      await Promise.all(keys(3).map((key) => store.claim(key, claim)));
      const outcomes = await Promise.allSettled(
        keys(3).map((key) => store.complete(key, claim, RECORD)),
      );
      expect(outcomes.map(({ status }) => status)).toEqual(['fulfilled', 'rejected', 'fulfilled']);
      const inTx = await failureOf(store.completeIn(await begin(), 'key-1', claim, RECORD));
      expect(inspect([outcomes, inTx], { depth: 9 })).not.toContain(RECORD.toString('hex'));
    });

    it('lets no deadlock surface while keys are claimed, released and pruned in a crowd', async () => {
      const store = await newStore();
      const holders = new Set<string>();
      let overlaps = 0;
      const churn = async (_name: string, caller: number) => {
        for (let round = 0; round < 15; round++) {
          const [key, claim] = [`key-${(caller + round) % 4}`, newClaim()];
          await store.claim(`expired-${caller}-${round}`, newClaim({ lease: 0, ttl: 0 }));
          if (caller === 0) await store.prune();
          if ((await store.claim(key, claim)).state !== 'acquired') continue;
          if (holders.has(key)) overlaps++;
          holders.add(key);
          await store.renew(key, claim);
          holders.delete(key);
          await store.release(key, claim);
        }
      };
      await Promise.all(keys(16).map(churn));
      expect({ overlaps }).toEqual({ overlaps: 0 });
    });

    describe('while a transaction holds a key', () => {
      it('a duplicate, a renewal and commitStatus do not wait, and a lapsed lease is not taken over', async () => {
        const [store, tx, claim] = [await newStore(), await begin(), newClaim({ lease: 0 })];
        await store.claim('key', claim);
        await store.completeIn(tx, 'key', claim, RECORD);
        expect({
          duplicate: await store.claim('key', newClaim()),
          renewed: await store.renew('key', claim),
          fate: await store.commitStatus('key', claim),
          complete: (await failureOf(store.complete('key', claim, RECORD))).message,
        }).toEqual({
          duplicate: RUNNING,
          renewed: true,
          fate: 'open',
          complete: expect.stringContaining('locked'),
        });
        await tx.rollback();
        expect(await store.commitStatus('key', claim)).toBe('rolled back');
      });

      it('deleteIf does not wait, and leaves the key', async () => {
        const [store, tx, claim] = [await newStore(), await begin(), newClaim()];
        await store.claim('key', claim);
        await store.completeIn(tx, 'key', claim, RECORD);
        expect(await store.deleteIf('key', 'running')).toBe(false);
      });

      it('replaceRecord does not wait, and leaves the record', async () => {
        const [store, tx] = [await newStore(), await begin()];
        await store.complete('key', newClaim(), RECORD);
        await tx.query(`SELECT 1 FROM ${store.table} FOR UPDATE`);
        expect(await store.replaceRecord('key', RECORD, { record: Buffer.from('new') })).toBe(
          false,
        );
      });

      it('the other keys of a batch are claimed and completed', async () => {
        const [store, tx, claim] = [await newStore(), await begin(), newClaim()];
        await store.claim('key-2', claim);
        await store.completeIn(tx, 'key-2', claim, RECORD);
        await store.insertIn(tx, 'key-4', claim, RECORD);
        const others = <T>(all: T[]) => Promise.all([all[0], all[1], all[3], all[5]]);
        const claims = keys(6).map((key) => store.claim(key, claim));
        expect(await others(claims)).toEqual(Array(4).fill(ACQUIRED));
        const writes = keys(6).map((key) => store.complete(key, claim, RECORD).catch(() => false));
        expect(await others(writes)).toEqual(Array(4).fill(true));
        await tx.commit();
        await Promise.all([...claims, ...writes]);
      });
    });

    describe("in the app's transaction", () => {
      const startApp = async (module = {}) =>
        (await startContext({ module: { store: await newStore(), ...module } })).service;

      /** Makes `tx` the victim of a real deadlock, and swallows the error. */
      async function loseDeadlock(tx: PoolConnection) {
        const table = `\`${newTable()}\``;
        await server().pool.query(`CREATE TABLE ${table} (id integer PRIMARY KEY)`);
        const rival = await begin();
        // The server rolls back the transaction that has written less.
        const many = keys(50).map((_key, index) => `(${index + 2})`);
        await rival.query(`INSERT INTO ${table} VALUES ${many.join()}`);
        await tx.query(`INSERT INTO ${table} VALUES (1)`);
        const [error] = await Promise.all([
          failureOf(tx.query(`INSERT INTO ${table} VALUES (2)`)),
          rival.query(`INSERT INTO ${table} VALUES (1)`),
        ]);
        await rival.rollback();
        expect(error.code).toBe('ER_LOCK_DEADLOCK');
      }

      it.each([
        { order: 'descending', width: 1, keyOf: (number) => `key-${999 - number}` },
        { order: 'random', width: 1, keyOf: (number) => `key-${chance(number)}` },
        { order: 'random', width: 4, keyOf: (number) => `key-${chance(number)}` },
      ])(
        'records $order keys, $width at a time, and leaves no gap lock in the way of a claim',
        async ({ width, keyOf }) => {
          const store = storeOn(server().url, { table: newTable() });
          await store.migrate();
          const [first, second] = [await begin(), await begin()];
          async function record(number) {
            const [tx, key, claim] = [number % 2 ? first : second, keyOf(number), newClaim()];
            expect({ key, ...(await store.claim(key, claim)) }).toEqual({ key, ...ACQUIRED });
            // The records fill many pages.
            await store.insertIn(tx, `${key}:step`, claim, Buffer.alloc(1000, 'x'));
            await store.completeIn(tx, key, claim, Buffer.alloc(1000, 'x'), [newRow({ key })]);
            expect({ key, fate: await store.commitStatus(key, claim) }).toEqual({
              key,
              fate: 'open',
            });
          }
          for (let done = 0; done < 148; done += width) {
            await Promise.all(Array.from({ length: width }, (_, index) => record(done + index)));
          }
          await Promise.all([first.commit(), second.commit()]);
          expect({
            pruned: await store.prune(),
            rows: (await server().select(`SELECT 1 FROM \`${store.info.prefix}\``)).length,
          }).toEqual({ pruned: 0, rows: 148 * 2 });
        },
      );

      it('leaves no gap lock in the outbox, whatever is done to the rows around its own', async () => {
        const store = storeOn(server().url, { table: newTable() });
        await store.migrate();
        const { outbox } = store;
        const tx = await begin();
        // The rows fill many pages.
        const rowOf = (key: string) => newRow({ key, data: Buffer.alloc(2000) });
        for (let number = 0; number < 60; number++) {
          const key = `key-${chance(number)}`;
          const [before, own, after] = ['a', 'b', 'c'].map((end) => rowOf(key + end));
          await store.insertIn(tx, own.key, newClaim(), RECORD, [own]);
          const change = { version: 'second', name: 'paid', state: '{}', dueIn: -number };
          expect([
            await outbox.remove(before),
            await outbox.update(before, change),
            await outbox.remove(own),
            await outbox.insert(before),
            await outbox.insert(before),
            await outbox.insert(after),
            await outbox.update(before, change),
            await outbox.remove(after),
          ]).toEqual([false, false, false, true, false, true, true, true]);
        }
        // Only an explicit lock can spread to a gap, and with the outbox alone the server counts none.
        const counted = await begin();
        await outbox.insertIn(counted, [rowOf('m')], ['TRUE']);
        await tx.commit();
        await outbox.remove(rowOf('l'));
        await outbox.insert(rowOf('l'));
        await outbox.update(rowOf('l'), { version: 'first', name: 'other', state: '{}' });
        await outbox.remove(rowOf('l'));
        const [{ Status }] = await server().select('SHOW ENGINE INNODB STATUS');
        expect(Status.match(/\d+ row lock\(s\), undo/g)).toEqual(['0 row lock(s), undo']);
      });

      it('commits thousands of follow-ups with one more statement, and none without them', async () => {
        const [store, tx] = [await newStore(), await begin()];
        const rows = keys(3000).map((id) => newRow({ id }));
        let statements = 0;
        const counted = (sql: string, values: unknown[]) => (statements++, tx.query(sql, values));
        await store.insertIn(counted, 'none', newClaim(), RECORD, []);
        const without = statements;
        await store.insertIn(counted, 'key', newClaim(), RECORD, rows);
        await tx.commit();
        expect({
          without,
          withRows: statements - without,
          rows: (await store.outbox.read('key')).length,
        }).toEqual({ without: 2, withRows: 3, rows: 3000 });
      });

      it.each([0, 1, 2])(
        'an unseen deadlock before statement %i leaves no follow-up',
        async (at) => {
          const [store, tx, claim] = [await newStore(), await begin(), newClaim()];
          // The key has a record with this token already, so only the transaction's own mark can tell.
          await store.complete('key', claim, RECORD);
          await tx.query("SET sql_mode = ''");
          let count = 0;
          const unlucky = async (sql: string, values: unknown[]) => {
            if (count++ === at) await loseDeadlock(tx);
            return tx.query(sql, values);
          };
          const rows = keys(2).map((id) => newRow({ id }));
          expect({
            isWritten: await store
              .completeIn(unlucky, 'key', claim, RECORD, rows)
              .catch(() => false),
            rows: await store.outbox.read('key'),
          }).toEqual({ isWritten: false, rows: [] });
        },
      );

      it('nothing commits after a follow-up is refused, and no error quotes its data', async () => {
        const [store, tx] = [await newStore(), await begin()];
        await server().pool.query(
          `ALTER TABLE \`${store.info.prefix}_outbox\` ADD CHECK (name = 'paid')`,
        );
        const [good, bad] = [newRow(), newRow({ id: 'bad', name: 'bad', data: RECORD })];
        await store.outbox.insert(good);
        await pay(tx);
        const errors = [
          await failureOf(store.outbox.insert(bad)),
          await failureOf(store.outbox.update(good, { ...bad, version: 'second' })),
          await failureOf(store.insertIn(tx, 'key', newClaim(), Buffer.from('done'), [good, bad])),
        ];
        await failureOf(tx.commit());
        expect(await server().effects()).toEqual([]);
        expect(inspect(errors, { depth: 9 })).not.toMatch(
          RegExp(`secret|${RECORD.toString('hex')}`),
        );
      });

      it('work that a swallowed deadlock has rolled back is not recorded', async () => {
        const service = await startApp();
        const unlucky = ({ tx }: Attempt<PoolConnection>) => pay(tx).then(() => loseDeadlock(tx));
        await failureOf(service.run('key', unlucky, transactional));
        expect({
          retry: await service.run(
            'key',
            ({ tx }: Attempt<PoolConnection>) => pay(tx),
            transactional,
          ),
          effects: await server().effects(),
        }).toEqual({ retry: { value: 'receipt', replayed: false }, effects: ['payment'] });
      });

      it.each([0, 1])("a rollback before the store's statement %i records nothing", async (at) => {
        const [store, tx, claim] = [await newStore(), await begin(), newClaim()];
        await store.claim('key', claim);
        let count = 0;
        const interrupted = async (sql: string, values: unknown[]) => {
          if (count++ === at) await tx.rollback();
          return tx.query(sql, values);
        };
        expect({
          isWritten: await store.completeIn(interrupted, 'key', claim, RECORD).catch(() => false),
          entry: await store.get('key'),
        }).toEqual({ isWritten: false, entry: RUNNING });
      });

      it('a step whose transaction rolls back just before its write is not said to be written', async () => {
        const [store, tx] = [await newStore(), await begin()];
        const interrupted = async (sql: string, values: unknown[]) => {
          if (sql.startsWith('UPDATE')) await tx.rollback();
          return tx.query(sql, values);
        };
        await failureOf(store.insertIn(interrupted, 'step', newClaim(), RECORD));
        expect(await store.get('step')).toBeUndefined();
      });

      it('nothing commits after a lost claim, not even what is written next', async () => {
        const [store, tx] = [await newStore(), await begin()];
        await pay(tx, 'before');
        const isWritten = await store.completeIn(tx, 'key', newClaim(), RECORD);
        await failureOf(pay(tx, 'after'));
        await failureOf(tx.commit());
        expect({ isWritten, effects: await server().effects() }).toEqual({
          isWritten: false,
          effects: [],
        });
      });

      it('a lost lease frees the locks of work that still runs, whose later writes fail', async () => {
        const stuck = gate();
        const service = await startApp({
          lease: 300,
          transactions: { run: (work) => inTransaction(server().pool, work) },
        });
        const slow = ({ tx }: Attempt<PoolConnection>) =>
          pay(tx)
            .then(stuck.pass)
            .then(() => pay(tx, 'late'));
        const failure = failureOf(service.run('key', slow, transactional));
        await stuck.reached;
        await service.forget('key');
        await until('the transaction to end', async () => !(await server().openTransactions()));
        stuck.open();
        expect({ code: (await failure).code, effects: await server().effects() }).toEqual({
          code: 'IDEMPOTENCY_KEY_IN_USE',
          effects: [],
        });
      });

      it('only one of two attempts commits a step', async () => {
        const [store, first, second] = [await newStore(), await begin(), await begin()];
        await store.insertIn(first, 'step', newClaim(), RECORD);
        const late = store.insertIn(second, 'step', newClaim(), RECORD);
        await first.commit();
        expect(await late).toBe(false);
      });

      it('a callback connection that uses another database records in the right table', async () => {
        await server().pool.query('CREATE DATABASE tenant');
        const tx = mysql.createConnection(server().url.replace(/app$/, 'tenant'));
        afterTest(() => tx.destroy());
        await tx.promise().beginTransaction();
        const service = await startApp();
        await service
          .run(
            'other',
            (attempt) =>
              attempt.completeIn(tx, 'early').then(() => tx.promise().commit().then(down)),
            { process: 'default' },
          )
          .catch(() => undefined);
        expect(await service.execute('other', down, { process: 'default' })).toBe('early');
      });

      it('a connection with autocommit off is refused', async () => {
        const [store, tx] = [await newStore(), await begin()];
        await tx.query('SET autocommit = 0');
        const withNoFlags = (sql: string) => tx.query(sql).then(() => 0);
        for (const given of [tx, withNoFlags]) {
          await expect(store.checkTransaction(given)).rejects.toThrow('autocommit on');
        }
      });
    });
  });
}

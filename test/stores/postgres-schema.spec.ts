import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import { NestFactory } from '@nestjs/core';
import { IdempotencyService } from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import pg from 'pg';
import { idempotencyOn } from '../../docs/snippets/postgres.js';
import { startContext } from '../support/apps.js';
import { startPostgres } from '../support/servers/postgres.js';
import { until } from '../support/servers/process.js';
import { inTransaction, migratedStore, poolFor } from '../support/stores.js';
import { afterTest, describeWith, failureOf, warningsOf } from '../support/tools.js';

const RECORD = Buffer.from([0, 255, 128, 10]);
const claimBy = (token) => ({
  token,
  fingerprint: '',
  lease: 60_000,
  ttl: 60_000,
  mayTakeOver: true,
});

describeWith(['postgres'], 'PostgresStore', () => {
  let url: string, pool: pg.Pool;
  beforeAll(async () => void (pool = poolFor(({ url } = await startPostgres()).url)));
  afterAll(() => pool.end());

  function otherPool(options, connectionString = url) {
    const other = poolFor(connectionString, options);
    afterTest(() => other.end());
    return other;
  }

  it("runs the manual's set-up", async () => {
    await pool.query('CREATE DATABASE manual');
    const module = idempotencyOn(new URL('/manual', url).href);
    const app = await NestFactory.createApplicationContext(module);
    afterTest(() => app.close());
    let runs = 0;
    const call = () =>
      app.get(IdempotencyService).execute('order', () => ++runs, { process: 'default' });
    expect({ answers: [await call(), await call()], runs }).toEqual({ answers: [1, 1], runs: 1 });
  });

  it.each([
    ['leaves every value as text', { types: { getTypeParser: () => (text) => text } }],
    [
      'parses bytes its own way',
      { types: { getTypeParser: (oid) => (oid === 17 ? String : pg.types.getTypeParser(oid)) } },
    ],
    ['asks for binary results', { binary: true }],
  ])('works on a pool that %s', async (_name, options) => {
    const store = await migratedStore(otherPool(options));
    const { service } = await startContext({ module: { store } });
    const call = (key, transactional) =>
      service.run(key, ({ takeover }) => ({ takeover, bytes: RECORD }), {
        process: 'default',
        transactional,
      });
    const calls = () => Promise.all([call('a', false), call('b', false), call('c', true)]);
    await calls();
    const replay = { value: { takeover: false, bytes: RECORD }, replayed: true };
    expect({
      together: await calls(),
      alone: await call('a', false),
      inspected: (await service.inspect('a'))?.value,
      warnings: await warningsOf(store),
    }).toEqual({
      together: [replay, replay, replay],
      alone: replay,
      inspected: replay.value,
      warnings: [],
    });
  });

  describe('its schema', () => {
    const commentOf = async (table) =>
      (await pool.query(`SELECT obj_description($1::regclass, 'pg_class') AS text`, [table]))
        .rows[0].text;

    it("is not taken for another library's while a second instance is creating it", async () => {
      // Its snapshot is older than the table, as that of a statement which is under way.
      const early = otherPool({ max: 1 });
      await early.query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
      await new PostgresStore(pool, { table: 'racing' }).migrate();
      const warnings = await warningsOf(new PostgresStore(early, { table: 'racing' }));
      await early.query('ROLLBACK');
      expect(warnings).toEqual([expect.stringContaining('migrate()')]);
    });

    it('is upgraded in place from the first release, beside an open transaction, and its columns stay', async () => {
      await pool.query(readFileSync('test/fixtures/v1/postgres.sql', 'utf8'));
      const columns = async () =>
        (await pool.query('TABLE idempotency_records')).fields.map(({ name }) => name);
      const [before, store] = [await columns(), new PostgresStore(pool)];
      await store.complete('old', claimBy('t'), RECORD);
      await inTransaction(pool, async (tx) => {
        await tx.query('UPDATE idempotency_records SET takeover = false');
        await Promise.all([store.migrate(), new PostgresStore(pool).migrate()]);
      });
      expect({
        comment: await commentOf('idempotency_records'),
        columns: await columns(),
        old: (await store.get('old'))?.state,
      }).toEqual({
        comment: 'nestjs-idempotency schema 1',
        columns: before,
        old: 'completed',
      });
    });

    it.each([
      ['theirs', 'key text PRIMARY KEY, response jsonb, expires_at timestamptz'],
      [
        'alike',
        'key text, token text, fingerprint text, takeover boolean, lease_end timestamptz, expires_at timestamptz, record jsonb',
      ],
    ])(
      "refuses another library's table (%s) by name, and leaves it alone",
      async (table, columns) => {
        await pool.query(`CREATE TABLE ${table} (${columns})`);
        const store = new PostgresStore(pool, { table });
        const message = expect.stringMatching(
          new RegExp(`"${table}" is not this library's.*record bytea`),
        );
        expect({
          error: (await failureOf(store.migrate())).message,
          warnings: await warningsOf(store),
          relations: (
            await pool.query('SELECT FROM pg_class WHERE relname ~ $1', [
              `^${table}_(leases|expiry)`,
            ])
          ).rowCount,
        }).toEqual({ error: message, warnings: [message], relations: 0 });
      },
    );

    it('is refused if a later release has changed it', async () => {
      const store = await migratedStore(pool, { table: 'later' });
      await pool.query(`COMMENT ON TABLE later IS 'nestjs-idempotency schema 9'`);
      await expect(store.migrate()).rejects.toThrow(/schema 9, from a later release/);
    });

    it('may be partitioned, and each key still keeps its own record', async () => {
      await migratedStore(pool, { table: 'model' });
      await pool.query(`
        CREATE TABLE parted (LIKE model INCLUDING ALL) PARTITION BY LIST (key);
        CREATE TABLE parted_a PARTITION OF parted FOR VALUES IN ('a');
        CREATE TABLE parted_rest PARTITION OF parted DEFAULT`);
      const store = await migratedStore(pool, { table: 'parted' });
      const each = (act) => Promise.all(['a', 'b'].map(act));
      await each((key) => store.claim(key, claimBy(key)));
      await each((key) => store.complete(key, claimBy(key), Buffer.from(key)));
      const records = await each(async (key) => (await store.get(key))?.['record'].toString());
      await pool.query(`UPDATE parted SET expires_at = now() + (key = 'b')::int * interval '1h'`);
      await store.prune();
      const { rows } = await pool.query('SELECT key FROM parted');
      expect({ records, rows }).toEqual({ records: ['a', 'b'], rows: [{ key: 'b' }] });
    });

    it('is warned of if the role may not use it', async () => {
      await pool.query('CREATE ROLE guest LOGIN; CREATE SCHEMA closed');
      const guest = otherPool({}, url.replace('app@', 'guest@'));
      for (const table of ['guarded', 'closed.guarded']) await migratedStore(pool, { table });
      await pool.query(
        'GRANT SELECT, INSERT ON guarded TO guest; GRANT ALL ON guarded_leases TO guest',
      );
      await pool.query('COMMENT ON TABLE guarded IS NULL');
      const store = new PostgresStore(guest, { table: 'guarded' });
      await store.migrate();
      expect({
        table: await warningsOf(store),
        schema: await warningsOf(new PostgresStore(guest, { table: 'closed.guarded' })),
      }).toEqual({
        table: [expect.stringMatching(/may not use the table "guarded".*UPDATE, DELETE/)],
        schema: [expect.stringMatching(/may not use.*schema closed/)],
      });
    });
  });

  describe('a batch', () => {
    const KEYS = ['a', 'odd', 'z'];

    it('takes one statement for its claims, and one for its results', async () => {
      let statements = 0;
      const counted = {
        totalCount: 0,
        connect: () => pool.connect(),
        query: (sql, values?) => {
          // Pruning and the check of the table's size go on in the background.
          if (!/^DELETE|pg_relation_size/.test(sql)) statements++;
          return pool.query(sql, values);
        },
      };
      const { service } = await startContext({
        module: { store: await migratedStore(counted as pg.Pool) },
      });
      await service.execute('first', () => 0, { process: 'default' });
      const calls = () =>
        Promise.all(
          Array.from({ length: 16 }, (_, key) =>
            service.execute(key, () => key, { process: 'default' }),
          ),
        );
      statements = 0;
      const [values, replays] = [await calls(), await calls()];
      expect({ replays, statements }).toEqual({ replays: values, statements: 3 });
    });

    it('is prepared only while the table is large', async () => {
      const single = otherPool({ max: 1 });
      const store = await migratedStore(single, { table: 'growing' });
      let round = 0;
      async function isBatchPrepared() {
        const sql = `SELECT coalesce(sum(generic_plans + custom_plans), 0) AS uses
          FROM pg_prepared_statements WHERE statement LIKE '%unnest%'`;
        const uses = async () => (await single.query(sql)).rows[0].uses;
        const before = await uses();
        await Promise.all(KEYS.map((key) => store.claim(`${key}${round++}`, claimBy(key))));
        return (await uses()) !== before;
      }
      expect([await isBatchPrepared(), await isBatchPrepared()]).toEqual([false, false]);
      await single.query(
        `INSERT INTO growing SELECT n, '', '', false, now(), now() + '1h' FROM generate_series(1, 30000) n`,
      );
      await until('a batch to be prepared', isBatchPrepared);
      await single.query('TRUNCATE growing');
      await until('a batch not to be prepared', async () => !(await isBatchPrepared()));
    });

    it.each([
      [
        'has locked',
        async (store, tx) => (
          await store.claim('odd', claimBy('odd')),
          tx.query('SELECT FROM locked FOR UPDATE')
        ),
      ],
      ['has inserted', (store, tx) => store.insertIn(tx, 'odd', claimBy('other'), RECORD)],
    ])('goes on without a key that an open transaction %s', async (_name, hold) => {
      const store = await migratedStore(pool, { table: 'locked' });
      await pool.query('TRUNCATE locked');
      const all: Promise<boolean>[] = [];
      await inTransaction(pool, async (tx) => {
        await hold(store, tx);
        for (const key of KEYS) {
          all.push(
            store.claim(key, claimBy(key)).then(() => store.complete(key, claimBy(key), RECORD)),
          );
        }
        expect(await Promise.all([all[0], all[2]])).toEqual([true, true]);
      });
      await all[1];
      expect((await store.get('odd'))?.state).toBe('completed');
    });

    it.each([`key <> 'odd'`, `key <> 'odd' OR record IS NULL`])(
      'fails only the key that breaks CHECK (%s)',
      async (rule) => {
        const store = await migratedStore(pool);
        await pool.query(`ALTER TABLE "${store.info.prefix}" ADD CHECK (${rule})`);
        const outcomes = await Promise.allSettled(
          KEYS.map((key) => store.claim(key, claimBy(key))).map((_, index, claims) =>
            Promise.allSettled(claims).then(() =>
              store.complete(KEYS[index], claimBy(KEYS[index]), RECORD),
            ),
          ),
        );
        expect(outcomes.map(({ status }) => status)).toEqual([
          'fulfilled',
          'rejected',
          'fulfilled',
        ]);
      },
    );
  });
});

// What is particular to PostgreSQL's outbox. Its contract is in outbox.spec.ts.
import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import type pg from 'pg';
import { NoOutboxError, type OutboxRow } from '../../lib/follow-ups/outbox.js';
import { startContext } from '../support/apps.js';
import { startPgBouncer, startPostgres, type Database } from '../support/servers/postgres.js';
import { within } from '../support/servers/process.js';
import { claimOf } from '../support/store-contract.js';
import { inTransaction, migratedStore, poolFor } from '../support/stores.js';
import { IS_LONG_RUN } from '../support/tier.js';
import { afterTest, describeWith, failureOf, logged } from '../support/tools.js';

const FIRST_SCHEMA = readFileSync('test/fixtures/v1/postgres.sql', 'utf8');
const SCHEMA = readFileSync('postgres.sql', 'utf8');
const OUTBOX = 'idempotency_records_outbox';
const [CLAIM, RECORD] = [claimOf('token'), Buffer.from('receipt')];
const ROW: OutboxRow = {
  key: 'key',
  id: 'a',
  version: 'v1',
  name: 'paid',
  dueIn: 0,
  state: '{}',
  data: RECORD,
};

describeWith(['postgres', 'pgbouncer'], "PostgresStore's outbox", () => {
  let database: Database, root: pg.Pool;
  beforeAll(async () => void (root = poolFor((database = await startPostgres()).url)));
  afterAll(() => root.end());

  function connect(url: string, options?: pg.PoolConfig) {
    const pool = poolFor(url, options);
    afterTest(() => pool.end());
    return pool;
  }

  /** A pool that notes each statement. */
  function watch(pool: Pick<pg.Pool, 'query'>) {
    const sent: [string, unknown[]?][] = [];
    const query = (sql: string, values?: unknown[]) => (
      sent.push([sql, values]),
      pool.query(sql, values)
    );
    return { sent, pool: { totalCount: 0, connect: () => root.connect(), query } };
  }

  describe('in a database of the first release', () => {
    let schemas = 0;

    /** The old tables with a record, in a schema of their own, and a role that may use them and no more. */
    async function createOld() {
      const name = `s${++schemas}`;
      const options = `-c search_path=${name}`;
      const owner = connect(database.url, { options });
      await owner.query(`CREATE SCHEMA ${name}; ${FIRST_SCHEMA};
        CREATE ROLE ${name} LOGIN; GRANT USAGE ON SCHEMA ${name} TO ${name};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA ${name} TO ${name}`);
      await new PostgresStore(owner).complete('old', CLAIM, RECORD);
      return { name, owner, app: connect(database.url.replace('app@', `${name}@`), { options }) };
    }

    const RECORDS = `SELECT xmin::text, *, obj_description(tableoid) AS comment FROM idempotency_records`;

    /** An app with no follow-ups must notice nothing. Gives the advice that one with follow-ups would get. */
    async function expectOnlyFollowUpsToFail(pool: pg.Pool) {
      const store = new PostgresStore(pool);
      await store.migrate();
      const { service } = await startContext({ module: { store } });
      const options = { process: 'pay', transactional: true };
      const calls = [1, 2].map((run) => () => service.execute('key', () => run, options));
      const { outbox } = store;
      const errors = await Promise.all([
        ...[
          outbox.insert(ROW),
          outbox.update(ROW, ROW),
          outbox.remove(ROW),
          outbox.read('key'),
          outbox.due(['paid'], 1),
          outbox.names(),
          outbox.page(),
        ].map((call) => failureOf(call)),
        inTransaction(pool, (tx) => failureOf(store.insertIn(tx, 'step', CLAIM, RECORD, [ROW]))),
      ]);
      expect({
        answers: [await calls[0](), await calls[1]()],
        log: [...logged('warn'), ...logged('error')],
        step: await store.get('step'),
        otherErrors: errors.filter((error) => !(error instanceof NoOutboxError)),
      }).toEqual({ answers: [1, 1], log: [], step: undefined, otherErrors: [] });
      return { outbox, advice: errors.map(({ message }) => message) };
    }
    const all = (pattern: RegExp) => Array(8).fill(expect.stringMatching(pattern));

    it('is added by many instances at once, with no lock on the old tables and no change to them', async () => {
      const { owner } = await createOld();
      await owner.query(`COMMENT ON TABLE idempotency_records IS 'nestjs-idempotency schema 1'`);
      const before = (await owner.query(RECORDS)).rows;
      const stores = [1, 2, 3, 4].map(() => new PostgresStore(owner));
      await inTransaction(owner, async (tx) => {
        await tx.query('LOCK idempotency_records, idempotency_records_leases');
        await within('migrate()', () => Promise.all(stores.map((each) => each.migrate())), 5000);
      });
      expect({
        records: (await owner.query(RECORDS)).rows,
        isInserted: await stores[0].outbox.insert(ROW),
      }).toEqual({ records: before, isInserted: true });
    });

    it('is added by postgres.sql, which may run again', async () => {
      const { owner } = await createOld();
      const [before, { outbox }] = [(await owner.query(RECORDS)).rows, new PostgresStore(owner)];
      await owner.query(SCHEMA);
      await outbox.insert(ROW);
      await owner.query(SCHEMA);
      expect({
        records: (await owner.query(RECORDS)).rows,
        names: await outbox.names(),
      }).toEqual({ records: before, names: ['paid'] });
    });

    it("is added beside the records, whatever comes first in an instance's path", async () => {
      const { name, owner } = await createOld();
      const other = connect(database.url, { options: `-c search_path=public,${name}` });
      const store = new PostgresStore(other);
      await store.migrate();
      await inTransaction(other, (tx) => store.insertIn(tx, 'key', CLAIM, RECORD, [ROW]));
      expect(await new PostgresStore(owner).outbox.names()).toEqual(['paid']);
    });

    it('may be missing, for a role that cannot create it', async () => {
      const { app } = await createOld();
      const { advice } = await expectOnlyFollowUpsToFail(app);
      expect(advice).toEqual(all(/_outbox.* does not exist.*migrate\(\).*postgres\.sql/));
    });

    it('may be missing on a server that takes no writes', async () => {
      const { name, owner } = await createOld();
      await owner.query(`COMMENT ON TABLE idempotency_records IS 'nestjs-idempotency schema 1'`);
      const options = `-c search_path=${name} -c default_transaction_read_only=on`;
      const store = new PostgresStore(connect(database.url, { options }));
      await store.migrate();
      expect((await store.get('old'))?.state).toBe('completed');
    });

    it('may be denied, and works as soon as its advice is followed', async () => {
      const { name, owner, app } = await createOld();
      await new PostgresStore(owner).migrate();
      const { outbox, advice } = await expectOnlyFollowUpsToFail(app);
      expect(advice).toEqual(all(/GRANT .* ON .*_outbox/));
      await owner.query(`GRANT SELECT, INSERT, UPDATE ON ${OUTBOX} TO ${name}`);
      await expect(outbox.due(['paid'], 1)).rejects.toThrow(NoOutboxError);
      await owner.query(/GRANT.*;/.exec(advice[0])![0].replace(/<.*>/, name));
      expect(await outbox.insert(ROW)).toBe(true);
    });

    it("may be another library's, which is left as it is", async () => {
      const { owner } = await createOld();
      await owner.query(`CREATE TABLE ${OUTBOX} (id serial, name text, due_at timestamptz);
        CREATE ROLE anon; GRANT ALL ON ${OUTBOX} TO anon; GRANT USAGE ON SCHEMA s${schemas} TO anon`);
      const shape = `SELECT relacl::text, relhasindex, relnatts FROM pg_class WHERE oid = '${OUTBOX}'::regclass`;
      const before = (await owner.query(shape)).rows;
      const { advice } = await expectOnlyFollowUpsToFail(owner);
      expect({ advice, shape: (await owner.query(shape)).rows }).toEqual({
        advice: all(/_outbox.* not this library's/),
        shape: before,
      });
    });

    it('says so if it is dropped while the app runs', async () => {
      const { owner } = await createOld();
      const store = new PostgresStore(owner);
      await store.migrate();
      await store.outbox.names();
      await owner.query(`DROP TABLE ${OUTBOX}`);
      await expect(store.outbox.read('key')).rejects.toThrow(/_outbox.* does not exist/);
    });
  });

  it('adds no statement and two parameters to a transaction, for any number of rows', async () => {
    const store = await migratedStore(root);
    async function send(count: number) {
      const rows = Array.from({ length: count }, (_, id) => ({ ...ROW, id: `${count}-${id}` }));
      return inTransaction(root, async (tx) => {
        const { sent, pool } = watch(tx);
        await store.insertIn(pool, `key${count}`, CLAIM, RECORD, rows);
        return sent.map(([sql, values]) => [sql.includes('_outbox'), values?.length]);
      });
    }
    expect({ none: await send(0), many: await send(10_000) }).toEqual({
      none: [
        [false, 0],
        [false, 6],
      ],
      many: [
        [false, 0],
        [true, 8],
      ],
    });
  });

  it('reads the keys of calls that arrive together in one statement', async () => {
    const { sent, pool } = watch(root);
    const { outbox } = await migratedStore(pool as pg.Pool);
    await outbox.insert(ROW);
    sent.length = 0;
    const rows = await Promise.all(['a', 'key', 'z'].map((key) => outbox.read(key)));
    expect({ rows: rows.map(({ length }) => length), statements: sent.length }).toEqual({
      rows: [0, 1, 0],
      statements: 1,
    });
  });

  it('has one winner of each race behind PgBouncer, with SERIALIZABLE as the default', async () => {
    await root.query('ALTER ROLE app SET default_transaction_isolation = serializable');
    afterTest(() => root.query('ALTER ROLE app RESET default_transaction_isolation'));
    const pool = connect((await startPgBouncer(database)).url);
    const store = await migratedStore(pool);
    const { outbox } = store;
    // The first claim finds the tables, before transactions take every connection.
    await store.claim('first', CLAIM);
    const wins = async (write: () => Promise<boolean>) =>
      (await Promise.all([write(), write(), write()])).filter(Boolean).length;
    async function live(key: string) {
      const [row, undo] = [
        { ...ROW, key },
        { ...ROW, key, id: 'undo' },
      ];
      await inTransaction(pool, (tx) => store.insertIn(tx, key, CLAIM, RECORD, [row]));
      return [
        await wins(() => outbox.insert(undo)),
        await wins(() => outbox.update(row, { ...row, version: 'v2' })),
        await wins(() => outbox.remove(undo)),
        await wins(() => store.replaceRecord(key, RECORD, { record: Buffer.from('erased') })),
        (await outbox.read(key)).length,
      ];
    }
    const keys = Array.from({ length: 12 }, (_, key) => `${key}`);
    expect({
      wins: await Promise.all(keys.map(live)),
      due: (await outbox.due(['paid'], 99)).length,
      level: (await pool.query('SHOW transaction_isolation')).rows[0].transaction_isolation,
    }).toEqual({ wins: keys.map(() => [1, 1, 1, 1, 1]), due: keys.length, level: 'serializable' });
  });

  describe('among many rows', () => {
    const MANY = IS_LONG_RUN ? 1_000_000 : 50_000;

    async function createTable(table: string) {
      const { sent, pool } = watch(root);
      const { outbox } = await migratedStore(pool as pg.Pool, { table });
      await root.query(`ALTER TABLE ${table}_outbox SET (autovacuum_enabled = false)`);
      /** `name` is SQL, in which `n` is the row's number. */
      const fill = (name: string, count: number, dueIn: string) =>
        root.query(`INSERT INTO ${table}_outbox
          SELECT ${name} || '${dueIn}' || n, 'a', 'v1', ${name}, now() + '${dueIn}' + n * interval '1 microsecond', '{}', ''
          FROM generate_series(1, ${count}) n`);

      /** The buffers that the last statement of `call` touches. */
      async function pagesOf(call: Promise<unknown>) {
        await call;
        const [sql, values] = sent.at(-1)!;
        const { rows } = await root.query(`EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) ${sql}`, values);
        const [{ Plan, JIT }] = rows[0]['QUERY PLAN'];
        expect(JIT).toBeUndefined();
        return Plan['Shared Hit Blocks'] + Plan['Shared Read Blocks'];
      }
      return { outbox, fill, pagesOf };
    }

    it(`reads a few pages beside ${MANY} that are not due, and as many of another name`, async () => {
      const { outbox, fill, pagesOf } = await createTable('large');
      const measure = async () => ({
        due: await pagesOf(outbox.due(['paid', 'refund'], 20)),
        backlog: await pagesOf(outbox.due(['other'], 20)),
        names: await pagesOf(outbox.names()),
        read: await pagesOf(Promise.all(['a', 'paid-1h1', 'z'].map((key) => outbox.read(key)))),
        page: await pagesOf(outbox.page({ key: 'paid1h5', id: 'a' })),
      });
      await fill(`'paid'`, 10, '-1h');
      const few = await measure();
      await fill(`'paid'`, MANY, '1h');
      await fill(`'other'`, MANY, '-1h');
      const unanalysed = await measure();
      await root.query('ANALYZE large_outbox');
      const analysed = await measure();

      const findExcess = (pages: Record<string, number>) =>
        Object.entries(pages).filter(([method, count]) => count > (method === 'page' ? 200 : 20));
      expect([few, unanalysed, analysed].flatMap(findExcess)).toEqual([]);
    }, 180_000);

    it('reads only the start of a backlog that the planner does not expect', async () => {
      const { outbox, fill, pagesOf } = await createTable('skewed');
      await fill(`'n' || n % 3000`, 10_000, '-1h');
      await root.query('ANALYZE skewed_outbox');
      await fill(`'paid'`, 20_000, '-1h');
      expect(await pagesOf(outbox.due(['paid'], 100))).toBeLessThan(20);
    });
  });
});

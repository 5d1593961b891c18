// The tables beside an HTTP API such as Supabase's, whose clients get a database role.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import type pg from 'pg';
import { startContext } from '../support/apps.js';
import { startPostgres } from '../support/servers/postgres.js';
import { findProgram } from '../support/servers/process.js';
import { inTransaction, poolFor } from '../support/stores.js';
import { afterTest, describeWith, failureOf, logged } from '../support/tools.js';

/** Supabase's roles, Neon's `anonymous`, and `editor` for a role that a token may name. */
const ROLES = `
  CREATE ROLE anon NOINHERIT; CREATE ROLE authenticated NOINHERIT;
  CREATE ROLE service_role NOINHERIT BYPASSRLS;
  CREATE ROLE anonymous LOGIN; CREATE ROLE editor;
  CREATE ROLE authenticator LOGIN NOINHERIT IN ROLE anon, authenticated, service_role, editor;
  CREATE ROLE owner LOGIN IN ROLE anon, authenticated, service_role;
  CREATE ROLE backends; CREATE ROLE backend LOGIN IN ROLE backends;
  CREATE ROLE member LOGIN IN ROLE authenticated;
  CREATE ROLE rw; CREATE ROLE switcher LOGIN NOINHERIT IN ROLE rw;
  CREATE ROLE backup LOGIN IN ROLE pg_read_all_data`;
const SUPABASE = 'anon, authenticated, service_role';
const CLIENTS = ['anon', 'authenticated', 'anonymous', 'editor'];
const FIRST_TABLES = ['idempotency_records', 'idempotency_records_leases'];
const TABLES = [...FIRST_TABLES, 'idempotency_records_outbox'];
const VALUES = {
  idempotency_records_leases: `'k', 't', now(), now()`,
  idempotency_records_outbox: `'k', 'i', 'v', 'paid', now(), '{}', ''`,
};
const FIRST_SCHEMA = readFileSync('test/fixtures/v1/postgres.sql', 'utf8');
const CLAIM = { token: 't', fingerprint: '', lease: 60_000, ttl: 60_000, mayTakeOver: true };

describeWith(['postgres'], 'PostgresStore beside an HTTP API', () => {
  let url: string, root: pg.Pool;
  let databases = 0;
  beforeAll(async () => {
    root = poolFor(({ url } = await startPostgres()).url);
    await root.query(ROLES);
  });
  afterAll(() => root.end());

  /** A new database, whose new tables are granted to `grantees`. */
  async function createDatabase(grantees: string) {
    const name = `d${++databases}`;
    await root.query(`CREATE DATABASE ${name} OWNER owner`);
    const urlFor = (role: string) => new URL(name, url.replace('app@', `${role}@`)).href;
    function as(role: string) {
      // This login has no rights until it takes its group's role.
      const pool = poolFor(urlFor(role) + (role === 'switcher' ? '?options=-c%20role%3Drw' : ''));
      afterTest(() => pool.end());
      return pool;
    }
    const [admin, owner] = [as('app'), as('owner')];
    await owner.query(`ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO ${grantees}`);

    /** What clients of the API can do to a key that is stored. */
    async function findLeaks(tables = TABLES) {
      const leaks: string[] = [];
      const client = await admin.connect();
      for (const role of CLIENTS) {
        for (const table of tables) {
          const values = VALUES[table] ?? `'k', 't', '', false, now(), now()`;
          const insert = `INSERT INTO ${table} VALUES (${values})`;
          const statements = [`TABLE ${table}`, `DELETE FROM ${table}`, insert.replace('k', 'new')];
          for (const sql of statements) {
            await client.query(`BEGIN; ${insert}; SET LOCAL ROLE ${role}`);
            const { rowCount } = await client.query(sql).catch((error) => {
              if (error.code !== '42501') throw error;
              return { rowCount: 0 };
            });
            if (rowCount) leaks.push(`${role}: ${sql}`);
            await client.query('ROLLBACK');
          }
        }
      }
      client.release();
      return leaks;
    }

    /** Who has a grant of their own, besides the owner. */
    async function findGrantees() {
      const { rows } = await owner.query(`
        SELECT DISTINCT grantee::regrole::text AS name FROM pg_class, aclexplode(relacl)
        WHERE relname = 'idempotency_records' AND grantee <> relowner ORDER BY 1`);
      return rows.map(({ name }) => (name === '-' ? 'PUBLIC' : name));
    }
    return { as, urlFor, owner, findLeaks, findGrantees };
  }

  async function renameAuthenticator() {
    await root.query('ALTER ROLE authenticator RENAME TO other');
    afterTest(() => root.query('ALTER ROLE other RENAME TO authenticator'));
  }

  /** Boots an app, and makes a plain and a transactional call twice each. */
  async function countRuns(store: PostgresStore, module = {}) {
    const { service } = await startContext({ module: { store, ...module } });
    let runs = 0;
    for (const transactional of [false, true, false, true]) {
      await service.execute(`${transactional}`, () => ++runs, { process: 'pay', transactional });
    }
    await store.claim('renewed', CLAIM);
    return { runs, isRenewed: await store.renew('renewed', CLAIM), check: await store.check() };
  }
  const WORKS = { runs: 2, isRenewed: true, check: [] };

  describe.each([
    ['migrate()', (owner) => new PostgresStore(owner).migrate()],
    ['postgres.sql', (owner) => owner.query(readFileSync('postgres.sql', 'utf8'))],
  ])('%s', (_name, setUp) => {
    it.each([
      ['owns them', 'owner', SUPABASE],
      ['has default privileges', 'backend', `${SUPABASE}, anonymous, editor, backend`],
      ['is in a group of its own', 'backend', `${SUPABASE}, backends`],
      ["is in one of the API's roles", 'member', SUPABASE],
      ['has its rights through PUBLIC', 'backend', 'PUBLIC'],
      ['takes a role that has its rights through PUBLIC', 'switcher', 'PUBLIC'],
    ])('closes the tables to the API, and not to an app that %s', async (_how, role, grantees) => {
      const { as, owner, findLeaks } = await createDatabase(grantees);
      await setUp(owner);
      const store = new PostgresStore(as(role));
      expect({
        leaks: await findLeaks(),
        app: await countRuns(store),
        followUps: await store.outbox.names(),
      }).toEqual({
        leaks: [],
        app: WORKS,
        followUps: [],
      });
      await owner.query(`GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC, ${SUPABASE}`);
      expect(await store.check()).toEqual([expect.objectContaining({ mayRunTwice: true })]);
      await setUp(owner);
      expect({ leaks: await findLeaks(), check: await store.check() }).toEqual({
        leaks: [],
        check: [],
      });
    });
  });

  it("lets a role that is not the tables' owner back them up", async () => {
    const { urlFor, owner } = await createDatabase(SUPABASE);
    const store = new PostgresStore(owner);
    await store.migrate();
    await store.complete('paid', CLAIM, Buffer.from('receipt'));
    expect(execFileSync(findProgram('pg_dump')!, [urlFor('backup')], { encoding: 'utf8' })).toMatch(
      /^paid\t/m,
    );
  });

  it('makes a grant only to a role that would lose its rights', async () => {
    const { owner, findGrantees } = await createDatabase(SUPABASE);
    await new PostgresStore(owner).migrate();
    expect(await findGrantees()).toEqual(['member', 'service_role']);
  });

  it('gives nothing to a group that would pass it on to the API', async () => {
    const { owner, findLeaks } = await createDatabase('PUBLIC');
    await root.query('CREATE ROLE staff ROLE editor');
    afterTest(() => root.query('DROP ROLE staff'));
    await new PostgresStore(owner).migrate();
    expect(await findLeaks()).toEqual([]);
  });

  it('finds and closes an outbox that alone is open', async () => {
    const { owner, findLeaks } = await createDatabase('backend');
    const store = new PostgresStore(owner);
    await store.migrate();
    await owner.query('GRANT ALL ON idempotency_records_outbox TO anon');
    const check = await store.check();
    await store.migrate();
    expect({ check, leaks: await findLeaks() }).toEqual({
      check: [{ message: expect.stringMatching(/REVOKE ALL.*_outbox/), mayRunTwice: true }],
      leaks: [],
    });
  });

  const SECURED = 'ALTER TABLE idempotency_records ENABLE ROW LEVEL SECURITY';
  const GRANTED = `GRANT ALL ON idempotency_records TO anon; ${SECURED}`;
  const POLICY = 'CREATE POLICY app ON idempotency_records';

  it.each([
    ['a policy for all', `${GRANTED}; ${POLICY} USING (true)`],
    ['a policy for its role', `${GRANTED}; ${POLICY} TO anon USING (true)`],
    ['a policy that names another login', `${GRANTED}; ${POLICY} USING (session_user <> 'rest')`],
    ['a column grant', 'GRANT SELECT (key, record) ON idempotency_records TO anon'],
  ])('finds and closes a table that the API can read through %s', async (_how, sql) => {
    const { as, owner } = await createDatabase('backend');
    const store = new PostgresStore(owner);
    await store.migrate();
    await store.complete('paid', CLAIM, Buffer.from('receipt'));
    await owner.query(sql);
    const api = as('authenticator');
    const read = () => api.query('SET ROLE anon; SELECT record FROM idempotency_records');
    expect({ rows: (await read())[1].rowCount, check: await store.check() }).toEqual({
      rows: 1,
      check: [{ message: expect.stringContaining('roles anon can'), mayRunTwice: true }],
    });
    await store.migrate();
    await expect(read()).rejects.toThrow('permission denied');
    expect(await countRuns(store)).toEqual(WORKS);
  });

  it("changes nothing if the owner's policies keep the API out", async () => {
    const { owner, findLeaks, findGrantees } = await createDatabase('backend');
    await owner.query(`${FIRST_SCHEMA}; ${GRANTED}; ${POLICY} TO backend USING (true)`);
    const store = new PostgresStore(owner);
    const check = await store.check();
    await store.migrate();
    expect({ check, leaks: await findLeaks(), grantees: await findGrantees() }).toEqual({
      check: [],
      leaks: [],
      grantees: ['anon', 'backend'],
    });
  });

  it('closes existing tables from many instances at once, without waiting for a transaction', async () => {
    const { as, owner, findLeaks } = await createDatabase(SUPABASE);
    await owner.query(FIRST_SCHEMA);
    const running = new PostgresStore(as('member'));
    await running.complete('old', CLAIM, Buffer.from('receipt'));
    expect(await findLeaks(FIRST_TABLES)).toContain('anon: TABLE idempotency_records');

    await inTransaction(as('member'), async (tx) => {
      await tx.query(`LOCK TABLE ${FIRST_TABLES.join()} IN ROW EXCLUSIVE MODE`);
      await Promise.all(Array.from({ length: 8 }, () => new PostgresStore(owner).migrate()));
      await running.insertIn(tx, 'during', CLAIM, Buffer.from('receipt'));
      expect(await findLeaks()).toEqual([]);
    });

    const { rows } = await owner.query(`SELECT obj_description('idempotency_records'::regclass)`);
    expect({
      leaks: await findLeaks(),
      states: [(await running.get('old'))?.state, (await running.get('during'))?.state],
      // An earlier release refuses a higher version.
      comment: rows[0].obj_description,
    }).toEqual({
      leaks: [],
      states: ['completed', 'completed'],
      comment: 'nestjs-idempotency schema 1',
    });
  });

  it('closes a table of any name, and its partitions', async () => {
    const { owner, findLeaks } = await createDatabase(SUPABASE);
    const table = "a'$$\\b";
    await owner.query(`${FIRST_SCHEMA};
      CREATE TABLE "${table}" (LIKE idempotency_records INCLUDING ALL) PARTITION BY LIST (key);
      CREATE TABLE part PARTITION OF "${table}" DEFAULT`);
    await new PostgresStore(owner, { table }).migrate();
    expect(await findLeaks([`"${table}"`, 'part'])).toEqual([]);
  });

  it('stops the boot, and says what to run, if the app may not close the tables', async () => {
    const { as, owner, findLeaks } = await createDatabase(`${SUPABASE}, backend`);
    await owner.query(FIRST_SCHEMA);
    const store = new PostgresStore(as('backend'));
    await store.migrate();
    const { message } = await failureOf(
      startContext({ module: { store: new PostgresStore(as('backend')) } }),
    );
    expect(message).toMatch(/roles anon, authenticated can.*migrate\(\)/);

    await owner.query(/REVOKE.*;/.exec(message)![0]);
    expect({ leaks: await findLeaks(FIRST_TABLES), app: await countRuns(store) }).toEqual({
      leaks: [],
      app: WORKS,
    });
  });

  describe('with no role named authenticator', () => {
    it('leaves PUBLIC alone, and only warns', async () => {
      const { as, owner, findGrantees } = await createDatabase('PUBLIC, anon');
      await renameAuthenticator();
      await new PostgresStore(owner).migrate();
      await root.query('CREATE ROLE later LOGIN');
      const works = { ...WORKS, check: [expect.objectContaining({ mayRunTwice: false })] };
      expect({
        grantees: await findGrantees(),
        switcher: await countRuns(new PostgresStore(as('switcher'))),
        later: await new PostgresStore(as('later')).renew('renewed', CLAIM),
        warnings: logged('warn'),
      }).toEqual({
        grantees: ['PUBLIC'],
        switcher: works,
        later: true,
        warnings: [expect.stringContaining('REVOKE ALL')],
      });
    });

    it('revokes what the named roles were granted, and not from an app that is in one', async () => {
      const { as, owner, findLeaks } = await createDatabase(SUPABASE);
      await renameAuthenticator();
      await new PostgresStore(owner).migrate();
      expect({
        leaks: await findLeaks(),
        app: await countRuns(new PostgresStore(as('member'))),
      }).toEqual({ leaks: [], app: WORKS });
    });
  });

  it("serves transactions that need a client's policies, through a role of the app's own", async () => {
    const { owner, findLeaks } = await createDatabase(SUPABASE);
    const store = new PostgresStore(owner);
    await store.migrate();
    await owner.query(`CREATE TABLE orders AS VALUES ('mine'), ('theirs');
      ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
      CREATE POLICY own ON orders TO authenticated USING (column1 = 'mine')`);
    // The manual's recipe.
    await root.query('CREATE ROLE app_user IN ROLE authenticated; GRANT app_user TO owner');
    await owner.query(`GRANT SELECT, INSERT, UPDATE, DELETE ON ${TABLES.join()} TO app_user`);
    await store.migrate();
    const runAs = (role: string) => (work) =>
      inTransaction(owner, (tx) => tx.query(`SET LOCAL ROLE ${role}`).then(() => work(tx)));
    await expect(
      runAs('authenticated')((tx) => store.insertIn(tx, 'key', CLAIM, Buffer.from('receipt'))),
    ).rejects.toThrow('permission denied');
    const run = runAs('app_user');
    expect({
      app: await countRuns(store, { transactions: { run } }),
      orders: await run(async (tx) => (await tx.query('TABLE orders')).rows),
      leaks: await findLeaks(),
    }).toEqual({ app: WORKS, orders: [{ column1: 'mine' }], leaks: [] });
  });
});

import { createHmac } from 'node:crypto';
import { afterAll, afterEach, beforeAll, describe, expect, it } from '@jest/globals';
import type pg from 'pg';
import { send } from '../../support/client.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { startNode, until, type Server } from '../../support/servers/process.js';
import { poolFor } from '../../support/stores.js';
import { describeWith, down, gate } from '../../support/tools.js';
import { startProvider, type Moment } from './provider.js';

const ADMIN_TOKEN = 'admin-token';
const WEBHOOK_SECRET = 'webhook-secret';
const LONG_KEY = 'k'.repeat(255);

describeWith(['postgres'], 'the sample, after a process was killed in mid-payment', () => {
  let provider: Awaited<ReturnType<typeof startProvider>>, pool: pg.Pool;
  /** `app` has `onAbandoned: 'reject'`. `plain` has the defaults: takeovers, and no admin token or webhook secret. */
  let app: Server, plain: Server;

  /** A payment's key is also its reference. */
  const pay = (key, { shop = 'acme', to = app, amount = 1200 } = {}) =>
    send(to.port, {
      path: '/payments',
      key,
      headers: { 'X-API-Key': `${shop}-key` },
      body: { reference: key, amount },
    });

  const admin = (method, path, { token = ADMIN_TOKEN, to = app } = {}) =>
    send(to.port, {
      method,
      path: `/admin/keys${path}`,
      key: null,
      headers: { Authorization: `Bearer ${token}` },
    });
  const settle = (ref) => admin('POST', `/${ref}/settle`);
  const stateOf = async (ref) => (await admin('GET', `/${ref}`)).json.state;
  const abandoned = async () => JSON.parse((await admin('GET', '')).text);
  const refOf = async (key) => (await abandoned()).find((listed) => listed.key === key)?.ref;

  function deliver(event, { secret = WEBHOOK_SECRET, age = 0, to = app } = {}) {
    const sentAt = Math.floor(Date.now() / 1000) - age;
    const signature = createHmac('sha256', secret).update(`${sentAt}.${JSON.stringify(event)}`);
    const headers = { 'X-Timestamp': sentAt, 'X-Signature': signature.digest('hex') };
    return send(to.port, { path: '/webhooks/refunds', key: null, headers, body: event });
  }

  const select = async (sql, ...values) => (await pool.query(sql, values)).rows;
  const rowsOf = (key) => select('SELECT * FROM ledger WHERE reference = $1 ORDER BY entry', key);
  const effectsOf = async (key) => ({
    charges: [...provider.charges.values()].filter(({ reference }) => reference === key).length,
    rows: (await rowsOf(key)).length,
  });

  /** Resolves once this many statements are waiting for a lock. */
  const blocked = (count) =>
    until('blocked statements', async () => {
      return (await select('SELECT FROM pg_locks WHERE NOT granted')).length === count;
    });

  /** Nobody can write to the ledger, or read it, while `during` runs. */
  async function withLedgerLocked(during: () => Promise<unknown>) {
    const client = await pool.connect();
    await client.query('BEGIN; LOCK ledger');
    await during().finally(() => client.query('ROLLBACK').finally(() => client.release()));
  }

  /** Resolves once the provider holds this call, which it never lets go on. */
  async function holdAt(moment: Moment, call: () => Promise<unknown>) {
    await new Promise<void>((arrive) => {
      provider.hooks = { [moment]: () => new Promise(() => arrive()) };
      call().catch(() => undefined);
    });
    provider.hooks = {};
  }

  // Starting a process is the slow part, so one kill leaves a key for each test.
  // Each holds one of the ten connections in the victim's pool, so there is room for no more.
  beforeAll(async () => {
    provider = await startProvider();
    const { url } = await startPostgres();
    pool = poolFor(url);
    const env = {
      DATABASE_URL: url,
      PROVIDER_URL: provider.url,
      API_KEYS: 'acme:acme-key,globex:globex-key',
      RABBITMQ_URL: '',
      ON_ABANDONED: 'reject',
      ADMIN_TOKEN,
      WEBHOOK_SECRET,
    };
    const start = (changes = {}) => startNode('build/sample/main.js', { ...env, ...changes });
    let victim: Server;
    [app, plain, victim] = await Promise.all([
      start(),
      start({ ON_ABANDONED: '', ADMIN_TOKEN: '', WEBHOOK_SECRET: '' }),
      start({ LEASE: '2s' }),
    ]);

    const charged = ['charged', 'shared', 'raced', 'half-settled', 'overtaken', 'outage', LONG_KEY];
    for (const key of charged) await holdAt('after the charge', () => pay(key, { to: victim }));
    await holdAt('before the charge', () => pay('uncharged', { to: victim }));
    await withLedgerLocked(async () => {
      pay('unbooked', { to: victim }).catch(() => undefined);
      deliver({ id: 'event', charge: 'any', amount: 5 }, { to: victim }).catch(() => undefined);
      await blocked(2);
      await victim.stop('SIGKILL');
    });
    // A step has a lease of its own, which may end after its key's.
    await until('the leases to end', async () => {
      const keys = await Promise.all((await abandoned()).map(({ ref }) => admin('GET', `/${ref}`)));
      const isAtRest = keys.every(({ text }) => !text.includes('running'));
      return isAtRest && keys.length === charged.length + 3;
    });
  }, 90_000);

  afterEach(() => void (provider.hooks = {}));
  afterAll(async () => {
    provider.close();
    await pool.end();
  });

  describe('settling', () => {
    it.each([
      { key: 'charged', when: 'before the provider answered', step: 'abandoned' },
      { key: 'unbooked', when: 'while it wrote its row', step: 'completed' },
    ])('gives the receipt of a charged payment that died $when', async ({ key, step }) => {
      const refused = await pay(key);
      expect({
        status: refused.status,
        code: refused.json.code,
        ...(await effectsOf(key)),
      }).toEqual({ status: 410, code: 'IDEMPOTENCY_OUTCOME_UNKNOWN', charges: 1, rows: 0 });

      const ref = await refOf(key);
      expect((await admin('GET', `/${ref}`)).json).toEqual({
        state: 'abandoned',
        expiresAt: expect.any(String),
        steps: [expect.objectContaining({ name: 'charge', state: step })],
      });
      const settled = await settle(ref);

      const { status, replayed, json } = await pay(key);
      const [receipt] = await rowsOf(key);
      expect({ settled: settled.json, status, replayed, json, ...(await effectsOf(key)) }).toEqual({
        settled: { outcome: 'resolved', receipt },
        status: 201,
        replayed: true,
        json: receipt,
        charges: 1,
        rows: 1,
      });
      expect({
        stillListed: await refOf(key),
        otherAmount: (await pay(key, { amount: 1 })).status,
      }).toEqual({ stillListed: undefined, otherAmount: 422 });
    });

    it('lets a payment that died before its charge run again, and then leaves it alone', async () => {
      expect({
        status: (await pay('uncharged')).status,
        ...(await effectsOf('uncharged')),
      }).toEqual({ status: 410, charges: 0, rows: 0 });
      const ref = await refOf('uncharged');
      expect((await settle(ref)).json).toEqual({ outcome: 'forgotten' });

      const charge = gate();
      provider.hooks = { 'before the charge': charge.pass };
      const retry = pay('uncharged');
      await charge.reached;
      const settleAgain = async () => ({
        state: await stateOf(ref),
        status: (await settle(ref)).status,
      });
      const whileRunning = await settleAgain();
      charge.open();
      expect({
        retry: (await retry).status,
        whileRunning,
        afterwards: await settleAgain(),
        ...(await effectsOf('uncharged')),
      }).toEqual({
        retry: 201,
        whileRunning: { state: 'running', status: 409 },
        afterwards: { state: 'completed', status: 409 },
        charges: 1,
        rows: 1,
      });
    });

    it('settles a key so long that it is listed only by its ref', async () => {
      await settle(await refOf(undefined));
      expect({ receipts: [(await pay(LONG_KEY)).json], ...(await effectsOf(LONG_KEY)) }).toEqual({
        receipts: await rowsOf(LONG_KEY),
        charges: 1,
        rows: 1,
      });
    });

    it("leaves another shop's payment with the same key alone", async () => {
      const theirs = await pay('shared', { shop: 'globex' });
      await settle(await refOf('shared'));
      const [ours, theirRetry] = [await pay('shared'), await pay('shared', { shop: 'globex' })];
      expect({
        receipts: [theirs.json, ours.json],
        theirRetry: theirRetry.json,
        ...(await effectsOf('shared')),
      }).toEqual({
        receipts: await rowsOf('shared'),
        theirRetry: theirs.json,
        charges: 2,
        rows: 2,
      });
    });

    it('books one row when two operators settle at once', async () => {
      const ref = await refOf('raced');
      let answers!: Promise<{ status: number }[]>;
      await withLedgerLocked(() => {
        answers = Promise.all([settle(ref), settle(ref)]);
        return blocked(2);
      });
      expect({
        statuses: (await answers).map(({ status }) => status).sort(),
        ...(await effectsOf('raced')),
      }).toEqual({ statuses: [200, 409], charges: 1, rows: 1 });
    });

    it('finishes a settlement that wrote the row and not the key', async () => {
      const ref = await refOf('half-settled');
      const { id } = [...provider.charges.values()].find((c) => c.reference === 'half-settled')!;
      const rows = await select(
        "INSERT INTO ledger (charge, reference, amount) VALUES ($1, 'half-settled', 1200) RETURNING *",
        id,
      );
      await settle(ref);
      expect({
        receipts: [(await pay('half-settled')).json],
        rows: await rowsOf('half-settled'),
      }).toEqual({ receipts: rows, rows });
    });

    it('yields to a retry that takes over meanwhile', async () => {
      const lookup = gate();
      provider.hooks = { 'after the lookup': lookup.pass };
      const settling = settle(await refOf('overtaken'));
      await lookup.reached;
      const retry = await pay('overtaken', { to: plain });
      lookup.open();
      expect({
        retry: retry.status,
        settle: (await settling).status,
        ...(await effectsOf('overtaken')),
      }).toEqual({ retry: 201, settle: 409, charges: 1, rows: 1 });
    });

    it('changes nothing while the provider is down', async () => {
      const ref = await refOf('outage');
      provider.hooks = { 'after the lookup': down };
      expect({ status: (await settle(ref)).status, state: await stateOf(ref) }).toEqual({
        status: 500,
        state: 'abandoned',
      });
    });

    it("frees a webhook's key, and refuses text that is no ref", async () => {
      expect({
        webhook: (await settle(await refOf('event'))).json,
        settleNonsense: (await settle('nonsense')).status,
        inspectNonsense: (await admin('GET', '/nonsense')).status,
      }).toEqual({ webhook: { outcome: 'forgotten' }, settleNonsense: 400, inspectNonsense: 400 });
    });
  });

  describe('the guards', () => {
    it('keep the admin routes closed to a wrong token, and to all if none is configured', async () => {
      const ref = await refOf('outage');
      for (const caller of [
        { token: 'wrong' },
        { token: 'acme-key' },
        { token: '', to: plain },
        { token: 'undefined', to: plain },
      ]) {
        expect({
          list: (await admin('GET', '', caller)).status,
          inspect: (await admin('GET', `/${ref}`, caller)).status,
          settle: (await admin('POST', `/${ref}/settle`, caller)).status,
        }).toEqual({ list: 403, inspect: 403, settle: 403 });
      }
    });

    it('refuse a payment with a wrong API key, or with none', async () => {
      const body = { reference: 'stranger', amount: 1 };
      expect({
        wrong: (await pay('stranger', { shop: 'unknown' })).status,
        none: (await send(app.port, { path: '/payments', body })).status,
        ...(await effectsOf('stranger')),
      }).toEqual({ wrong: 401, none: 401, charges: 0, rows: 0 });
    });
  });

  describe('the webhook', () => {
    const refundOf = async (key) => ({ id: key, charge: (await pay(key)).json.charge, amount: 5 });
    const refundsOf = ({ charge }) =>
      select('SELECT amount FROM refunds WHERE charge = $1', charge);

    it('acts once on an event that is delivered twice', async () => {
      const event = await refundOf('twice');
      const [first, second] = [await deliver(event), await deliver(event, { age: 1 })];
      expect({
        statuses: [first.status, second.status],
        replayed: second.replayed,
        refunds: await refundsOf(event),
      }).toEqual({ statuses: [204, 204], replayed: true, refunds: [{ amount: 5 }] });
    });

    it("does not let a forged delivery use up the event's id", async () => {
      const event = await refundOf('forged');
      const forgery = { ...event, amount: 1200 };
      expect({
        wrongSecret: (await deliver(forgery, { secret: 'guess' })).status,
        stale: (await deliver(forgery, { age: 600 })).status,
        noSecretSet: (await deliver(forgery, { secret: '', to: plain })).status,
        real: (await deliver(event)).status,
        refunds: await refundsOf(event),
      }).toEqual({
        wrongSecret: 403,
        stale: 403,
        noSecretSet: 403,
        real: 204,
        refunds: [{ amount: 5 }],
      });
    });
  });
});

import { createHmac } from 'node:crypto';
import { afterAll, afterEach, beforeAll, describe, expect, it } from '@jest/globals';
import { Queue } from 'bullmq';
import type pg from 'pg';
import { expectReplay } from '../../support/apps.js';
import { send } from '../../support/client.js';
import { startPostgres } from '../../support/servers/postgres.js';
import { LOOPBACK, startNode, until, type Server } from '../../support/servers/process.js';
import { startRedis } from '../../support/servers/redis.js';
import { poolFor } from '../../support/stores.js';
import { describeWith, down, gate } from '../../support/tools.js';
import { startProvider, type Moment } from './provider.js';

const ADMIN_TOKEN = 'admin-token';
const WEBHOOK_SECRET = 'webhook-secret';
const BUYERS = 15;
const NO_SALE = { orders: 0, events: [], charges: 1, refunds: 1 };

describeWith(['postgres', 'redis-server'], "the sample's checkout", () => {
  let provider: Awaited<ReturnType<typeof startProvider>>, pool: pg.Pool, queue: Queue;
  /** `app` undoes unfinished work after a second. `plain` waits the default hour, and has no admin token or webhook secret. */
  let app: Server, plain: Server;

  /** A checkout's key is also its customer. */
  const buy = (key, { shop = 'acme', to = plain, item = 'book', extra = {} } = {}) =>
    send(to.port, {
      path: '/checkout',
      key,
      headers: { 'X-API-Key': `${shop}-key` },
      body: { customer: key, item, ...extra },
    });

  const admin = (path, { token = ADMIN_TOKEN, to = app } = {}) =>
    send(to.port, {
      method: 'GET',
      path: `/admin${path}`,
      key: null,
      headers: { Authorization: `Bearer ${token}` },
    });
  const listed = async (path, key) =>
    JSON.parse((await admin(path)).text).filter((each) => each.key === key);

  function deliver(event, { secret = WEBHOOK_SECRET, age = 0, to = app } = {}) {
    const sentAt = Math.floor(Date.now() / 1000) - age;
    const signature = createHmac('sha256', secret).update(`${sentAt}.${JSON.stringify(event)}`);
    const headers = { 'X-Timestamp': sentAt, 'X-Signature': signature.digest('hex') };
    return send(to.port, { path: '/webhooks/refunds', key: null, headers, body: event });
  }

  const select = async (sql: string, ...values) => (await pool.query(sql, values)).rows;
  const ordersOf = (key) => select('SELECT * FROM orders WHERE customer = $1 ORDER BY id', key);
  const chargesOf = (key) =>
    [...provider.charges.values()].filter(({ customer }) => customer === key);
  const shipped = async () => (await queue.getWaiting()).map(({ data }) => data.orderId);

  /** What the customer is left with once the key's follow-ups have run. `events` include any that name no order. */
  async function outcomeOf(key) {
    await until('the follow-ups', async () => (await listed('/follow-ups', key)).length === 0);
    const events = await shipped();
    const others = await select('SELECT id FROM orders WHERE customer <> $1', key);
    const charges = chargesOf(key).map(({ id }) => id);
    return {
      orders: (await ordersOf(key)).length,
      events: events.filter((orderId) => !others.some(({ id }) => id === orderId)),
      charges: charges.length,
      refunds: [...provider.refunds.values()].filter(({ charge }) => charges.includes(charge))
        .length,
    };
  }
  const sale = ({ json }) => ({ orders: 1, events: [json.id], charges: 1, refunds: 0 });

  /** Resolves once the provider holds this call, which it never lets go on. */
  async function holdAt(moment: Moment, call: () => Promise<unknown>) {
    await new Promise<void>((arrive) => {
      provider.hooks = { [moment]: () => new Promise(() => arrive()) };
      call().catch(() => undefined);
    });
    provider.hooks = {};
  }

  /** The order cannot be written, so the handler throws after its charge. */
  async function failToBuy(key, to: Server) {
    await select('ALTER TABLE orders ADD CONSTRAINT broken CHECK (false) NOT VALID');
    return buy(key, { to }).finally(() => select('ALTER TABLE orders DROP CONSTRAINT broken'));
  }

  /** As a client retries, until the dead process's lease has ended. */
  const retry = (key, options = {}) =>
    until('the lease to end', async () => {
      const answer = await buy(key, options);
      return answer.headers['retry-after'] ? undefined : answer;
    });

  // Starting a process is the slow part, so one kill of each leaves a key for each test.
  beforeAll(async () => {
    provider = await startProvider();
    const [{ url }, redis] = await Promise.all([startPostgres(), startRedis()]);
    pool = poolFor(url);
    const env = {
      DATABASE_URL: url,
      REDIS_URL: `redis://${LOOPBACK}:${redis.port}`,
      PROVIDER_URL: provider.url,
      API_KEYS: 'acme:acme-key,globex:globex-key',
      RABBITMQ_URL: '',
      LEASE: '2s',
    };
    const start = (more) => startNode('build/sample/main.js', { ...env, ...more });
    [app, plain] = await Promise.all([
      start({ UNDO_AFTER: '1s', ADMIN_TOKEN, WEBHOOK_SECRET }),
      start({ UNDO_AFTER: '', ADMIN_TOKEN: '', WEBHOOK_SECRET: '' }),
    ]);

    await holdAt('after the charge', () => buy('gone', { to: app }));
    await holdAt('before the charge', () => buy('uncharged', { to: app }));
    await holdAt('after the charge', () => buy('outsold', { item: 'lamp' }));
    await redis.stop();
    await buy('unpublished');

    // The last thing that a checkout writes before its commit is its event.
    const locker = await pool.connect();
    await locker.query(`SELECT pg_advisory_lock(2);
      CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(2); RETURN NULL; END';
      CREATE TRIGGER wait AFTER INSERT ON idempotency_records_outbox FOR EACH ROW WHEN (NEW.name = 'paid') EXECUTE FUNCTION wait()`);
    buy('uncommitted').catch(() => undefined);
    await until(
      'the event',
      async () =>
        (await select("SELECT FROM pg_locks WHERE NOT granted AND locktype = 'advisory'")).length,
    );
    await Promise.all([app.stop('SIGKILL'), plain.stop('SIGKILL')]);
    await locker.query('SELECT pg_advisory_unlock(2)').finally(() => locker.release());
    await select('DROP FUNCTION wait CASCADE');

    await redis.start();
    queue = new Queue('fulfilment', { connection: { url: env.REDIS_URL } });
    await Promise.all([app.start(), plain.start()]);
  }, 90_000);

  afterEach(() => void (provider.hooks = {}));
  afterAll(async () => {
    provider.close();
    await Promise.all([pool.end(), queue.close()]);
  });

  it("sells once, at the shop's own price", async () => {
    const extra = { amount: 1, id: 1 };
    const first = await buy('repeated', { extra });
    expectReplay(first, await buy('repeated', { extra }));
    expect({
      outcome: await outcomeOf('repeated'),
      orders: await ordersOf('repeated'),
      charges: chargesOf('repeated'),
    }).toEqual({
      outcome: sale(first),
      orders: [first.json],
      charges: [{ id: first.json.charge, customer: 'repeated', amount: 1200 }],
    });
  });

  it("keeps two shops' keys apart", async () => {
    const answers = [await buy('shared'), await buy('shared', { shop: 'globex' })];
    expect({ orders: await ordersOf('shared'), charges: chargesOf('shared').length }).toEqual({
      orders: answers.map(({ json }) => json),
      charges: 2,
    });
  });

  it(`has ${BUYERS} buyers of one item at the provider at once, and sells no more than it has`, async () => {
    const [{ units }] = await select("SELECT units FROM stock WHERE item = 'book'");
    await select("UPDATE stock SET units = 10 WHERE item = 'book'");
    const charge = gate();
    provider.hooks = { 'after the charge': charge.pass };
    const keys = Array.from({ length: BUYERS }, (_, number) => `buyer-${number}`);
    const pending = Promise.all(keys.map((key) => buy(key)));
    await until('every buyer', () => keys.flatMap(chargesOf).length === BUYERS);
    charge.open();
    const answers = await pending;
    await select("UPDATE stock SET units = $1 WHERE item = 'book'", units);

    expect({
      statuses: answers.map(({ status }) => status).sort(),
      outcomes: await Promise.all(keys.map(outcomeOf)),
    }).toEqual({
      statuses: [...Array(10).fill(201), ...Array(BUYERS - 10).fill(409)],
      outcomes: answers.map((answer) => (answer.status === 201 ? sale(answer) : NO_SALE)),
    });
  });

  describe('after a kill', () => {
    it('refunds a charge whose client never comes back', async () => {
      expect({ gone: await outcomeOf('gone'), uncharged: await outcomeOf('uncharged') }).toEqual({
        gone: NO_SALE,
        uncharged: { ...NO_SALE, charges: 0, refunds: 0 },
      });
    });

    it('refunds a charge at once if the last item has sold before the retry', async () => {
      const rival = await buy('rival', { item: 'lamp' });
      const refused = await retry('outsold', { item: 'lamp' });
      expect({ statuses: [rival.status, refused.status], ...(await outcomeOf('outsold')) }).toEqual(
        {
          statuses: [201, 409],
          ...NO_SALE,
        },
      );
      expectReplay(refused, await buy('outsold', { item: 'lamp' }));
    });

    it('publishes the order of the retry, and not the one that was rolled back', async () => {
      const answer = await retry('uncommitted');
      expect(await outcomeOf('uncommitted')).toEqual(sale(answer));
    });

    it('publishes an order that had committed', async () => {
      const [json] = await ordersOf('unpublished');
      expect(await outcomeOf('unpublished')).toEqual(sale({ json }));
    });
  });

  describe('after the handler has thrown', () => {
    it('shows the charge to whoever is on call, until a retry finishes the order', async () => {
      const failed = await failToBuy('thrown', plain);
      const [{ ref }] = await listed('/keys', 'thrown');
      expect({
        status: failed.status,
        key: (await admin(`/keys/${ref}`)).json,
        followUps: await listed('/follow-ups', 'thrown'),
      }).toMatchObject({
        status: 500,
        key: { state: 'failed', steps: [{ name: 'charge', value: chargesOf('thrown')[0] }] },
        followUps: [{ name: 'refund', state: 'waiting' }],
      });
      const answer = await buy('thrown');
      expect(await outcomeOf('thrown')).toEqual(sale(answer));
    });

    it('refunds the charge, though the provider fails at first, and then refuses a retry', async () => {
      let tries = 0;
      provider.hooks = { 'after the refund': async () => ++tries === 1 && down() };
      await failToBuy('late', app);
      expect({ outcome: await outcomeOf('late'), tries }).toEqual({ outcome: NO_SALE, tries: 2 });

      const { status, json } = await buy('late');
      expect({ status, code: json.code, ...(await outcomeOf('late')) }).toEqual({
        status: 410,
        code: 'IDEMPOTENCY_UNDONE',
        ...NO_SALE,
      });
    });
  });

  describe('the guards', () => {
    it('keep the admin routes closed to a wrong token, and to all if none is configured', async () => {
      for (const caller of [
        { token: 'wrong' },
        { token: 'acme-key' },
        { token: '', to: plain },
        { token: 'undefined', to: plain },
      ]) {
        expect({
          list: (await admin('/keys', caller)).status,
          inspect: (await admin('/keys/ref', caller)).status,
          followUps: (await admin('/follow-ups', caller)).status,
        }).toEqual({ list: 403, inspect: 403, followUps: 403 });
      }
    });

    it('refuse a wrong API key, none, an unknown item, and text that is no ref', async () => {
      const body = { customer: 'stranger', item: 'book' };
      expect({
        wrong: (await buy('stranger', { shop: 'unknown' })).status,
        none: (await send(app.port, { path: '/checkout', body })).status,
        unknownItem: (await buy('stranger', { item: 'constructor' })).status,
        noRef: (await admin('/keys/nonsense')).status,
        charges: chargesOf('stranger'),
      }).toEqual({ wrong: 401, none: 401, unknownItem: 400, noRef: 400, charges: [] });
    });
  });

  describe('the webhook', () => {
    const refundOf = async (key) => ({ id: key, charge: (await buy(key)).json.charge, amount: 5 });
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

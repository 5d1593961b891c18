import { randomBytes } from 'node:crypto';
import { describe, expect, it } from '@jest/globals';
import { MemoryStore, v8Codec } from 'nestjs-idempotency';
import { instanceOn } from '../../support/instances.js';
import { collect, NOTHING, Shop, SOLD, STALLING, useShop } from '../../support/shop.js';
import { until } from '../../support/servers/process.js';
import { inTransaction } from '../../support/stores.js';
import { describeWith, down, failureOf, gate, logged } from '../../support/tools.js';

const DAY = 24 * 3_600_000;
const elsewhere = { transactional: false };

describeWith(['postgres'], 'undo', () => {
  const { open, openInstance, skipWaiting, write, pool } = useShop();
  const outboxOf = async ({ store }) =>
    (await pool().query(`SELECT * FROM "${store.info.prefix}_outbox"`)).rows;

  it('is cancelled by the commit, which leaves nothing in the outbox', async () => {
    const app = await open();
    await app.call('key', app.checkout());
    await app.service.runFollowUps();
    expect({ rows: await outboxOf(app), books: await app.books() }).toEqual({
      rows: [],
      books: SOLD,
    });
  });

  it('waits for a retry, which gets the first charge', async () => {
    const app = await open();
    await app.call('key', app.checkout(down));
    await app.service.runFollowUps();
    expect({ retry: await app.call('key', app.checkout()), books: await app.books() }).toEqual({
      retry: { id: 1 },
      books: SOLD,
    });
  });

  it('runs with the value if no retry comes, and the key then stays closed for 90 days', async () => {
    const app = await open();
    await app.call('key', app.checkout(down), { tenant: 'acme' });
    const lookup = { process: 'default', tenant: 'acme' };
    expect(await app.books()).toEqual(NOTHING);
    const found = await app.service.inspect('key', lookup);
    expect({
      refunds: app.shop.refunds,
      retry: await app.call('key', app.checkout(), lookup),
      forgotten: await app.service.forget('key', lookup),
      resolved: await app.service.resolve('key', { value: 'by hand' }, lookup),
      erased: await app.service
        .erase({ tenant: 'acme' })
        .then(() => app.call('key', app.checkout(), lookup)),
      result: found?.result,
      days: Math.round((Number(found?.expiresAt) - Date.now()) / DAY),
      runs: app.runs,
    }).toEqual({
      refunds: [
        {
          data: { id: 1 },
          key: expect.stringMatching(/^[\da-f-]{36}$/),
          stepKey: await app.service.deriveKey('key', 'charge', lookup),
          tenant: 'acme',
        },
      ],
      retry: 'UNDONE',
      forgotten: false,
      resolved: false,
      erased: 'UNDONE',
      result: 'undone',
      days: 90,
      runs: 1,
    });
  });

  it('runs by itself once undoAfter has passed', async () => {
    const app = await open({ undoAfter: 20 });
    const undone = new Promise((resolve) =>
      app.service.events$.subscribe(({ type }) => type === 'follow-up-done' && resolve(type)),
    );
    await app.call('key', app.checkout(down));
    await undone;
    expect(app.shop.taken).toBe(0);
  });

  it('leaves work alone while it runs', async () => {
    const [app, slow] = [await open(), gate()];
    const first = app.call('key', app.checkout(slow.pass));
    await slow.reached;
    await app.books();
    slow.open();
    expect({ first: await first, books: await app.books() }).toEqual({
      first: { id: 1 },
      books: SOLD,
    });
  });

  it('keeps a paused attempt from committing, and from starting a step', async () => {
    const [app, paused] = [await open(), gate()];
    const work = async (attempt) => {
      await app.shop.chargeIn(attempt);
      await paused.pass();
      await app.shop.chargeIn(attempt, { step: 'tip' }).catch(() => undefined);
      await inTransaction(pool(), (tx) => write(tx).then(() => attempt.completeIn(tx, 'late')));
    };
    const first = app.call('key', work, { ...STALLING, ...elsewhere });
    await paused.reached;
    await app.untilAbandoned();
    await app.books();
    paused.open();
    expect({
      first: await first,
      books: await app.books(),
      charges: app.shop.charges.size,
    }).toEqual({
      first: 'KEY_IN_USE',
      books: NOTHING,
      charges: 1,
    });
  });

  it('runs again, under the same key, for a step that ends after it', async () => {
    const [app, paused] = [await open(), gate()];
    const late = (attempt) =>
      paused.pass().then(() => app.shop.charge(attempt.deriveKey('charge')));
    const work = (attempt) => attempt.step('charge', () => late(attempt), { undo: 'refund' });
    const first = app.call('key', work, { ...STALLING, ...elsewhere });
    await paused.reached;
    await app.untilAbandoned();
    await skipWaiting(app.store);
    await app.service.runFollowUps();
    paused.open();
    await first;
    await app.service.runFollowUps();
    const { refunds, taken } = app.shop;
    expect({
      data: refunds.map(({ data }) => data),
      keys: new Set(refunds.map(({ key }) => key)).size,
      taken,
    }).toEqual({
      data: [undefined, { id: 1 }],
      keys: 1,
      taken: 0,
    });
  });

  it('undoes steps in reverse order, and one that throws holds up no other', async () => {
    const app = await open();
    const tried: string[] = [];
    app.service.followUp(
      'cancel',
      ({ data }) => (tried.push(String(data)), data === 'hotel' && down()),
    );
    await app.call('key', async (attempt) => {
      for (const name of ['flight', 'hotel', 'car']) {
        await attempt.step(name, () => name, { ...elsewhere, undo: 'cancel' });
      }
      await attempt.step('taxi', down, { ...elsewhere, undo: 'cancel' });
    });
    await app.books();
    expect({ tried, left: await collect(app.service.listFollowUps()) }).toEqual({
      tried: ['undefined', 'car', 'hotel', 'flight'],
      left: [
        expect.objectContaining({
          name: 'cancel',
          step: 'hotel',
          state: 'failed',
          key: 'key',
          tries: 1,
        }),
      ],
    });
  });

  it('still undoes a provider that timed out, though not at once, if another was paid', async () => {
    const app = await open();
    const order = await app.call('key', async (attempt) => {
      await app.shop.chargeIn(attempt, { step: 'first', after: down }).catch(() => undefined);
      return app.checkout()(attempt);
    });
    await app.service.runFollowUps();
    expect({
      takenAtFirst: app.shop.taken,
      books: await app.books(),
      data: app.shop.refunds.map(({ data }) => data),
      retry: await app.call('key'),
      forgotten: await app.service.forget('key'),
    }).toEqual({ takenAtFirst: 2, books: SOLD, data: [undefined], retry: order, forgotten: false });
  });

  it("undoes an earlier attempt's step that the committed run has passed by", async () => {
    const app = await open();
    await app.call('key', app.checkout(down));
    await app.call('key', ({ tx }) => write(tx).then(() => 'paid by voucher'));
    await app.service.runFollowUps();
    expect({ taken: app.shop.taken, retry: await app.call('key') }).toEqual({
      taken: 0,
      retry: 'paid by voucher',
    });
  });

  it('does the same if that run has returned with no transaction', async () => {
    const app = await open(elsewhere);
    await app.call('key', (attempt) => app.shop.chargeIn(attempt).then(down));
    await app.call('key', () => 'sold out');
    await app.service.runFollowUps();
    expect({ taken: app.shop.taken, retry: await app.call('key') }).toEqual({
      taken: 0,
      retry: 'sold out',
    });
  });

  it("does the same if the failed run has come and gone while that run's claim was in the database", async () => {
    const app = await open({ ...elsewhere, storeTimeout: '20s' });
    // The first claim has taken its snapshot, and waits just before its insert.
    await pool().query(`
      CREATE SEQUENCE claims;
      CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN IF nextval('claims') = 1 THEN PERFORM pg_advisory_xact_lock(1); END IF; RETURN NEW; END $$;
      CREATE TRIGGER stall BEFORE INSERT ON "${app.store.info.prefix}" FOR EACH ROW EXECUTE FUNCTION stall()`);
    let late;
    await inTransaction(pool(), async (tx) => {
      await tx.query('SELECT pg_advisory_xact_lock(1)');
      late = app.call('key', () => 'sold out');
      await until(
        'the claim to wait',
        async () => !!(await pool().query('SELECT FROM pg_locks WHERE NOT granted')).rowCount,
      );
      await app.call('key', (attempt) => app.shop.chargeIn(attempt).then(down));
    });
    expect({ late: await late, books: await app.books(), charges: app.shop.charges.size }).toEqual({
      late: 'sold out',
      books: NOTHING,
      charges: 1,
    });
  });

  it.each([
    ['with the claim', 'startStep'],
    ['by itself', 'insert'],
  ])(
    'still runs if the next step never starts, because its row, sent %s, lands late',
    async (_how, method) => {
      const app = await open({ ...elsewhere, storeTimeout: 300 });
      const [owner, stall] = [method === 'insert' ? app.store.outbox : app.store, gate()];
      const write = owner[method].bind(owner);
      let landed;
      const work = async (attempt) => {
        await app.shop.chargeIn(attempt);
        if (method === 'insert') app.store.startStep = async () => 0;
        owner[method] = (what) => (landed = stall.pass().then(() => write(what)));
        await attempt.step('ship', down);
      };
      expect(await app.call('key', work)).toBe('STORE_UNAVAILABLE');
      stall.open();
      await landed;
      await until('its row to be taken back', async () => (await outboxOf(app)).length === 1);
      expect(await app.books()).toEqual(NOTHING);
    },
  );

  it('is dropped once an instance with no follow-ups has finished the work', async () => {
    const app = await open();
    await app.call('key', app.checkout(down));
    await openInstance(app.store).call('key', async (attempt) => {
      await attempt.step('charge', down, elsewhere);
      await write(attempt.tx);
    });
    expect({ books: await app.books(), rows: await outboxOf(app) }).toEqual({
      books: { ...SOLD, events: 0 },
      rows: [],
    });
  });

  it('covers a step that an instance with no follow-ups has run', async () => {
    const app = await open();
    await openInstance(app.store).call('key', async (attempt) => {
      await attempt.step('charge', () => app.shop.charge(attempt.deriveKey('charge')), elsewhere);
      await down();
    });
    await app.call('key', app.checkout(down));
    expect(await app.books()).toEqual(NOTHING);
  });

  describe('if no instance has looked until the key has expired', () => {
    const expire = ({ store }) => pool().query(`TRUNCATE "${store.info.prefix}"`);

    it('leaves work that has committed', async () => {
      const app = await open();
      const { outbox } = app.store;
      const read = outbox.read.bind(outbox);
      await app.call(
        'key',
        app.checkout(() => (outbox.read = down)),
      );
      await app.service.runFollowUps().catch(() => undefined);
      await expire(app);
      outbox.read = read;
      expect(await app.books()).toEqual(SOLD);
    });

    it('refuses a retry, which would charge again', async () => {
      const app = await open({ ttl: '1ms', undoAfter: '1h' });
      await app.call('key', app.checkout(down));
      await expire(app);
      expect({ retry: await app.call('key', app.checkout()), books: await app.books() }).toEqual({
        retry: 'UNDONE',
        books: NOTHING,
      });
    });
  });

  it('is for a transactional step only if that has committed', async () => {
    const app = await open(elsewhere);
    const released: unknown[] = [];
    app.service.followUp('release', ({ data }) => released.push(data));
    const reserve = { transactional: true, undo: 'release' };
    await app.call('key', async (attempt) => {
      await attempt.step('seat', (tx) => write(tx).then(() => '12A'), reserve);
      await attempt.step('meal', (tx) => write(tx).then(down), reserve);
    });
    await app.books();
    expect(released).toEqual(['12A']);
  });

  it('is counted by erase as left for any tenant, if its key has none', async () => {
    const app = await open();
    await app.call('key', app.checkout(down));
    expect(await app.service.erase({ tenant: 'acme' })).toMatchObject({ erased: 0, followUps: 1 });
  });

  it('keeps its data through the codec and the encryption, and through erase', async () => {
    const app = await open({ codec: v8Codec(), encryption: { keys: [randomBytes(32)] } });
    const value = { card: 'secret', at: new Date(0), amounts: new Map([[1n, 2n]]) };
    const charge = (attempt) =>
      attempt.step('charge', () => value, { ...elsewhere, undo: 'refund' });
    await app.call('key', (attempt) => charge(attempt).then(down), { tenant: 'secret' });
    const [row] = await outboxOf(app);
    expect(await app.service.erase({ tenant: 'secret' })).toMatchObject({
      erased: 1,
      followUps: 1,
    });
    await app.books();
    expect(Object.values(row).join()).not.toContain('secret');
    expect(app.shop.refunds).toEqual([expect.objectContaining({ data: value, tenant: 'secret' })]);
  });

  describe('an operator', () => {
    it.each([
      ['resolves the key with a result', { value: 'booked by hand' }, 1],
      ['resolves it with a failure', { response: { status: 409, body: 'sold out' } }, 0],
    ])('who %s decides', async (_, result, taken) => {
      const app = await open();
      await app.call('key', app.checkout(down));
      const resolved = await app.service.resolve('key', result);
      await app.service.runFollowUps();
      expect({ resolved, taken: app.shop.taken, rows: await outboxOf(app) }).toEqual({
        resolved: true,
        taken,
        rows: [],
      });
    });

    it('cannot forget a charge, but may let the retry resume', async () => {
      const [app, paused] = [await open(), gate()];
      void app.call('key', app.checkout(paused.pass), STALLING);
      await paused.reached;
      await app.untilAbandoned();
      expect({
        withSteps: await app.service.forget('key'),
        withoutSteps: await app.service.forget('key', { keepSteps: true }),
        retry: await app.call('key', app.checkout(), { onAbandoned: 'reject' }),
        books: await app.books(),
      }).toEqual({ withSteps: false, withoutSteps: true, retry: { id: 1 }, books: SOLD });
    });

    it('may forget work that has just committed', async () => {
      const app = await open();
      await app.call('key', app.checkout());
      expect({ forgotten: await app.service.forget('key'), books: await app.books() }).toEqual({
        forgotten: true,
        books: SOLD,
      });
    });
  });

  describe('past the point of no return', () => {
    async function openWithShipment() {
      const app = await open();
      const shipped = (end: () => unknown) => (attempt) =>
        app.checkout(() => attempt.step('ship', () => 'parcel', elsewhere).then(end))(attempt);
      await app.call('key', shipped(down));
      const failed = async () => (await collect(app.service.list({ state: 'failed' }))).length;
      return { app, shipped, failed };
    }

    it('undoes nothing, says so once, and lists the key for longer than its ttl', async () => {
      const { app, failed } = await openWithShipment();
      await app.books();
      await pool().query(`TRUNCATE "${app.store.info.prefix}"`);
      expect({
        books: await app.books(),
        events: app.events.filter(({ type }) => type === 'no-return'),
        failed: await failed(),
        state: (await app.service.inspect('key'))?.state,
        followUps: await collect(app.service.listFollowUps({ state: 'held' })),
        logged: logged('error').filter((line) => line.includes('"ship" has no undo')).length,
      }).toEqual({
        books: { ...NOTHING, taken: 1 },
        events: [expect.objectContaining({ key: 'key', step: 'ship' })],
        failed: 1,
        state: 'failed',
        followUps: [expect.objectContaining({ name: 'refund', step: 'charge' })],
        logged: 1,
      });
    });

    it.each([
      [
        'a retry',
        ({ app, shipped }) =>
          app.call(
            'key',
            shipped(() => undefined),
          ),
        SOLD,
      ],
      ['a result', ({ app }) => app.service.resolve('key', { value: 1 }), { ...NOTHING, taken: 1 }],
      [
        'a failure',
        ({ app }) => app.service.resolve('key', { response: { status: 409 } }),
        NOTHING,
      ],
      ['forget', ({ app }) => app.service.forget('key'), { ...NOTHING, taken: 1 }],
    ])('is settled by %s', async (_, settle, books) => {
      const given = await openWithShipment();
      await given.app.books();
      await settle(given);
      expect({
        books: await given.app.books(),
        failed: await given.failed(),
        rows: await outboxOf(given.app),
      }).toEqual({ books, failed: 0, rows: [] });
    });

    it.each([true, false])(
      'holds the undo if a retry passes both steps by (transactional: %s)',
      async (transactional) => {
        const { app, failed } = await openWithShipment();
        await app.call('key', () => 'shipped already', { transactional });
        await app.books();
        expect({ taken: (await app.books()).taken, failed: await failed() }).toEqual({
          taken: 1,
          failed: 1,
        });
        await app.service.resolve('key', { response: { status: 409 } });
        expect({ books: await app.books(), failed: await failed() }).toEqual({
          books: NOTHING,
          failed: 0,
        });
      },
    );

    it('holds the undo if a rerun of the transaction passes both steps by', async () => {
      const run = (work) => inTransaction(pool(), work).catch(() => inTransaction(pool(), work));
      const app = await open({ transactions: { run } });
      const ship = (attempt) => attempt.step('ship', () => 'parcel', elsewhere).then(down);
      await app.call(
        'key',
        (attempt) => app.runs > 1 || app.checkout(() => ship(attempt))(attempt),
      );
      expect({
        runs: app.runs,
        taken: (await app.books()).taken,
        state: (await app.service.inspect('key'))?.state,
      }).toEqual({ runs: 2, taken: 1, state: 'failed' });
    });

    it('is not reached by a step after completeIn', async () => {
      const app = await open(elsewhere);
      await app.call('key', async (attempt) => {
        await app.shop.chargeIn(attempt, { step: 'first', after: down }).catch(() => undefined);
        await app.shop.chargeIn(attempt);
        await inTransaction(pool(), (tx) => write(tx).then(() => attempt.completeIn(tx, 'order')));
        await attempt.step('mail', () => 1);
      });
      expect(await app.books()).toEqual({ ...SOLD, events: 0 });
    });

    it('is not reached by a step before the charge, or by one that was rolled back', async () => {
      const app = await open();
      await app.call('key', async (attempt) => {
        await attempt.step('quote', () => 5, elsewhere);
        await app.shop.chargeIn(attempt);
        await attempt.step('book', (tx) => write(tx).then(() => 1), { transactional: true });
        await down();
      });
      expect(await app.books()).toEqual(NOTHING);
    });
  });

  describe('is refused before the effect', () => {
    const undo = { ...elsewhere, undo: 'refund' };

    it.each([
      [
        'for a name that nothing has',
        (attempt, fn) => attempt.step('a', fn, { ...undo, undo: 'refnud' }),
        /"refnud", which nothing has registered/,
      ],
      [
        'for a misspelt option',
        (attempt, fn) => attempt.step('a', fn, { ...elsewhere, undoo: 'refund' }),
        /undoo/,
      ],
      [
        'inside a step',
        (attempt, fn) => attempt.step('a', () => attempt.step('b', fn, undo), elsewhere),
        /inside a step/,
      ],
      [
        'in a nested call',
        (_, fn, service) =>
          service.execute('inner', (inner) => inner.step('a', fn, undo), { process: 'inner' }),
        /called from other protected work/,
      ],
    ])('%s', async (_, work, message) => {
      const { service, shop } = await open();
      const run = (attempt) => work(attempt, () => shop.charge(), service);
      const error = await failureOf(service.execute('key', run, { process: 'outer' }));
      expect({ message: error.message, taken: shop.taken }).toEqual({
        message: expect.stringMatching(message),
        taken: 0,
      });
    });

    it('on a store that cannot join a transaction', async () => {
      const [{ service }, shop] = [instanceOn(new MemoryStore()), new Shop()];
      shop.register(service);
      const error = await failureOf(
        service.execute('key', (attempt) => shop.chargeIn(attempt), { process: 'pay' }),
      );
      expect({ message: error.message, taken: shop.taken }).toEqual({
        message: expect.stringContaining('MemoryStore cannot join'),
        taken: 0,
      });
    });

    it('with no outbox table, which other work does without', async () => {
      const app = await open();
      await pool().query(`DROP TABLE "${app.store.info.prefix}_outbox"`);
      const error = await failureOf(app.service.execute('key', app.checkout(), { process: 'pay' }));
      expect({
        message: error.message,
        taken: app.shop.taken,
        other: await app.call('other', (attempt) => attempt.step('a', () => 1, elsewhere)),
        forgotten: await app.service.forget('other'),
      }).toEqual({
        message: expect.stringContaining('migrate()'),
        taken: 0,
        other: 1,
        forgotten: true,
      });
    });
  });

  it('rolls back work that has written its record before a step has given its value', async () => {
    const [app, slow] = [await open(elsewhere), gate()];
    const work = (attempt) =>
      inTransaction(pool(), async (tx) => {
        const charge = app.shop.chargeIn(attempt, { after: slow.pass });
        await slow.reached;
        await write(tx).then(() => attempt.completeIn(tx, 'order'));
        slow.open();
        await charge;
      });
    expect({ answer: await app.call('key', work), books: await app.books() }).toEqual({
      answer: 'MISUSE',
      books: NOTHING,
    });
  });

  it.each([
    ['derives a key of another name', elsewhere, 'orders.charge', 'Use deriveKey("charge")'],
    [
      "joins the work's transaction",
      { transactional: true },
      'charge',
      'a rollback drops its undo',
    ],
  ])('warns of a step that %s', async (_, options, name, warning) => {
    const app = await open();
    await app.call('sound', app.checkout());
    await app.call('key', (attempt) =>
      attempt.step('charge', () => attempt.deriveKey(name), { ...options, undo: 'refund' }),
    );
    expect(logged('warn')).toEqual([expect.stringContaining(warning)]);
  });

  it('fails work that returns with no transaction, and leaves it done', async () => {
    const app = await open(elsewhere);
    const work = (attempt) => app.shop.chargeIn(attempt);
    expect({
      answers: [await app.call('key', work), await app.call('key', work)],
      books: await app.books(),
    }).toEqual({
      answers: ['MISUSE', 'RESULT_UNAVAILABLE'],
      books: { ...NOTHING, taken: 1 },
    });
  });
});

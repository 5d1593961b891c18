import { inspect } from 'node:util';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import { NestFactory } from '@nestjs/core';
import { MongoClient, MongoServerError, type ClientSession } from 'mongodb';
import { IdempotencyService, type Attempt } from 'nestjs-idempotency';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { withDriver } from '../../docs/snippets/mongodb.js';
import { startContext } from '../support/apps.js';
import { startMongoServer } from '../support/databases/mongodb/server.js';
import { useServer } from '../support/databases/suites.js';
import { listingOf } from '../support/listing.js';
import { MONGOD, startMongo } from '../support/servers/mongodb.js';
import { claimOf } from '../support/store-contract.js';
import { until } from '../support/servers/process.js';
import { startProxy } from '../support/servers/proxy.js';
import { IS_LONG_RUN } from '../support/tier.js';
import {
  afterTest,
  describeWith,
  down,
  failureOf,
  gate,
  logger,
  warningsOf,
} from '../support/tools.js';
import { connect, driverCases, keepsTheContract, RECORD, rowOf } from './mongodb-cases.js';

const RAN = { value: 'receipt', replayed: false };
const REPLAYED = { value: 'receipt', replayed: true };
const TRANSIENT = { errorCode: 112, errorLabels: ['TransientTransactionError'] };
/** `RECORD` as text, hex and base64. */
const QUOTED_RECORD = /secret|73 ?65 ?63 ?72 ?65 ?74|c2VjcmV0/i;
const transactional = { process: 'default', transactional: true };

describe('MongoStore refuses', () => {
  const db = new MongoClient('mongodb://127.0.0.1').db('app');

  it.each([undefined, 'mongodb://app:hunter2@127.0.0.1', db.client])('what is no Db', (given) => {
    expect(() => new MongoStore(given as never)).toThrow(/^(?!.*hunter2).*connection\.db/);
  });

  it.each(['', 'a$b', 'system.keys', 'a..b', 'x'.repeat(161), 7])('the name %j', (collection) => {
    expect(() => new MongoStore(db, { collection } as never)).toThrow('MongoStore.collection');
  });
});

describeWith([MONGOD], 'MongoStore', () => {
  const server = useServer(startMongoServer);
  const db = () => server().client.db();
  const pay = async ({ tx }: Attempt, name = 'payment') => {
    await db()
      .collection('effects')
      .insertOne({ name }, { session: tx as ClientSession });
    return 'receipt';
  };
  const payOnce = (attempt: Attempt) => pay(attempt);
  const startApp = async (options = {}) =>
    startContext({ module: { store: await server().newStore(), ...options } });

  function begin(client = server().client) {
    const session = client.startSession();
    afterTest(() => session.endSession());
    session.startTransaction();
    return session;
  }

  function failOnce(command: string, failure: object) {
    const data = { failCommands: [command], ...failure };
    const admin = server().client.db('admin');
    return admin.command({ configureFailPoint: 'failCommand', mode: { times: 1 }, data });
  }

  describe('on a replica set', () => {
    driverCases(() => server().url);

    it("runs the manual's set-up, with transactions of its own", async () => {
      const app = await NestFactory.createApplicationContext(withDriver(server().client), {
        logger,
      });
      afterTest(() => app.close());
      const service = app.get(IdempotencyService);
      await failureOf(service.run('key', (attempt) => pay(attempt).then(down), transactional));
      expect({
        first: await service.run('key', payOnce, transactional),
        retry: await service.run('key', payOnce, transactional),
        effects: await server().effects(),
      }).toEqual({ first: RAN, retry: REPLAYED, effects: ['payment'] });
    });

    it("lists keys beside the trial document of another instance's check", async () => {
      const store = await server().newStore();
      await store.complete('key', claimOf('token'), RECORD);
      const expire = (ttlMonitorEnabled) =>
        server().client.db('admin').command({ setParameter: 1, ttlMonitorEnabled });
      await expire(false);
      afterTest(() => expire(true));
      await failOnce('delete', { errorCode: 8 });
      await failureOf(store.check());
      expect({
        documents: await db().collection('keys').countDocuments(),
        listed: (await listingOf(store)).keys,
      }).toEqual({ documents: 2, listed: ['key'] });
    });

    it('keeps a record of the largest size, twice in one batch', async () => {
      const store = await server().newStore();
      const record = Buffer.alloc(store.maxRecordSize, 1);
      const roundTrip = async (key: string) => {
        await store.claim(key, claimOf('token'));
        await store.complete(key, claimOf('token'), record);
        const found = await store.claim(key, claimOf('retry'));
        return found.state === 'completed' && found.record.equals(record);
      };
      expect(await Promise.all(['a', 'b'].map(roundTrip))).toEqual([true, true]);
    });

    it('fails only the key that the server refuses, and quotes no record', async () => {
      const validator = { $or: [{ fingerprint: '' }, { record: { $exists: false } }] };
      await db().createCollection('validated', { validator });
      const store = new MongoStore(db(), { collection: 'validated' });
      const bids = ['', 'refused', ''].map((fingerprint, index) => ({
        key: `key-${index}`,
        claim: claimOf('token', { fingerprint }),
      }));
      await Promise.all(bids.map(({ key, claim }) => store.claim(key, claim)));
      const [first, error, last] = await Promise.all(
        bids.map(({ key, claim }) => store.complete(key, claim, RECORD).catch((each) => each)),
      );
      expect({ first, code: error.code, last }).toEqual({ first: true, code: 121, last: true });
      expect(inspect(error, { depth: null })).not.toMatch(/consideredValue|secret/);
    });

    it('quotes no record when a transaction is refused it, or a whole batch fails', async () => {
      const store = new MongoStore(db(), { collection: 'strict' });
      await store.migrate();
      await db().command({ collMod: 'strict_commits', validator: { record: { $type: 'int' } } });
      const errors = [await failureOf(store.completeIn(begin(), 'key', claimOf('t'), RECORD))];
      const writeConcernError = { code: 64, errmsg: 'timed out', errInfo: { wtimeout: true } };
      for (const failure of [{ errorCode: 8 }, { writeConcernError }]) {
        await failOnce('update', failure);
        const batch = ['a', 'b'].map((key) => store.complete(key, claimOf('t'), RECORD));
        errors.push(...(await Promise.all(batch.map(failureOf))));
      }
      expect(errors.map(({ code }) => code)).toEqual([121, 8, 8, 64, 64]);
      expect(inspect(errors, { depth: null, showHidden: true })).not.toMatch(QUOTED_RECORD);
    });

    it('quotes no record that a unique index has refused', async () => {
      await db().collection('unique').createIndex({ record: 1 }, { unique: true, sparse: true });
      const store = new MongoStore(db(), { collection: 'unique' });
      await store.complete('first', claimOf('t'), RECORD);
      await store.claim('second', claimOf('t'));
      const error = await failureOf(store.complete('second', claimOf('t'), RECORD));
      expect(error.code).toBe(11000);
      expect(inspect(error, { depth: null, showHidden: true })).not.toMatch(QUOTED_RECORD);
    });
  });

  describe('migrate()', () => {
    it('may run in many instances and after first use, and lets records expire', async () => {
      const newStore = () => new MongoStore(db(), { collection: 'late' });
      const store = newStore();
      await store.complete('brief', claimOf('token', { ttl: 1 }), RECORD);
      await store.claim('lasting', claimOf('token'));
      const [before, refusal] = [await warningsOf(store), await failureOf(store.transaction(down))];
      await Promise.all(Array.from({ length: 4 }, () => newStore().migrate()));
      expect({ before, refusal: refusal.message, after: await warningsOf(store) }).toEqual({
        before: [expect.stringContaining('store.migrate()')],
        refusal: expect.stringContaining('store.migrate()'),
        after: [],
      });
      await until(
        'one key to go',
        async () => (await db().collection('late').countDocuments()) < 2,
      );
      expect(await store.get('lasting')).toMatchObject({ state: 'running' });
    });

    it('refuses a collection that is not its own, and leaves it alone', async () => {
      await db()
        .collection('theirs')
        .insertOne({ key: 'key', expiresAt: new Date(0) });
      const store = new MongoStore(db(), { collection: 'theirs' });
      expect({
        error: (await failureOf(store.migrate())).message,
        warnings: await warningsOf(store),
        indexes: (await db().collection('theirs').indexes()).length,
      }).toEqual({
        error: expect.stringContaining('"theirs"'),
        warnings: [expect.stringContaining('"theirs"')],
        indexes: 1,
      });
    });

    it('adds the outbox beside existing records, for a store that is in use', async () => {
      const store = await server().newStore();
      await store.complete('plain', claimOf('t'), RECORD);
      await store.transaction((tx) => store.insertIn(tx, 'step', claimOf('t'), RECORD));
      await store.outbox.names();
      await db().dropCollection('keys_outbox');
      const documents = () =>
        Promise.all(['keys', 'keys_commits'].map((name) => db().collection(name).find().toArray()));
      const before = await documents();
      const refusals = [
        await failureOf(store.outbox.insert(rowOf('a'))),
        await failureOf(store.outbox.read('joined')),
      ];
      const warnings = await warningsOf(store);
      await store.migrate();
      expect({
        refusals: refusals.map(({ message }) => message),
        warnings,
        inserted: await store.outbox.insert(rowOf('a')),
        documents: await documents(),
        expiring: (await db().collection('keys_outbox').indexes()).filter(
          (index) => 'expireAfterSeconds' in index,
        ),
      }).toEqual({
        refusals: Array(2).fill(expect.stringMatching(/"keys_outbox".*store\.migrate\(\)/)),
        warnings: [],
        inserted: true,
        documents: before,
        expiring: [],
      });
    });

    it("passes over an outbox that is someone else's", async () => {
      await db().collection('late_outbox').drop();
      await db().collection('late_outbox').insertOne({ event: 'theirs' });
      const store = new MongoStore(db(), { collection: 'late' });
      await store.migrate();
      expect({
        warnings: await warningsOf(store),
        refusal: (await failureOf(store.outbox.names())).message,
        indexes: (await db().collection('late_outbox').indexes()).length,
      }).toEqual({
        warnings: [],
        refusal: expect.stringContaining('collection option'),
        indexes: 1,
      });
    });
  });

  describe('the outbox', () => {
    const commits = (session: ClientSession) =>
      session.commitTransaction().then(
        () => true,
        () => false,
      );

    it('examines no row that is not due, or has another name', async () => {
      const { outbox } = await server().newStore();
      afterTest(() => db().dropCollection('keys_outbox'));
      const profiled = connect(server().url, { appName: 'profiled' }).db();
      const reader = new MongoStore(profiled, { collection: 'keys' }).outbox;
      async function addRows(from: number, count: number) {
        // Half of them are not due, and half are another name's.
        const documents = Array.from({ length: count }, (_, index) => ({
          key: `other-${from + index}`,
          id: 'a',
          name: ['paid', 'unknown', 'refund', 'unknown'][index % 4],
          dueAt: new Date(index % 2 ? 0 : Date.now() + 86_400_000),
        }));
        await db().collection('keys_outbox').insertMany(documents);
      }
      async function measure(call: () => Promise<unknown[]>) {
        await db().command({ profile: 2 });
        const found = (await call().finally(() => db().command({ profile: 0 }))).length;
        const [{ keysExamined, docsExamined }] = (await db()
          .collection('system.profile')
          .find({ appName: 'profiled', keysExamined: { $exists: true } })
          .sort({ $natural: -1 })
          .toArray()) as never as [Record<string, number>];
        return { found, keysExamined, docsExamined };
      }
      const costs = async () => ({
        due: await measure(() => reader.due(['paid', 'refund'], 100)),
        names: await measure(() => reader.names()),
        read: await measure(() => reader.read('joined')),
      });
      for (const name of ['paid', 'refund']) await outbox.insert(rowOf(name, { name }));
      await addRows(-10, 10);
      const few = await costs();
      for (let from = 0; from < (IS_LONG_RUN ? 2_000_000 : 20_000); from += 20_000) {
        await addRows(from, 20_000);
      }
      expect({ few, many: await costs() }).toMatchObject({
        few: { due: { found: 2, docsExamined: 2 }, names: { found: 3, docsExamined: 0 } },
        many: few,
      });
    }, 600_000);

    it('quotes no data that the server has refused, and lets nothing commit', async () => {
      const store = await server().newStore();
      await db().command({ collMod: 'keys_outbox', validator: { data: { $type: 'int' } } });
      afterTest(() => db().command({ collMod: 'keys_outbox', validator: {} }));
      const session = begin();
      const rows = [rowOf('a'), rowOf('b')];
      const errors = [
        await failureOf(store.outbox.insert(rowOf('a'))),
        await failureOf(store.insertIn(session, 'joined', claimOf('t'), RECORD, rows)),
      ];
      expect({
        codes: errors.map(({ code }) => code),
        isCommitted: await commits(session),
      }).toEqual({ codes: [121, 121], isCommitted: false });
      expect(inspect(errors, { depth: null, showHidden: true })).not.toMatch(QUOTED_RECORD);
    });

    it('lets nothing commit if neither the rows nor the abort reach the server', async () => {
      const store = await server().newStore();
      const session = begin();
      const fail = (mode: unknown) =>
        server()
          .client.db('admin')
          .command({
            configureFailPoint: 'failCommand',
            mode,
            data: { failCommands: ['update', 'insert'], closeConnection: true },
          });
      await fail({ skip: 1 });
      const { code } = await failureOf(
        store
          .insertIn(session, 'joined', claimOf('cut'), RECORD, [rowOf('a')])
          .finally(() => fail('off')),
      );
      expect({ code, isCommitted: await commits(session) }).toEqual({
        code: 'IDEMPOTENCY_STORE_UNAVAILABLE',
        isCommitted: false,
      });
    });

    it('lets withTransaction try again after a conflict on the rows', async () => {
      const store = await server().newStore();
      let runs = 0;
      await store.transaction(async (session) => {
        if (++runs === 1) {
          await failOnce('update', { errorCode: 112, namespace: 'app.keys_outbox' });
        }
        await store.insertIn(session, 'joined', claimOf('again'), RECORD, [rowOf('a')]);
      });
      expect({ runs, rows: (await store.outbox.read('joined')).length }).toEqual({
        runs: 2,
        rows: 1,
      });
    });
  });

  describe('while a transaction holds a record', () => {
    async function hold(fields = {}) {
      const [store, claim, session] = [
        await server().newStore(),
        claimOf('holder', fields),
        begin(),
      ];
      await store.claim('key', claim);
      expect(await store.completeIn(session, 'key', claim, RECORD)).toBe(true);
      return { store, claim, session };
    }

    it('nothing waits for it, and it still commits', async () => {
      const { store, claim, session } = await hold();
      const [duplicate, neighbour] = await Promise.all(
        ['key', 'other'].map((key) => store.claim(key, claimOf('retry'))),
      );
      expect({
        duplicate: duplicate.state,
        neighbour: neighbour.state,
        renewed: await store.renew('key', claim),
        fate: await store.commitStatus('key', claim),
        release: (await failureOf(store.release('key', claim))).message,
      }).toEqual({
        duplicate: 'running',
        neighbour: 'acquired',
        renewed: true,
        fate: 'open',
        release: expect.stringContaining('still open'),
      });
      await session.commitTransaction();
      await store.release('key', claim);
      expect({
        fate: await store.commitStatus('key', claim),
        entry: await store.get('key'),
      }).toEqual({
        fate: 'committed',
        entry: { state: 'completed', fingerprint: '', record: RECORD },
      });
    });

    it('a lapsed key is taken over only after a rollback', async () => {
      const { store, claim, session } = await hold({ lease: 1 });
      await until(
        'the lease to lapse',
        async () => (await store.get('key'))?.state === 'abandoned',
      );
      const whileOpen = await store.claim('key', claimOf('heir'));
      await session.abortTransaction();
      expect({
        whileOpen: whileOpen.state,
        fate: await store.commitStatus('key', claim),
        after: await store.claim('key', claimOf('heir')),
        fateAfter: await store.commitStatus('key', claim),
      }).toEqual({
        whileOpen: 'running',
        fate: 'rolled back',
        after: { state: 'acquired', takeover: true },
        fateAfter: 'lost',
      });
    });

    it('a committed key is absent once its TTL has ended, whatever the lease', async () => {
      const { store, session } = await hold({ ttl: 1 });
      await session.commitTransaction();
      await until('the record to expire', async () => !(await store.get('key')));
      expect(await store.claim('key', claimOf('next'))).toEqual({
        state: 'acquired',
        takeover: false,
      });
    });

    describe('replaceRecord', () => {
      const record = Buffer.from('erased');
      const copies = async (of: Buffer) =>
        (await db().collection('keys').countDocuments({ record: of })) +
        (await db().collection('keys_commits').countDocuments({ record: of }));

      it('leaves no copy of a committed record, and keeps its expiry and its commit', async () => {
        const { store, claim, session } = await hold({ ttl: 60_000, lease: 600_000 });
        const whileOpen = await store.replaceRecord('key', RECORD, { record });
        await session.commitTransaction();
        expect({
          whileOpen,
          replaced: await store.replaceRecord('key', RECORD, { record }),
          copies: await copies(RECORD),
          entry: await store.get('key'),
          fate: await store.commitStatus('key', claim),
          minutesLeft: Math.ceil(Number(await store.timeLeft('key')) / 60_000),
        }).toEqual({
          whileOpen: false,
          replaced: true,
          copies: 0,
          entry: { state: 'completed', fingerprint: '', record },
          fate: 'committed',
          minutesLeft: 1,
        });
      });

      it('keeps a new ttl through a renewal, and after the commit has gone', async () => {
        const { store, claim, session } = await hold();
        await session.commitTransaction();
        await store.replaceRecord('key', RECORD, { record, ttl: 400 * 86_400_000 });
        await store.renew('key', claim);
        await db().collection('keys_commits').deleteMany();
        expect({
          entry: await store.get('key'),
          daysLeft: Math.ceil(Number(await store.timeLeft('key')) / 86_400_000),
        }).toMatchObject({ entry: { record }, daysLeft: 400 });
      });

      it('finds the commit behind a later record, and under an earlier token', async () => {
        const { store, claim, session } = await hold();
        await session.commitTransaction();
        await store.complete('key', claim, RECORD);
        await store.replaceRecord('key', RECORD, { record, token: 'new' });
        await store.replaceRecord('key', record, { record: Buffer.of(1) });
        const left = [await copies(RECORD), await copies(record)];
        await store.delete('key');
        expect([...left, await copies(Buffer.of(1))]).toEqual([0, 0, 0]);
      });

      it('does not wait for a second transaction that holds the commit', async () => {
        const { store, claim, session } = await hold();
        await session.commitTransaction();
        await store.completeIn(begin(), 'key', claim, Buffer.of(1));
        expect({
          replaced: await store.replaceRecord('key', RECORD, { record }),
          entry: await store.get('key'),
        }).toMatchObject({ replaced: false, entry: { record: RECORD } });
      });

      it('has one winner', async () => {
        const { store, session } = await hold();
        await session.commitTransaction();
        const records = [1, 2, 3].map((byte) => Buffer.of(byte));
        const won = await Promise.all(
          records.map((each) => store.replaceRecord('key', RECORD, { record: each })),
        );
        expect({
          winners: won.filter(Boolean).length,
          copies: await Promise.all(records.map(copies)),
        }).toEqual({ winners: 1, copies: won.map((has) => (has ? 2 : 0)) });
      });
    });

    it('delete erases the record that was committed', async () => {
      const { store, session } = await hold();
      await session.commitTransaction();
      expect({
        deleted: await store.delete('key'),
        left: await db().collection('keys_commits').countDocuments(),
      }).toEqual({ deleted: true, left: 0 });
    });
  });

  describe('in transactions', () => {
    const commitWith = (write: (session) => Promise<boolean>) => async () => {
      const session = begin();
      await write(session).catch(() => undefined);
      return session.commitTransaction().then(
        () => true,
        () => false,
      );
    };

    const catchDuplicate = ({ tx }: Attempt) =>
      db()
        .collection<{ _id: number }>('effects')
        .insertMany([{ _id: 1 }, { _id: 1 }], { session: tx as ClientSession })
        .catch(() => 'caught');

    it('a late commit and a takeover never both win', async () => {
      const store = await server().newStore();
      const round = async (key: string, index: number) => {
        const late = claimOf('late', { lease: 1 });
        await store.claim(key, late);
        await until('the lease to lapse', async () => (await store.get(key))?.state !== 'running');
        const commit = commitWith(async (session) => {
          // Round trips that give the takeover a growing lead.
          for (let trips = 0; trips < index % 4; trips++) await store.get(key);
          return store.completeIn(session, key, late, RECORD);
        });
        const [isCommitted, found] = await Promise.all([
          commit(),
          store.claim(key, claimOf('heir')),
        ]);
        return isCommitted === (found.state === 'acquired') ? [key] : [];
      };
      const keys = Array.from({ length: 12 }, (_, index) => `race-${index}`);
      expect((await Promise.all(keys.map(round))).flat()).toEqual([]);
    });

    it('one of many that insert the same step commits', async () => {
      const store = await server().newStore();
      const commits = Array.from({ length: 6 }, (_, index) =>
        commitWith((session) => store.insertIn(session, 'step', claimOf(`t${index}`), RECORD))(),
      );
      expect((await Promise.all(commits)).filter(Boolean)).toHaveLength(1);
    });

    it('work that withTransaction calls twice takes effect once', async () => {
      const { service } = await startApp();
      await failOnce('commitTransaction', TRANSIENT);
      const runs = { work: 0, charge: 0 };
      const work = async (attempt: Attempt) => {
        runs.work++;
        await attempt.step('charge', () => ++runs.charge, { transactional: false });
        return attempt.step('book', () => pay(attempt), { transactional: true });
      };
      expect({
        first: await service.run('key', work, transactional),
        retry: await service.run('key', work, transactional),
        runs,
        effects: await server().effects(),
      }).toEqual({
        first: RAN,
        retry: REPLAYED,
        runs: { work: 2, charge: 1 },
        effects: ['payment'],
      });
    });

    it("work that catches a database error ends its caller's withTransaction after three runs", async () => {
      let session;
      const { service } = await startApp({ transactions: { current: () => session } });
      const taken = db().collection<{ _id: string }>('taken');
      await taken.insertOne({ _id: 'id' });
      let runs = 0;
      const work = () => taken.insertOne({ _id: 'id' }, { session }).catch(() => ++runs);
      const { message } = await failureOf(
        server().client.withSession((tx) =>
          (session = tx).withTransaction(() => service.run('key', work, transactional)),
        ),
      );
      session = undefined;
      expect({ message, runs, retry: await service.run('key', pay, transactional) }).toEqual({
        message: expect.stringContaining('catches a database error'),
        runs: 3,
        retry: RAN,
      });
    });

    describe.each([
      ['a key', transactional],
      ['no key', { ...transactional, enabled: false }],
    ])('a call with %s, under a run that does not retry,', (_name, options) => {
      /** After a failed commit, its abort throws too and hides that error, as MikroORM's does. */
      const run = (work) =>
        server().client.withSession(async (session) => {
          session.startTransaction();
          try {
            await work(session);
            await session.commitTransaction();
          } catch (error) {
            await session.abortTransaction();
            throw error;
          }
        });

      it.each([
        ['a write conflict', { errorCode: 112 }],
        ['a dropped connection', { closeConnection: true }],
      ])('runs once and may be retried after %s', async (_name, fault) => {
        const { service } = await startApp({ transactions: { run } });
        let runs = 0;
        const work = async (attempt: Attempt) => {
          if (++runs === 1) await failOnce('insert', fault);
          return pay(attempt);
        };
        expect({
          code: (await failureOf(service.run('key', work, options))).code,
          runs,
          retry: await service.run('key', work, options),
          effects: await server().effects(),
        }).toEqual({
          code: 'IDEMPOTENCY_STORE_UNAVAILABLE',
          runs: 1,
          retry: RAN,
          effects: ['payment'],
        });
      });

      it('names the likely cause if the work has caught a database error', async () => {
        const { service } = await startApp({ transactions: { run } });
        const { code, cause } = await failureOf(service.run('key', catchDuplicate, options));
        expect({ code, cause: cause.message }).toEqual({
          code: 'IDEMPOTENCY_STORE_UNAVAILABLE',
          cause: expect.stringContaining('catches a database error'),
        });
      });

      it('is not told to retry after a commit of unknown outcome', async () => {
        const { service } = await startApp({ transactions: { run } });
        await failOnce('commitTransaction', { writeConcernError: { code: 64, errmsg: 'slow' } });
        expect({
          answer: await service.run('key', pay, options).catch(({ name }) => name),
          effects: await server().effects(),
        }).toEqual({
          answer: options === transactional ? RAN : 'MongoWriteConcernError',
          effects: ['payment'],
        });
      });
    });

    it.each([
      ['a write', pay],
      ['a step', (each) => each.step('book', () => pay(each), { transactional: true })],
    ])('outlasts conflicts that %s beside the conflicting one reports', async (_name, sibling) => {
      const { service } = await startApp();
      let runs = 0;
      const work = async (attempt: Attempt) => {
        // The order in which Promise.all may see them: the abort is thrown, and its reason is not.
        if (++runs <= 4) await catchDuplicate(attempt);
        return sibling(attempt);
      };
      expect({
        first: await service.run('key', work, transactional),
        runs,
        effects: await server().effects(),
      }).toEqual({ first: RAN, runs: 5, effects: ['payment'] });
    });

    it('work that catches a database error and writes on ends after ten runs', async () => {
      const { service } = await startApp();
      let runs = 0;
      const work = (attempt: Attempt) => (runs++, catchDuplicate(attempt).then(() => pay(attempt)));
      const { message } = await failureOf(service.run('key', work, transactional));
      expect({ message, runs, entry: await service.inspect('key') }).toEqual({
        message: expect.stringContaining('catches a database error'),
        runs: 10,
      });
    });

    if (IS_LONG_RUN) {
      it('work that has met a conflict outlasts ten aborts in a row', async () => {
        const { service } = await startApp();
        let runs = 0;
        const work = async (attempt: Attempt) => {
          if (++runs === 1) await failOnce('insert', { errorCode: 112 });
          else if (runs <= 11) await catchDuplicate(attempt);
          return pay(attempt);
        };
        const first = await service.run('key', work, transactional);
        expect({ first, runs }).toEqual({ first: RAN, runs: 12 });
      });
    }

    it('a step whose commit fails is not taken for done', async () => {
      const { service } = await startApp();
      const work = (attempt: Attempt) =>
        attempt.step('book', (tx) => pay({ tx } as never), { transactional: true });
      await failOnce('commitTransaction', { errorCode: 8 });
      const { code } = await failureOf(service.run('key', work, { process: 'default' }));
      // The fail point has left the transaction open.
      await server().client.db('admin').command({ killAllSessions: [] });
      expect({
        code,
        retry: await service.run('key', work, { process: 'default' }),
        effects: await server().effects(),
      }).toEqual({ code: 8, retry: RAN, effects: ['payment'] });
    });

    it("a call takes effect once if its caller's withTransaction tries again", async () => {
      let session;
      const { service } = await startApp({ transactions: { current: () => session } });
      let runs = 0;
      const call = () =>
        service.run('key', (attempt) => (runs++, pay(attempt)), { process: 'default' });
      // Not a fail point on the commit, which would leave the first transaction open on the server.
      const conflictOnce = async () => {
        const result = await call();
        if (runs === 1) throw new MongoServerError({ message: 'conflict', ...TRANSIENT });
        return result;
      };
      const first = await server().client.withSession((tx) =>
        (session = tx).withTransaction(conflictOnce),
      );
      session = undefined;
      expect({ first, retry: await call(), runs, effects: await server().effects() }).toEqual({
        first: RAN,
        retry: REPLAYED,
        runs: 2,
        effects: ['payment'],
      });
    });

    it("two calls join a caller's transaction that has already written", async () => {
      const session = begin();
      const { service } = await startApp({ transactions: { current: () => session } });
      await db().collection('effects').insertOne({ name: 'earlier' }, { session });
      for (const key of ['a', 'b']) {
        await service.run(key, (attempt) => pay(attempt, key), { process: 'default' });
      }
      await session.commitTransaction();
      expect({
        retry: await service.run('a', down, { process: 'default' }),
        effects: await server().effects(),
      }).toEqual({
        retry: REPLAYED,
        effects: ['a', 'b', 'earlier'],
      });
    });

    it.each(['before', 'after'])(
      'a handler that loses its lease %s its first write can write no more',
      async (when) => {
        const store = await server().newStore();
        const aborted = gate();
        const abort = store.abortTransaction.bind(store);
        store.abortTransaction = (session) => abort(session).then(aborted.open);
        const { service } = await startApp({ store, lease: '1s' });
        const seen = { runs: 0, open: -1, lateWrite: '' };
        const work = async (attempt: Attempt) => {
          seen.runs++;
          if (when === 'after') await pay(attempt, 'early');
          await service.forget('key');
          await aborted.pass();
          seen.open = await server().openTransactions();
          await pay(attempt, 'late').catch((error) => (seen.lateWrite = error.codeName));
        };
        const { code } = await failureOf(service.run('key', work, transactional));
        expect({ code, ...seen, effects: await server().effects() }).toEqual({
          code: 'IDEMPOTENCY_KEY_IN_USE',
          runs: 1,
          open: 0,
          lateWrite: 'NoSuchTransaction',
          effects: [],
        });
      },
    );

    it('nothing commits if the key cannot be reached and the app swallows that', async () => {
      const store = new MongoStore(connect(server().url, { appName: 'store' }).db(), {
        collection: 'keys',
      });
      await server().newStore();
      await store.claim('key', claimOf('cut-off'));
      await failOnce('update', { errorCode: 8, appName: 'store' });
      const commit = commitWith((tx) => store.completeIn(tx, 'key', claimOf('cut-off'), RECORD));
      expect({ isCommitted: await commit() }).toEqual({ isCommitted: false });
    });

    it("a later commit in the same session is not taken for the work's own", async () => {
      const run = (work) =>
        server().client.withSession(async (session) => {
          session.startTransaction();
          await work(session);
          await session.abortTransaction();
          await session.withTransaction(async () => undefined);
        });
      const { service } = await startApp({ transactions: { run } });
      const { message } = await failureOf(service.run('key', pay, transactional));
      expect({ message, effects: await server().effects() }).toEqual({
        message: expect.stringContaining('was rolled back'),
        effects: [],
      });
    });

    it('a call whose key cannot be reached at its end may be retried', async () => {
      await server().newStore();
      const client = connect(server().url, { appName: 'store', retryWrites: false });
      const { service } = await startApp({
        store: new MongoStore(client.db(), { collection: 'keys' }),
        transactions: {
          run: (work) => server().client.withSession((tx) => tx.withTransaction(work)),
        },
      });
      const work = (attempt: Attempt) =>
        failOnce('update', { closeConnection: true, appName: 'store' }).then(() => pay(attempt));
      expect({
        code: (await failureOf(service.run('key', work, transactional))).code,
        retry: await service.run('key', payOnce, transactional),
        effects: await server().effects(),
      }).toEqual({ code: 'IDEMPOTENCY_STORE_UNAVAILABLE', retry: RAN, effects: ['payment'] });
    });

    it('a call may be retried if the server goes away just after its record is written', async () => {
      const { service } = await startApp();
      const fail = (mode: unknown) =>
        server()
          .client.db('admin')
          .command({
            configureFailPoint: 'failCommand',
            mode,
            data: { failCommands: ['update', 'insert'], errorCode: 8 },
          });
      afterTest(() => fail('off'));
      const work = (attempt: Attempt) => pay(attempt).finally(() => fail({ skip: 1 }));
      const { code } = await failureOf(service.run('key', work, transactional));
      await fail('off');
      expect({ code, effects: await server().effects() }).toEqual({
        code: 'IDEMPOTENCY_STORE_UNAVAILABLE',
        effects: [],
      });
    });

    it.each([{ closeConnection: true }, { errorCode: 10107 }])(
      "a call may be retried after a failover's error that has no label: %j",
      async (failure) => {
        const { service } = await startApp();
        async function work(attempt: Attempt) {
          await failOnce('insert', failure);
          // The driver adds none once it has cleared its pool.
          await pay(attempt).catch((error) => {
            error.errorLabelSet.clear();
            throw error;
          });
        }
        expect({
          code: (await failureOf(service.run('key', work, transactional))).code,
          retry: await service.run('key', payOnce, transactional),
        }).toEqual({ code: 'IDEMPOTENCY_STORE_UNAVAILABLE', retry: RAN });
      },
    );

    it('a call may be retried once the driver has dropped connections that fell silent', async () => {
      const proxy = await startProxy(server().port);
      const url = server().url.replace(`${server().port}`, `${proxy.port}`);
      const client = connect(url, { connectTimeoutMS: 1000, heartbeatFrequencyMS: 500 });
      afterTest(() => proxy.close());
      await server().newStore();
      const { service } = await startApp({
        store: new MongoStore(client.db(), { collection: 'keys' }),
      });
      let runs = 0;
      const work = async ({ tx }: Attempt) => {
        const effects = client.db().collection('effects');
        await effects.insertOne({ name: 'before' }, { session: tx as ClientSession });
        if (++runs === 1) proxy.silenceOpenConnections();
        await effects.insertOne({ name: 'after' }, { session: tx as ClientSession });
        return 'receipt';
      };
      expect({
        first: (await failureOf(service.run('key', work, transactional))).code,
        retry: await service.run('key', work, transactional),
        runs,
        effects: await server().effects(),
      }).toEqual({
        first: 'IDEMPOTENCY_STORE_UNAVAILABLE',
        retry: RAN,
        runs: 2,
        effects: ['after', 'before'],
      });
    });
  });

  describe('on a standalone server with users', () => {
    let root: MongoClient;
    let urlOf: (user: string) => string;
    beforeAll(async () => {
      const { url } = await startMongo({ standalone: true, flags: ['--auth'] });
      urlOf = (user) => `${url.replace('//', `//${user}:password@`)}&authSource=admin`;
      const create = (client: MongoClient, createUser: string, role: object | string) =>
        client.db('admin').command({ createUser, pwd: 'password', roles: [role] });
      const first = new MongoClient(url);
      await create(first, 'root', 'root').finally(() => first.close());
      root = new MongoClient(urlOf('root'));
      for (const role of ['read', 'readWrite']) await create(root, role, { role, db: 'app' });
    });
    afterAll(() => root.close());

    keepsTheContract(() => urlOf('readWrite'));

    it('warns of a user who may only read', async () => {
      await new MongoStore(root.db()).migrate();
      const check = (user: string) => warningsOf(new MongoStore(connect(urlOf(user)).db()));
      expect({ read: await check('read'), readWrite: await check('readWrite') }).toEqual({
        read: [expect.stringContaining('may not use the collection "idempotency_records"')],
        readWrite: [],
      });
    });

    it('lets a user migrate who may not set up the outbox, or use it', async () => {
      await new MongoStore(root.db()).migrate();
      await root.db().dropCollection('idempotency_records_outbox');
      const privileges = ['idempotency_records', 'idempotency_records_commits'].map(
        (collection) => ({
          resource: { db: 'app', collection },
          actions: ['find', 'insert', 'update', 'remove', 'listIndexes'],
        }),
      );
      await root.db('admin').command({ createRole: 'narrow', privileges, roles: [] });
      await root.db('admin').command({ createUser: 'narrow', pwd: 'password', roles: ['narrow'] });
      const storeOf = (user: string) => new MongoStore(connect(urlOf(user)).db());
      const [narrow, reader] = [storeOf('narrow'), storeOf('read')];
      await Promise.all([narrow.migrate(), reader.migrate()]);
      const refusals = await Promise.all(
        [narrow, reader].map(({ outbox }) => failureOf(outbox.read('key'))),
      );
      await storeOf('readWrite').migrate();
      refusals.push(await failureOf(reader.outbox.insert(rowOf('a'))));
      expect({
        warnings: await warningsOf(narrow),
        refusals: refusals.map(({ message }) => message),
      }).toEqual({
        warnings: [],
        refusals: ['Grant it', 'store.migrate()', 'Grant it'].map((fix) =>
          expect.stringContaining(fix),
        ),
      });
    });

    it('quotes no record that the user may not write', async () => {
      await new MongoStore(root.db()).complete('done', claimOf('t'), RECORD);
      const store = new MongoStore(connect(urlOf('read')).db());
      const errors = await Promise.all([
        failureOf(store.replaceRecord('done', RECORD, { record: RECORD })),
        ...['a', 'b'].map((key) => failureOf(store.complete(key, claimOf('t'), RECORD))),
      ]);
      expect(errors.map(({ code }) => code)).toEqual([13, 13, 13]);
      expect(inspect(errors, { depth: null, showHidden: true })).not.toMatch(QUOTED_RECORD);
    });

    it.each([
      ['its own', () => undefined],
      ["the app's", () => ({ run: (work) => root.withSession((tx) => tx.withTransaction(work)) })],
    ])('refuses %s transaction before the work starts', async (_, transactions) => {
      const { service } = await startApp({
        store: new MongoStore(root.db()),
        transactions: transactions(),
      });
      let runs = 0;
      const { message } = await failureOf(service.run('key', () => ++runs, transactional));
      expect({ message, runs, entry: await service.inspect('key') }).toEqual({
        message: expect.stringContaining('replica set'),
        runs: 0,
        entry: undefined,
      });
    });

    it("has sessions that another deployment's store refuses", async () => {
      const store = await server().newStore();
      const { message } = await failureOf(store.checkTransaction(begin(root)));
      expect(message).toContain('in another database');
    });
  });
});

import { randomUUID } from 'node:crypto';
import { describe, expect, it } from '@jest/globals';
import { MongoClient } from 'mongodb';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { DATABASES } from '../support/databases/index.js';
import { useServer } from '../support/databases/suites.js';
import { startProxy } from '../support/servers/proxy.js';
import { claimOf } from '../support/store-contract.js';
import { afterTest, describeWith, down, gate } from '../support/tools.js';

/** The three stores have the members that are used here. */
type Store = PostgresStore;

const RECORD = Buffer.from('receipt');
const BURST = 600;
/** Far fewer than one for each key, with room for opening connections. */
const FEW = BURST / 6;

function newCalls(count: number, fields = {}) {
  const prefix = randomUUID();
  return Array.from({ length: count }, (_, index) => ({
    key: `${prefix}-${index}`,
    claim: claimOf(`token-${index}`, fields),
  }));
}

const recordOf = async (store: Store, key: string) => String((await store.get(key))?.['record']);

for (const database of DATABASES) {
  describeWith(database.programs, `batches on ${database.name}`, () => {
    const server = useServer(() => database.start());

    async function connect(url = server().url) {
      let store;
      if (url.startsWith('mongodb')) {
        const client = new MongoClient(url);
        afterTest(() => client.close());
        store = new MongoStore(client.db());
      } else {
        store = url.startsWith('mysql') ? new MysqlStore(url) : new PostgresStore(url);
        afterTest(() => store.onShutdown());
      }
      await store.migrate();
      return store as Store;
    }

    async function connectByProxy() {
      const url = new URL(server().url);
      const proxy = await startProxy(Number(url.port));
      afterTest(() => proxy.close());
      url.port = String(proxy.port);
      const store = await connect(url.href);
      let requests = 0;
      proxy.dropsRequest = () => (requests++, false);

      /** The different answers that the calls get, and whether they took few requests. */
      async function burst(calls, send) {
        const before = requests;
        const answers = await Promise.all(calls.map(({ key, claim }) => send(key, claim)));
        const distinct = [...new Set(answers.map((answer) => answer?.state ?? answer))];
        const taken = requests - before;
        return { answers: distinct, requests: taken <= FEW ? 'few' : taken };
      }
      return { store, burst };
    }
    const all = (answer: unknown) => ({ answers: [answer], requests: 'few' });

    describe('a burst takes few requests', () => {
      it('to claim, renew, read and release', async () => {
        const [{ store, burst }, calls] = [await connectByProxy(), newCalls(BURST)];
        expect({
          claim: await burst(calls, (key, claim) => store.claim(key, claim)),
          duplicate: await burst(calls, (key) => store.claim(key, claimOf('duplicate'))),
          renew: await burst(calls, (key, claim) => store.renew(key, claim)),
          get: await burst(calls, (key) => store.get(key)),
          release: await burst(calls, (key, claim) => store.release(key, claim)),
          renewAfter: await burst(calls, (key, claim) => store.renew(key, claim)),
          getAfter: await burst(calls, (key) => store.get(key)),
        }).toEqual({
          claim: all('acquired'),
          duplicate: all('running'),
          renew: all(true),
          get: all('running'),
          release: all(undefined),
          renewAfter: all(false),
          getAfter: all(undefined),
        });
      });

      it('to take over abandoned keys, and give them up again', async () => {
        const [{ store, burst }, calls] = [await connectByProxy(), newCalls(BURST)];
        await burst(calls, (key) => store.claim(key, claimOf('dead', { lease: 0 })));
        expect({
          takeover: await burst(calls, (key, claim) => store.claim(key, claim)),
          release: await burst(calls, (key, claim) => store.release(key, claim)),
          get: await burst(calls, (key) => store.get(key)),
        }).toEqual({ takeover: all('acquired'), release: all(undefined), get: all('abandoned') });
      });

      it('to complete expired, absent and taken keys, and to ask what has committed', async () => {
        const [{ store, burst }, calls] = [await connectByProxy(), newCalls(BURST)];
        const completeAs = (claim) => burst(calls, (key) => store.complete(key, claim, RECORD));
        expect({
          absent: await completeAs(claimOf('brief', { ttl: 0 })),
          expired: await completeAs(claimOf('lasting')),
          taken: await completeAs(claimOf('late')),
        }).toEqual({ absent: all(true), expired: all(true), taken: all(false) });

        const joined = newCalls(FEW * 2);
        await burst(joined, (key, claim) => store.claim(key, claim));
        await store.transaction(async (tx) => {
          for (const { key, claim } of joined) await store.completeIn(tx, key, claim, RECORD);
        });
        expect(await burst(joined, (key, claim) => store.commitStatus(key, claim))).toEqual(
          all('committed'),
        );
      });
    });

    it('gives each key of a mixed batch its own answer', async () => {
      const [store, calls] = [await connect(), newCalls(40, { lease: 0 })];
      const each = (send) => Promise.all(calls.map(({ key, claim }, n) => send(key, claim, n)));
      const stranger = claimOf('stranger');
      await each((key, claim) => store.claim(key, claim));
      const renewed = await each((key, claim, n) =>
        store.renew(key, n % 2 ? stranger : { ...claim, lease: 60_000 }),
      );
      await each((key, claim, n) => store.release(key, n % 4 < 2 ? stranger : claim));
      expect({ renewed, states: await each(async (key) => (await store.get(key))?.state) }).toEqual(
        {
          renewed: calls.map((_, n) => n % 2 === 0),
          states: calls.map((_, n) => ['running', 'abandoned', undefined, undefined][n % 4]),
        },
      );
    });

    it.each([
      ['in one batch', 1, 12],
      ['in several batches of two instances', 2, 200],
    ])('stores one of the completions that race for an absent key %s', async (_, count, racers) => {
      const stores = [await connect(), await connect()].slice(0, count);
      for (const { key } of newCalls(5)) {
        const names = Array.from({ length: racers }, (_, index) => `racer-${index}`);
        const answers = await Promise.all(
          names.map((name, n) => stores[n % count].complete(key, claimOf(name), Buffer.from(name))),
        );
        expect(names.filter((_, n) => answers[n])).toEqual([await recordOf(stores[0], key)]);
      }
    });

    it('lets two instances write the same keys in opposite orders', async () => {
      const [first, second, calls] = [await connect(), await connect(), newCalls(400)];
      const completeAll = (store: Store, name: string, order) =>
        Promise.all(order.map(({ key }) => store.complete(key, claimOf(name), Buffer.from(name))));
      const [forwards, backwards] = await Promise.all([
        completeAll(first, 'first', calls),
        completeAll(second, 'second', calls.toReversed()),
      ]);
      expect({
        second: backwards.toReversed(),
        records: await Promise.all(calls.map(({ key }) => recordOf(first, key))),
      }).toEqual({
        second: forwards.map((isStored) => !isStored),
        records: forwards.map((isStored) => (isStored ? 'first' : 'second')),
      });
    });

    it('renews and releases the other keys while a transaction holds one', async () => {
      const [{ store, burst }, calls, hold] = [await connectByProxy(), newCalls(BURST), gate()];
      await burst(calls, (key, claim) => store.claim(key, claim));
      const held = calls[77];
      const ended = store.transaction((tx) =>
        store.completeIn(tx, held.key, held.claim, RECORD).then(hold.pass).then(down),
      );
      await hold.reached;
      const release = (key, claim) => store.release(key, claim).catch(() => `${key} refused`);
      const seen = {
        renew: await burst(calls, (key, claim) => store.renew(key, claim)),
        release: (await burst(calls, release)).answers,
        left: (await Promise.all(calls.map(({ key }) => store.get(key)))).filter(Boolean).length,
      };
      hold.open();
      await ended.catch(() => undefined);
      expect(seen).toEqual({
        renew: all(true),
        release: [undefined, `${held.key} refused`],
        left: 1,
      });
    });

    it('stores a small result ahead of a queue of large ones', async () => {
      const [store, [small, ...large]] = [await connect(), newCalls(61)];
      await Promise.all([small, ...large].map(({ key, claim }) => store.claim(key, claim)));
      const record = Buffer.alloc(900_000, 'x');
      let stored = 0;
      const writes = large.map(async ({ key, claim }) => {
        if (await store.complete(key, claim, record)) stored++;
      });
      await store.complete(small.key, small.claim, RECORD);
      const isAhead = stored < large.length / 2;
      await Promise.all(writes);
      expect({ isAhead, stored }).toEqual({ isAhead: true, stored: large.length });
    });
  });
}

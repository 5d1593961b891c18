import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type AddressInfo } from 'node:net';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import { MongoClient } from 'mongodb';
import type { Claim } from 'nestjs-idempotency';
import { MongoStore } from 'nestjs-idempotency/mongodb';
import { MysqlStore } from 'nestjs-idempotency/mysql';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { isTransactional, type TransactionalStore } from '../../lib/engine/store.js';
import { fixture } from '../formats/released.js';
import { collect, LEASE, PAY } from '../on-call/support.js';
import { startContext } from '../support/apps.js';
import { DATABASES } from '../support/databases/index.js';
import { useServer } from '../support/databases/suites.js';
import { LOOPBACK, until } from '../support/servers/process.js';
import { poolFor } from '../support/stores.js';
import { afterTest, describeWith, down, failureOf, gate } from '../support/tools.js';

/** The three stores have the members that are used here. */
type Store = PostgresStore;

const RECORD = Buffer.from('by the transaction');
const SETTLED = Buffer.from('by hand');
const MINUTE = 60_000;
const PAGE = 500;

const newClaim = (fields: Partial<Claim> = {}): Claim => ({
  token: randomUUID(),
  fingerprint: 'same',
  lease: MINUTE,
  ttl: MINUTE,
  mayTakeOver: true,
  ...fields,
});
const numbered = (prefix: string, count: number) =>
  Array.from({ length: count }, (_, index) => `${prefix}${String(index).padStart(4, '0')}`);
const claimAll = (store: Store, keys: string[], fields?: Partial<Claim>) =>
  Promise.all(keys.map((key) => store.claim(key, newClaim(fields))));

const pagesOf = (store: Store, prefix: string) => collect(store.list(prefix));

const keysOf = async (store: Store, prefix: string) =>
  (await pagesOf(store, prefix)).flatMap((page) => page.map(({ key }) => key)).sort();

/** What each way of reading says of a key. */
async function viewsOf(store: Store, key: string) {
  const listed = (await pagesOf(store, key)).flat().find((each) => each.key === key);
  const minutes = (timeLeft?: number) => timeLeft && Math.round(timeLeft / MINUTE);
  return {
    get: (await store.get(key))?.state,
    list: listed?.state,
    minutes: minutes(await store.timeLeft(key)),
    listedMinutes: minutes(listed?.timeLeft),
  };
}

const seenAs = (state?: string, minutes?: number) => ({
  get: state,
  list: state,
  minutes,
  listedMinutes: minutes,
});

async function abandon(store: Store, key: string, fields?: Partial<Claim>) {
  const claim = newClaim({ lease: 1, ...fields });
  await store.claim(key, claim);
  await until('the lease to lapse', async () => (await store.get(key))?.state === 'abandoned');
  return claim;
}

/** A transaction that has made its write, and stays open until the test ends it. */
async function holdOpen(store: Store, write: Parameters<Store['transaction']>[0]) {
  const hold = gate();
  let isToCommit = false;
  const ended = store.transaction(async (tx) => {
    expect(await write(tx)).toBe(true);
    await hold.pass();
    if (!isToCommit) await down();
  });
  await Promise.race([hold.reached, ended]);
  const rollBack = () => (hold.open(), ended.catch(() => undefined));
  afterTest(rollBack);
  return { rollBack, commit: () => ((isToCommit = true), hold.open(), ended) };
}

const tryToCommit = (store: Store, key: string, claim: Claim) =>
  store
    .transaction(async (tx) => (await store.completeIn(tx, key, claim, RECORD)) || down())
    .catch(() => false);

async function recordOf(store: Store, key: string) {
  const entry = await store.get(key);
  return entry?.state === 'completed' ? String(entry.record) : entry?.state;
}

it('each store has every transaction method', () => {
  // The compiler checks their types here, since the published declarations leave them out.
  const stores: (TransactionalStore & Required<Pick<TransactionalStore, 'canJoin'>>)[] = [
    PostgresStore.prototype,
    MysqlStore.prototype,
    MongoStore.prototype,
  ];
  expect(stores.map(isTransactional)).toEqual([true, true, true]);
});

it.each([
  ['PostgresStore', (address: string) => new PostgresStore(`postgres://app@${address}/shop`)],
  ['MysqlStore', (address: string) => new MysqlStore(`mysql://app@${address}/shop`)],
  [
    'MongoStore',
    (address: string) => {
      const client = new MongoClient(`mongodb://${address}/shop`, { serverSelectionTimeoutMS: 50 });
      afterTest(() => client.close());
      return new MongoStore(client.db());
    },
  ],
])('the check of a %s fails in an outage, so that it is made again', async (_, connect) => {
  const broken = createServer((socket) => socket.destroy()).listen(0, LOOPBACK);
  afterTest(() => broken.close());
  await once(broken, 'listening');
  const store = connect(`${LOOPBACK}:${(broken.address() as AddressInfo).port}`) as Store;
  afterTest(() => store.onShutdown?.());

  expect((await failureOf(store.check())).message).toMatch(/connection|ECONNRESET/i);
});

for (const database of DATABASES) {
  describeWith(database.programs, `on ${database.name}`, () => {
    const server = useServer(() => database.start());
    let store: Store;
    beforeAll(async () => {
      store = (await server().newStore({ table: 'shared' })) as Store;
    });
    afterAll(() => store.onShutdown?.());
    const newKey = () => `key-${randomUUID()}`;

    describe('list and timeLeft', () => {
      it('page through live keys of any length, past a page of expired ones', async () => {
        const live = [...numbered('p:b', PAGE + 1), 'p:', 'p:~', 'p:'.padEnd(200, 'z')];
        const outside = ['p', 'p9~~~~~', 'p;', 'p;b0000', 'P:b0000'];
        await claimAll(store, numbered('p:a', PAGE + 1), { lease: 0, ttl: 0 });
        await claimAll(store, [...live, ...outside]);
        const pages = await pagesOf(store, 'p:');
        expect(Math.max(...pages.map(({ length }) => length))).toBeLessThanOrEqual(PAGE);
        expect(await keysOf(store, 'p:')).toEqual(live.sort());
        expect(await keysOf(store, '')).toEqual([...live, ...outside].sort());
        expect(await keysOf(store, 'p'.repeat(300))).toEqual([]);
        expect(await viewsOf(store, 'p:a0000')).toEqual(seenAs(undefined));
      });

      it('count a renewal, and not the renewal of a key that has since completed', async () => {
        const key = newKey();
        const claim = await abandon(store, key);
        expect(await viewsOf(store, key)).toEqual(seenAs('abandoned', 1));
        await store.renew(key, { ...claim, lease: 5 * MINUTE });
        expect(await viewsOf(store, key)).toEqual(seenAs('running', 6));
        expect(await store.deleteIf(key, 'abandoned')).toBe(false);
        await store.complete(key, claim, RECORD);
        expect(await viewsOf(store, key)).toEqual(seenAs('completed', 1));
      });

      it('show a transactional step only once it has committed', async () => {
        const key = newKey();
        const claim = newClaim({ ttl: 3 * MINUTE });
        const open = await holdOpen(store, (tx) => store.insertIn(tx, key, claim, RECORD));
        expect(await viewsOf(store, key)).toEqual(seenAs(undefined));
        expect(await store.deleteIf(key, 'running')).toBe(false);
        await open.commit();
        expect(await viewsOf(store, key)).toEqual(seenAs('completed', 3));
        expect(await keysOf(store, key.slice(0, -1))).toEqual([key]);
      });
    });

    describe('a lapsed key whose open transaction has written its result', () => {
      async function hold() {
        const key = newKey();
        const claim = await abandon(store, key);
        const open = await holdOpen(store, (tx) => store.completeIn(tx, key, claim, RECORD));
        expect({
          removed: await store.deleteIf(key, 'abandoned'),
          removedByToken: await store.deleteIf(key, 'abandoned', claim.token),
          takeover: (await store.claim(key, newClaim())).state,
        }).toEqual({
          removed: false,
          removedByToken: false,
          takeover: 'running',
        });
        expect(await viewsOf(store, key)).toEqual(seenAs('abandoned', 1));
        return { key, ...open };
      }

      it('is neither removed nor taken over, and then commits', async () => {
        const { key, commit } = await hold();
        await commit();
        expect(await store.deleteIf(key, 'abandoned')).toBe(false);
        expect(await viewsOf(store, key)).toEqual(seenAs('completed', 1));
        expect(await recordOf(store, key)).toBe('by the transaction');
        expect(await store.deleteIf(key, 'completed')).toBe(true);
        expect(await viewsOf(store, key)).toEqual(seenAs(undefined));
      });

      if (database.name === 'MongoDB') {
        it('is removed by a plain delete, and still commits, as the manual warns', async () => {
          const { key, commit } = await hold();
          expect(await store.delete(key)).toBe(true);
          await commit();
          expect(await viewsOf(store, key)).toEqual(seenAs(undefined));
        });
      }

      it('is removed once that has rolled back', async () => {
        const { key, rollBack } = await hold();
        await rollBack();
        expect(await store.deleteIf(key, 'abandoned')).toBe(true);
        expect(await viewsOf(store, key)).toEqual(seenAs(undefined));
      });
    });

    describe('a transaction that writes its result late', () => {
      it('cannot commit after deleteIf', async () => {
        const key = newKey();
        const late = await abandon(store, key);
        expect({
          removed: await store.deleteIf(key, 'abandoned'),
          committed: await tryToCommit(store, key, late),
          record: await recordOf(store, key),
        }).toEqual({ removed: true, committed: false, record: undefined });
      });

      it('cannot commit after a takeover, before or after that completes', async () => {
        const [key, heir] = [newKey(), newClaim()];
        const late = await abandon(store, key);
        await store.claim(key, heir);
        expect({
          committedBefore: await tryToCommit(store, key, late),
          settled: await store.complete(key, heir, SETTLED),
          committedAfter: await tryToCommit(store, key, late),
          record: await recordOf(store, key),
        }).toEqual({
          committedBefore: false,
          settled: true,
          committedAfter: false,
          record: 'by hand',
        });
      });

      it('and a deleteIf that races it never both win', async () => {
        for (let lead = 0; lead < 12; lead++) {
          const key = newKey();
          const late = await abandon(store, key);
          const remove = async () => {
            // Round trips that give the transaction a growing lead.
            for (let trips = 0; trips < lead; trips++) await store.timeLeft(key);
            return store.deleteIf(key, 'abandoned');
          };
          const [committed, removed] = await Promise.all([tryToCommit(store, key, late), remove()]);
          expect({ removed, record: await recordOf(store, key) }).toEqual({
            removed: !committed,
            record: committed ? 'by the transaction' : undefined,
          });
        }
      });
    });

    describe('the service, while a stalled attempt is about to commit', () => {
      async function stall() {
        const [key, hold] = [newKey(), gate()];
        const options = { ...PAY, process: key };
        let isToCommit = false;
        const run = (work) =>
          store.transaction(async (tx) => {
            const value = await work(tx);
            await hold.pass();
            return isToCommit ? value : down();
          });
        // To the database, its process has stopped renewing and never gives the key up.
        const silent = { renew: async () => true, release: async () => undefined };
        const stalled = await startContext({
          module: { store: Object.assign(Object.create(store), silent), transactions: { run } },
        });
        const { service } = await startContext({ module: { store } });
        const ended = stalled.service
          .execute(key, () => 'by the attempt', { ...options, lease: LEASE, transactional: true })
          .catch(() => undefined);
        await hold.reached;
        await until('the key to be listed as abandoned', async () => {
          const [found] = await collect(service.list({ state: 'abandoned', process: key }));
          return found?.key === key;
        });
        const resolve = () => service.resolve(key, { value: 'by hand' }, { process: key });
        const forget = () => service.forget(key, { process: key, ifState: 'abandoned' });
        expect({ resolved: await resolve(), forgotten: await forget() }).toEqual({
          resolved: false,
          forgotten: false,
        });
        return {
          resolve,
          forget,
          retry: () => service.execute(key, () => 'by the retry', options),
          end: ({ commit }) => ((isToCommit = commit), hold.open(), ended),
        };
      }

      it("changes nothing, and a retry gets the attempt's result", async () => {
        const { end, resolve, retry } = await stall();
        await end({ commit: true });
        expect({ resolved: await resolve(), retry: await retry() }).toEqual({
          resolved: false,
          retry: 'by the attempt',
        });
      });

      it.each([
        ['resolve', 'by hand'],
        ['forget', 'by the retry'],
      ] as const)('can %s the key after a rollback', async (method, value) => {
        const key = await stall();
        await key.end({ commit: false });
        await until(`${method} to succeed`, key[method]);
        expect(await key.retry()).toBe(value);
      });
    });

    if (database.name !== 'PostgreSQL') return;

    async function storeOver(sql: string, table: string) {
      const pool = poolFor(server().url);
      afterTest(() => pool.end());
      await pool.query(sql.replaceAll('idempotency_records', table));
      const made = new PostgresStore(pool, { table });
      afterTest(() => made.onShutdown());
      return made;
    }

    it("lists and removes the first release's rows", async () => {
      const rows = JSON.parse(fixture('stores.json')).postgres;
      const old = await storeOver(fixture('postgres.sql') + rows, 'released');
      expect((await pagesOf(old, '')).flat()).toMatchObject([
        { key: 'completed', state: 'completed' },
        { key: 'renewed', state: 'running' },
      ]);
      expect({
        completed: await old.deleteIf('completed', 'completed'),
        renewed: await old.deleteIf('renewed', 'running', 'token'),
        left: await keysOf(old, ''),
      }).toEqual({ completed: true, renewed: true, left: [] });
    });

    it('lists a table whose keys have another collation', async () => {
      const schema = fixture('postgres.sql').replaceAll('COLLATE "C"', 'COLLATE "en-x-icu"');
      const other = await storeOver(schema, 'collated');
      // Here the two cases take turns, so the keys with one prefix are not neighbours.
      await claimAll(other, [...numbered('a', PAGE), ...numbered('A', PAGE)]);
      expect(await keysOf(other, 'a')).toEqual(numbered('a', PAGE));
    });
  });
}

import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, jest } from '@jest/globals';
import {
  compareAndSetStore,
  keyValueStore,
  type CompareAndSetBackend,
  type VersionedValue,
} from 'nestjs-idempotency';
import { compareAndSetStore as fromCore } from 'nestjs-idempotency/core';
import { startContext } from '../support/apps.js';
import { brokenCases, claimOf } from '../support/store-contract.js';
import { fill, listingOf, onCallMethodsOf } from '../support/listing.js';
import { until } from '../support/servers/process.js';
import { afterTest, down, failureOf, gate, warningsOf } from '../support/tools.js';

const RECORD = Buffer.from('result');

type Versioning = (value: string, old?: VersionedValue) => unknown;
const unique: Versioning = () => Symbol();
const counter: Versioning = (_, old) => Number(old?.version ?? 0) + 1;

/** A database in a Map. Like DynamoDB, it keeps a value past its ttl. */
function database(versioning = unique) {
  const rows = new Map<string, VersionedValue>();
  const put = (key, value) => !!rows.set(key, { value, version: versioning(value, rows.get(key)) });
  const backend: CompareAndSetBackend = {
    read: (key) => rows.get(key),
    write: (key, value, version) => rows.get(key)?.version === version && put(key, value),
    remove: (key, version) => rows.get(key)?.version === version && rows.delete(key),
  };
  const storeWith = (changes = {}) => compareAndSetStore({ ...backend, ...changes });
  return { rows, put, backend, storeWith, store: storeWith() };
}

/** Each method of `backend`, made through `around`. */
const wrapped = (backend, around, methods = ['read', 'write', 'remove']) =>
  Object.fromEntries(
    methods.map((name) => [name, (...given) => around(() => backend[name](...given))]),
  );

const delayed = async (call) => {
  await sleep(Math.random() * 5);
  return sleep(Math.random() * 5, await call());
};

/** As a driver does that has lost the first reply. */
const sentTwice = async (call) => (await call(), delayed(call));

describe('the methods for whoever is on call', () => {
  it('include list only if the backend has it', () => {
    const { store, storeWith } = database();
    expect({
      plain: onCallMethodsOf(store),
      listing: onCallMethodsOf(storeWith({ list: async function* () {} })),
      cache: onCallMethodsOf(keyValueStore(new Map())),
    }).toEqual({
      plain: ['deleteIf', 'replaceRecord', 'timeLeft'],
      listing: ['deleteIf', 'replaceRecord', 'timeLeft', 'list'],
      cache: ['deleteIf', 'replaceRecord', 'timeLeft'],
    });
  });

  it('keep the contract over a backend that lists every row, foreign ones too', async () => {
    const { rows, put, storeWith } = database();
    const store = storeWith({
      async *list() {
        yield [...rows].map(([key, { value }]) => ({ key, value }));
      },
    });
    put('foreign', 'text');
    const written = await fill(store, 2);
    expect((await listingOf(store)).keys).toEqual(written);
    expect(await brokenCases(store, store)).toEqual([]);
  });

  it("leave a new attempt's claim alone when a removal has lost its reply", async () => {
    const { backend, store, storeWith } = database();
    await store.claim('key', claimOf('old'));
    const losing = storeWith({
      remove: async (key, version) => {
        await backend.remove(key, version);
        await store.claim('key', claimOf('new'));
        return false;
      },
    });
    expect({
      isRemoved: await losing.deleteIf!('key', 'running'),
      isHeld: await store.renew('key', claimOf('new')),
    }).toEqual({ isRemoved: true, isHeld: true });
  });

  it('do not report a removal if a retry took the key over and completed it first', async () => {
    const { backend, store, storeWith } = database();
    await store.claim('key', claimOf('dead', { lease: 1 }));
    await until('the lease to lapse', async () => (await store.get('key'))?.state === 'abandoned');
    const late = storeWith({
      remove: async (key, version) => {
        await store.claim('key', claimOf('retry'));
        await store.complete('key', claimOf('retry'), RECORD);
        return backend.remove(key, version);
      },
    });
    expect({
      isRemoved: await late.deleteIf!('key', 'abandoned'),
      state: (await store.get('key'))?.state,
    }).toEqual({ isRemoved: false, state: 'completed' });
  });
});

describe('the contract', () => {
  const broken = (backend) => brokenCases(compareAndSetStore(backend), fromCore(backend));

  it.each<[string, Versioning]>([
    ['a unique version', unique],
    ['the value as its own version', (value) => value],
  ])('holds with a peer, delays and %s', async (_, versioning) => {
    expect(await broken(wrapped(database(versioning).backend, delayed))).toEqual([]);
  });

  it('holds when every write and removal loses its reply and is sent again', async () => {
    const { backend } = database();
    const repeating = { ...backend, ...wrapped(backend, sentTwice, ['write', 'remove']) };
    expect(await broken(repeating)).toEqual([]);
  });

  it('fails when write ignores its condition', async () => {
    const { backend, put } = database();
    expect(await broken(wrapped({ ...backend, write: put }, delayed))).toContainEqual(
      expect.stringContaining('one of many racing claims acquires an absent key'),
    );
  });
});

describe('a reply that is lost', () => {
  it('does not make a first attempt look like a takeover, or cost a second write', async () => {
    const { backend, storeWith } = database();
    let writes = 0;
    const store = storeWith(wrapped(backend, (call) => (writes++, sentTwice(call)), ['write']));
    expect({ found: await store.claim('key', claimOf('a')), writes }).toEqual({
      found: { state: 'acquired', takeover: false },
      writes: 1,
    });
  });

  it.each(['release', 'delete'])(
    "does not let a %s remove the next attempt's claim",
    async (method) => {
      const { backend, storeWith, store: peer } = database();
      const claimedMeanwhile = async (call) => {
        await call();
        await peer.claim('key', claimOf('next'));
        return call();
      };
      const store = storeWith(wrapped(backend, claimedMeanwhile, ['remove']));
      await store.claim('key', claimOf('first'));
      await store[method]('key', claimOf('first'));
      expect({ isHeld: await peer.renew('key', claimOf('next')) }).toEqual({ isHeld: true });
    },
  );

  it('frees a key whose claim landed and then failed', async () => {
    const { backend, storeWith, rows } = database();
    const store = storeWith(wrapped(backend, (call) => (call(), down()), ['write']));
    const { service } = await startContext({ module: { store } });
    const { code } = await failureOf(service.execute('key', () => 1, { process: 'default' }));
    expect(code).toBe('IDEMPOTENCY_STORE_UNAVAILABLE');
    await until('the key to be free', () => rows.size === 0);
  });
});

describe('a call that is held up', () => {
  function holding(method: string) {
    const { backend, storeWith, store: peer } = database();
    const held = gate();
    const slow = storeWith(wrapped(backend, (call) => held.pass().then(call), [method]));
    return { held, slow, peer };
  }

  it("cannot renew over another attempt's claim, after its own was released", async () => {
    const { held, slow, peer } = holding('write');
    await peer.claim('key', claimOf('first'));
    const renewal = slow.renew('key', claimOf('first'));
    await held.reached;
    await peer.release('key', claimOf('first'));
    await peer.claim('key', claimOf('next'));
    held.open();
    expect({ first: await renewal, next: await peer.renew('key', claimOf('next')) }).toEqual({
      first: false,
      next: true,
    });
  });

  it('cannot renew over its own result', async () => {
    const { held, slow, peer } = holding('write');
    await peer.claim('key', claimOf('first'));
    const renewal = slow.renew('key', claimOf('first'));
    await held.reached;
    await peer.complete('key', claimOf('first'), RECORD);
    held.open();
    await renewal;
    expect(await peer.get('key')).toMatchObject({ state: 'completed' });
  });

  it('still deletes a key that was renewed meanwhile', async () => {
    const { held, slow, peer } = holding('remove');
    await peer.claim('key', claimOf('first'));
    const deleted = slow.delete('key');
    await held.reached;
    await peer.renew('key', claimOf('first'));
    held.open();
    expect({ deleted: await deleted, left: await peer.get('key') }).toEqual({ deleted: true });
  });
});

describe('writes that keep being refused', () => {
  it('end as an outage if the key does not change', async () => {
    const write = jest.fn(() => false);
    const error = await failureOf(database().storeWith({ write }).claim('key', claimOf('a')));
    expect({ message: error.message, tries: write.mock.calls.length }).toEqual({
      message: expect.stringContaining('reads are stale'),
      tries: 9,
    });
  });

  it("end as a key in use if others change it, and so do not run under onStoreError: 'proceed'", async () => {
    const { put, storeWith } = database();
    let rivals = 0;
    const write = (key, value) => {
      put(key, JSON.stringify({ ...JSON.parse(value), token: `rival${rivals++}`, expiresAt: 0 }));
      return false;
    };
    const store = { ...storeWith({ write }), check: undefined };
    const { service } = await startContext({ module: { store, onStoreError: 'proceed' } });
    let runs = 0;
    const { code } = await failureOf(service.execute('key', () => ++runs, { process: 'default' }));
    expect({ code, runs }).toEqual({ code: 'IDEMPOTENCY_KEY_IN_USE', runs: 0 });
  });
});

const SLOT = {
  version: 1,
  token: 't',
  fingerprint: '',
  takeover: false,
  leaseEnd: 0,
  expiresAt: 0,
};
const FOREIGN = [
  '',
  'secret',
  'null',
  '{"version":1}',
  JSON.stringify({ ...SLOT, version: 2 }),
  JSON.stringify({ ...SLOT, expiresAt: 'never' }),
  JSON.stringify({ ...SLOT, record: 5 }),
];

describe.each([
  [
    'compareAndSetStore',
    (value) => {
      const { put, store } = database();
      put('key', value);
      return store;
    },
  ],
  ['keyValueStore', (value) => keyValueStore(new Map([['key', value]]))],
])('a foreign value in %s', (_, storeHolding) => {
  it.each(FOREIGN)('such as %j is an error and no miss, until it is deleted', async (value) => {
    const store = storeHolding(value);
    const claim = claimOf('a');
    for (const method of ['claim', 'renew', 'complete', 'release', 'get']) {
      await expect(store[method]('key', claim, RECORD)).rejects.toMatchObject({
        code: 'IDEMPOTENCY_RECORD_UNREADABLE',
        message: expect.not.stringContaining('secret'),
      });
    }
    expect({ deleted: await store.delete('key'), found: await store.claim('key', claim) }).toEqual({
      deleted: true,
      found: { state: 'acquired', takeover: false },
    });
  });
});

describe('a backend that is written wrongly', () => {
  it.each([undefined, {}, new Map()])('such as %p is refused', (backend) => {
    expect(() => compareAndSetStore(backend as CompareAndSetBackend)).toThrow(
      'read, write and remove',
    );
  });

  it.each([
    ['read', 'bare text', 'text'],
    ['read', 'false', false],
    ['read', 'no version', { value: JSON.stringify(SLOT) }],
    ['write', 'nothing', undefined],
    ['write', "a driver's result", { rowCount: 0 }],
  ])('fails the call if %s gives %s', async (method, _, answer) => {
    const store = database().storeWith({ [method]: () => answer });
    await expect(store.claim('key', claimOf('a'))).rejects.toThrow(`The ${method}() given to`);
  });

  type Database = ReturnType<typeof database>;
  it.each<[string, (given: Database) => object, Versioning?]>([
    ['read() did not find', () => ({ read: () => undefined })],
    ['the key had to be absent', ({ put }) => ({ write: put })],
    [
      'write() acted on an old version',
      ({ put, rows }) => ({
        write: (key, value, version) =>
          rows.has(key) === (version !== undefined) && put(key, value),
      }),
    ],
    ['remove() acted on an old version', ({ rows }) => ({ remove: (key) => rows.delete(key) })],
    ['a version came back after remove()', () => ({}), counter],
  ])('stops the boot: %s', async (fault, changes, versioning = unique) => {
    const given = database(versioning);
    const boot = startContext({ module: { store: given.storeWith(changes(given)) } });
    await expect(boot).rejects.toThrow(fault);
  });

  it('is told from a right one, in which the check leaves nothing', async () => {
    const { store, rows } = database();
    expect({ warnings: await warningsOf(store), left: rows.size }).toEqual({
      warnings: [],
      left: 0,
    });
  });
});

it('gives write a ttl that covers the lease, and then the result', async () => {
  const { backend, storeWith } = database();
  const ttls: number[] = [];
  const store = storeWith({
    write: (key, value, version, ttl) => (ttls.push(ttl), backend.write(key, value, version, ttl)),
  });
  const claim = claimOf('a', { lease: 30_000, ttl: 5000 });
  await store.claim('key', claim);
  await store.complete('key', claim, RECORD);
  expect(ttls).toEqual([35_000, 5000]);
});

it('does not take over its own work when the clock is set forward', async () => {
  const { store } = database();
  await store.claim('key', claimOf('first'));
  const now = jest.spyOn(Date, 'now').mockReturnValue(Date.now() + 3_600_000);
  afterTest(() => now.mockRestore());
  expect(await store.claim('key', claimOf('retry'))).toMatchObject({ state: 'running' });
});

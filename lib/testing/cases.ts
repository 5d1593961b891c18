import { deepStrictEqual, equal, ok } from 'node:assert/strict';
import type { Claim, ClaimResult, IdempotencyStore } from '../engine/store.js';

/** What a case is given. Its key is its own, so cases may run at once on a store that has other data. */
export interface Bench {
  readonly store: IdempotencyStore;
  readonly peer: IdempotencyStore;
  readonly key: string;
  readonly short: number;
  readonly claim: (fields?: Partial<Claim>) => Claim;
  /** Waits until `short` has surely passed. */
  readonly outlast: () => Promise<void>;
}

const RECORD = Buffer.from('first');
const OTHER_RECORD = Buffer.from('second');
const RACERS = 24;
const FORTY_DAYS = 40 * 24 * 60 * 60 * 1000;

/** Compares what the contract names, and allows a store its own extra fields. */
export function is(found: ClaimResult | undefined, expected: string): void {
  let actual: string = found?.state ?? 'absent';
  if (found?.state === 'acquired') actual += found.takeover ? ' by takeover' : '';
  else if (found) actual += ` ${found.fingerprint}`;
  if (found?.state === 'completed') actual += ` ${found.record.toString()}`;
  equal(actual, expected);
}

export async function hold({ store, key, claim }: Bench, fields?: Partial<Claim>): Promise<Claim> {
  const holder = claim(fields);
  equal((await store.claim(key, holder)).state, 'acquired');
  return holder;
}

export async function abandon(bench: Bench): Promise<Claim> {
  const holder = await hold(bench, { lease: bench.short });
  await bench.outlast();
  return holder;
}

async function race({ store, peer, key, claim }: Bench): Promise<ClaimResult> {
  const results = await Promise.all(
    Array.from({ length: RACERS }, (_, index) => (index % 2 ? store : peer).claim(key, claim())),
  );
  const [winner, ...others] = results.filter(({ state }) => state !== 'running');
  ok(
    winner && others.length === 0,
    `${others.length + (winner ? 1 : 0)} of ${RACERS} racing claims did not find the key running`,
  );
  return winner;
}

export const CASES: Record<string, (bench: Bench) => Promise<void>> = {
  async 'an absent key is acquired, and then is running for others'({ store, peer, key, claim }) {
    is(await store.get(key), 'absent');
    is(await store.claim(key, claim()), 'acquired');
    is(await peer.claim(key, claim({ fingerprint: 'other' })), 'running same');
    is(await peer.get(key), 'running same');
  },

  async 'a completed key gives its record and fingerprint to every claim'(bench) {
    const { store, peer, key, claim } = bench;
    const holder = await hold(bench);
    equal(await store.complete(key, holder, RECORD), true);
    is(await peer.claim(key, claim({ fingerprint: 'other' })), 'completed same first');
    is(await store.claim(key, holder), 'completed same first');
    is(await peer.get(key), 'completed same first');
  },

  async 'records are opaque bytes, and a fingerprint may be empty'(bench) {
    const record = Buffer.from(Array.from({ length: 100_000 }, (_, index) => index % 256));
    const given = Buffer.from(record);
    await bench.store.complete(bench.key, await hold(bench, { fingerprint: '' }), given);
    given.fill(0);
    const found = await bench.peer.get(bench.key);
    ok(found?.state === 'completed' && record.equals(found.record), 'the record came back changed');
    equal(found.fingerprint, '');
  },

  async 'keys that differ at all are different keys'({ store, key, claim }) {
    const endings = [
      'a',
      'A',
      '%',
      '_',
      `'";--`,
      '*',
      '#',
      'x'.repeat(150) + '1',
      'x'.repeat(150) + '2',
    ];
    for (const ending of endings) is(await store.claim(key + ending, claim()), 'acquired');
  },

  async 'a released key is absent'(bench) {
    await bench.store.release(bench.key, await hold(bench));
    is(await bench.peer.claim(bench.key, bench.claim({ fingerprint: 'other' })), 'acquired');
  },

  async 'another token can neither renew, complete nor release'(bench) {
    const { peer, key, claim } = bench;
    await hold(bench);
    equal(await peer.renew(key, claim()), false);
    equal(await peer.complete(key, claim(), RECORD), false);
    await peer.release(key, claim());
    is(await peer.get(key), 'running same');
  },

  async 'a completed record survives releases, renewals and other tokens'(bench) {
    const { store, key, claim } = bench;
    const holder = await hold(bench);
    await store.complete(key, holder, RECORD);
    await store.release(key, holder);
    equal(await store.renew(key, holder), true);
    equal(await store.complete(key, claim(), OTHER_RECORD), false);
    is(await store.get(key), 'completed same first');
  },

  async 'every call can be repeated with the same token'(bench) {
    const { store, key } = bench;
    const first = await hold(bench);
    is(await store.claim(key, first), 'acquired');
    await store.release(key, first);
    const second = await hold(bench);
    await store.release(key, first);
    is(await store.get(key), 'running same');
    equal(await store.complete(key, second, RECORD), true);
    equal(await store.complete(key, second, OTHER_RECORD), true);
    is(await store.get(key), 'completed same second');
  },

  async 'a result is kept even if the store has lost the claim'({ store, key, claim }) {
    const holder = claim();
    equal(await store.renew(key, holder), false);
    is(await store.get(key), 'absent');
    equal(await store.complete(key, holder, RECORD), true);
    is(await store.get(key), 'completed same first');
  },

  async 'a lapsed lease is abandoned, and is taken over only if allowed and the same'(bench) {
    const { peer, key, claim } = bench;
    await abandon(bench);
    is(await peer.get(key), 'abandoned same');
    is(await peer.claim(key, claim({ mayTakeOver: false })), 'abandoned same');
    is(await peer.claim(key, claim({ fingerprint: 'other' })), 'abandoned same');
    const heir = claim();
    is(await peer.claim(key, heir), 'acquired by takeover');
    is(await peer.claim(key, heir), 'acquired by takeover');
  },

  async 'an attempt that was taken over has no say'(bench) {
    const { store, key } = bench;
    const dead = await abandon(bench);
    await hold(bench);
    equal(await store.renew(key, dead), false);
    equal(await store.complete(key, dead, RECORD), false);
    await store.release(key, dead);
    is(await store.get(key), 'running same');
  },

  async 'an attempt whose lease lapsed unnoticed still completes'(bench) {
    equal(await bench.store.complete(bench.key, await abandon(bench), RECORD), true);
    is(await bench.store.get(bench.key), 'completed same first');
  },

  async 'a released takeover is abandoned again, even after a renewal'(bench) {
    const { store, key, claim } = bench;
    await abandon(bench);
    const heir = await hold(bench);
    await store.renew(key, heir);
    await store.release(key, heir);
    await store.release(key, heir);
    equal(await store.renew(key, heir), false);
    is(await store.get(key), 'abandoned same');
    is(await store.claim(key, claim()), 'acquired by takeover');
  },

  async 'a renewal extends the lease, past the TTL too'(bench) {
    const { store, key, short, outlast } = bench;
    const holder = await hold(bench, { lease: short * 2, ttl: 1 });
    equal(await store.renew(key, { ...holder, lease: 60_000 }), true);
    for (let round = 0; round < 2; round++) await outlast();
    is(await bench.peer.claim(key, bench.claim()), 'running same');
  },

  async 'a record lives for its TTL from completion, whatever the lease'(bench) {
    const { store, key, short, outlast, claim } = bench;
    const [brief, lasting] = [claim({ ttl: short }), claim({ lease: short })];
    await store.claim(`${key}+`, lasting);
    await store.complete(`${key}+`, lasting, RECORD);
    await store.claim(key, brief);
    await outlast();
    is(await store.get(key), 'running same');
    await store.complete(key, brief, RECORD);
    await outlast();
    is(await store.get(`${key}+`), 'completed same first');
    is(await store.get(key), 'absent');
    is(await store.claim(key, claim({ fingerprint: 'other' })), 'acquired');
  },

  async 'an abandoned key is forgotten when its TTL ends'(bench) {
    await hold(bench, { lease: 1, ttl: bench.short });
    await bench.outlast();
    is(await bench.store.claim(bench.key, bench.claim({ mayTakeOver: false })), 'acquired');
  },

  async 'a lease or a TTL of over 30 days does not overflow'(bench) {
    const { store, key, outlast } = bench;
    const holder = await hold(bench, { lease: FORTY_DAYS, ttl: FORTY_DAYS });
    await outlast();
    is(await store.get(key), 'running same');
    await store.complete(key, holder, RECORD);
    await outlast();
    is(await store.get(key), 'completed same first');
  },

  async 'delete removes a key in any state, and says whether there was one'(bench) {
    const { store, key } = bench;
    await hold(bench);
    const removed = [await store.delete(key)];
    await store.complete(key, await hold(bench), RECORD);
    removed.push(await store.delete(key), await store.delete(key));
    deepStrictEqual(removed, [true, true, false]);
    is(await store.get(key), 'absent');
  },

  async 'one of many racing claims acquires an absent key'(bench) {
    for (let round = 0; round < 5; round++) {
      is(await race({ ...bench, key: bench.key + round }), 'acquired');
    }
  },

  async 'one of many racing claims takes over an abandoned key'(bench) {
    await abandon(bench);
    is(await race(bench), 'acquired by takeover');
  },

  async 'one of many racing claims acquires an expired key'(bench) {
    await bench.store.complete(bench.key, await hold(bench, { ttl: bench.short }), RECORD);
    await bench.outlast();
    is(await race(bench), 'acquired');
  },

  async 'one of many racing completions writes an absent key, and its record is kept'(bench) {
    const { store, peer, claim } = bench;
    for (let round = 0; round < 5; round++) {
      const key = bench.key + round;
      const stored = await Promise.all(
        Array.from({ length: RACERS }, (_, index) =>
          (index % 2 ? store : peer).complete(key, claim(), Buffer.from(`${index}`)),
        ),
      );
      const winners = stored.filter(Boolean).length;
      equal(winners, 1, `${winners} of ${RACERS} racing completions returned true`);
      is(await peer.get(key), `completed same ${stored.indexOf(true)}`);
    }
  },

  async 'a late completion and a takeover never both win'(bench) {
    const rounds = Array.from({ length: 8 }, async (_, round) => {
      const key = bench.key + round;
      const late = await abandon({ ...bench, key });
      const [completed, found] = await Promise.all([
        bench.store.complete(key, late, RECORD),
        bench.peer.claim(key, bench.claim()),
      ]);
      equal(completed, found.state !== 'acquired');
    });
    await Promise.all(rounds);
  },
};

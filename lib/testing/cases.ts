import { deepStrictEqual, equal, ok } from 'node:assert/strict';
import type { Claim, ClaimResult, IdempotencyStore } from '../engine/store.js';

/** What a case is given. Its key is its own, so cases may run at once on a store that has other data. */
export interface CaseContext {
  readonly store: IdempotencyStore;
  readonly peer: IdempotencyStore;
  readonly key: string;
  readonly shortTime: number;
  readonly newClaim: (fields?: Partial<Claim>) => Claim;
  /** Waits until `shortTime` has surely passed. */
  readonly waitOut: () => Promise<void>;
}

const RECORD = Buffer.from('first');
const OTHER_RECORD = Buffer.from('second');
const RACERS = 24;
const FORTY_DAYS = 40 * 24 * 60 * 60 * 1000;

/** Compares what the contract names, and allows a store its own extra fields. */
export function assertEntry(found: ClaimResult | undefined, expected: string): void {
  let actual: string = found?.state ?? 'absent';
  if (found?.state === 'acquired') actual += found.takeover ? ' by takeover' : '';
  else if (found) actual += ` ${found.fingerprint}`;
  if (found?.state === 'completed') actual += ` ${found.record.toString()}`;
  equal(actual, expected);
}

export async function hold(
  { store, key, newClaim }: CaseContext,
  fields?: Partial<Claim>,
): Promise<Claim> {
  const holder = newClaim(fields);
  equal((await store.claim(key, holder)).state, 'acquired');
  return holder;
}

export async function abandon(context: CaseContext): Promise<Claim> {
  const holder = await hold(context, { lease: context.shortTime });
  await context.waitOut();
  return holder;
}

async function race({ store, peer, key, newClaim }: CaseContext): Promise<ClaimResult> {
  const results = await Promise.all(
    Array.from({ length: RACERS }, (_, index) => (index % 2 ? store : peer).claim(key, newClaim())),
  );
  const [winner, ...others] = results.filter(({ state }) => state !== 'running');
  ok(
    winner && others.length === 0,
    `${others.length + (winner ? 1 : 0)} of ${RACERS} racing claims did not find the key running`,
  );
  return winner;
}

export const CASES: Record<string, (context: CaseContext) => Promise<void>> = {
  async 'an absent key is acquired, and then is running for others'({
    store,
    peer,
    key,
    newClaim,
  }) {
    assertEntry(await store.get(key), 'absent');
    assertEntry(await store.claim(key, newClaim()), 'acquired');
    assertEntry(await peer.claim(key, newClaim({ fingerprint: 'other' })), 'running same');
    assertEntry(await peer.get(key), 'running same');
  },

  async 'a completed key gives its record and fingerprint to every claim'(context) {
    const { store, peer, key, newClaim } = context;
    const holder = await hold(context);
    equal(await store.complete(key, holder, RECORD), true);
    assertEntry(await peer.claim(key, newClaim({ fingerprint: 'other' })), 'completed same first');
    assertEntry(await store.claim(key, holder), 'completed same first');
    assertEntry(await peer.get(key), 'completed same first');
  },

  async 'records are opaque bytes, and a fingerprint may be empty'(context) {
    const record = Buffer.from(Array.from({ length: 100_000 }, (_, index) => index % 256));
    const given = Buffer.from(record);
    await context.store.complete(context.key, await hold(context, { fingerprint: '' }), given);
    given.fill(0);
    const found = await context.peer.get(context.key);
    ok(found?.state === 'completed' && record.equals(found.record), 'the record came back changed');
    equal(found.fingerprint, '');
  },

  async 'keys that differ at all are different keys'({ store, key, newClaim }) {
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
    for (const ending of endings) {
      assertEntry(await store.claim(key + ending, newClaim()), 'acquired');
    }
  },

  async 'a released key is absent'(context) {
    await context.store.release(context.key, await hold(context));
    assertEntry(
      await context.peer.claim(context.key, context.newClaim({ fingerprint: 'other' })),
      'acquired',
    );
  },

  async 'another token can neither renew, complete nor release'(context) {
    const { peer, key, newClaim } = context;
    await hold(context);
    equal(await peer.renew(key, newClaim()), false);
    equal(await peer.complete(key, newClaim(), RECORD), false);
    await peer.release(key, newClaim());
    assertEntry(await peer.get(key), 'running same');
  },

  async 'a completed record survives releases, renewals and other tokens'(context) {
    const { store, key, newClaim } = context;
    const holder = await hold(context);
    await store.complete(key, holder, RECORD);
    await store.release(key, holder);
    equal(await store.renew(key, holder), true);
    equal(await store.complete(key, newClaim(), OTHER_RECORD), false);
    assertEntry(await store.get(key), 'completed same first');
  },

  async 'every call can be repeated with the same token'(context) {
    const { store, key } = context;
    const first = await hold(context);
    assertEntry(await store.claim(key, first), 'acquired');
    await store.release(key, first);
    const second = await hold(context);
    await store.release(key, first);
    assertEntry(await store.get(key), 'running same');
    equal(await store.complete(key, second, RECORD), true);
    equal(await store.complete(key, second, OTHER_RECORD), true);
    assertEntry(await store.get(key), 'completed same second');
  },

  async 'a result is kept even if the store has lost the claim'({ store, key, newClaim }) {
    const holder = newClaim();
    equal(await store.renew(key, holder), false);
    assertEntry(await store.get(key), 'absent');
    equal(await store.complete(key, holder, RECORD), true);
    assertEntry(await store.get(key), 'completed same first');
  },

  async 'a lapsed lease is abandoned, and is taken over only if allowed and the same'(context) {
    const { peer, key, newClaim } = context;
    await abandon(context);
    assertEntry(await peer.get(key), 'abandoned same');
    assertEntry(await peer.claim(key, newClaim({ mayTakeOver: false })), 'abandoned same');
    assertEntry(await peer.claim(key, newClaim({ fingerprint: 'other' })), 'abandoned same');
    const successor = newClaim();
    assertEntry(await peer.claim(key, successor), 'acquired by takeover');
    assertEntry(await peer.claim(key, successor), 'acquired by takeover');
  },

  async 'an attempt that was taken over has no say'(context) {
    const { store, key } = context;
    const dead = await abandon(context);
    await hold(context);
    equal(await store.renew(key, dead), false);
    equal(await store.complete(key, dead, RECORD), false);
    await store.release(key, dead);
    assertEntry(await store.get(key), 'running same');
  },

  async 'an attempt whose lease lapsed unnoticed still completes'(context) {
    equal(await context.store.complete(context.key, await abandon(context), RECORD), true);
    assertEntry(await context.store.get(context.key), 'completed same first');
  },

  async 'a released takeover is abandoned again, even after a renewal'(context) {
    const { store, key, newClaim } = context;
    await abandon(context);
    const successor = await hold(context);
    await store.renew(key, successor);
    await store.release(key, successor);
    await store.release(key, successor);
    equal(await store.renew(key, successor), false);
    assertEntry(await store.get(key), 'abandoned same');
    assertEntry(await store.claim(key, newClaim()), 'acquired by takeover');
  },

  async 'a renewal extends the lease, past the TTL too'(context) {
    const { store, key, shortTime, waitOut } = context;
    const holder = await hold(context, { lease: shortTime * 2, ttl: 1 });
    equal(await store.renew(key, { ...holder, lease: 60_000 }), true);
    for (let round = 0; round < 2; round++) await waitOut();
    assertEntry(await context.peer.claim(key, context.newClaim()), 'running same');
  },

  async 'a record lives for its TTL from completion, whatever the lease'(context) {
    const { store, key, shortTime, waitOut, newClaim } = context;
    const [brief, lasting] = [newClaim({ ttl: shortTime }), newClaim({ lease: shortTime })];
    await store.claim(`${key}+`, lasting);
    await store.complete(`${key}+`, lasting, RECORD);
    await store.claim(key, brief);
    await waitOut();
    assertEntry(await store.get(key), 'running same');
    await store.complete(key, brief, RECORD);
    await waitOut();
    assertEntry(await store.get(`${key}+`), 'completed same first');
    assertEntry(await store.get(key), 'absent');
    assertEntry(await store.claim(key, newClaim({ fingerprint: 'other' })), 'acquired');
  },

  async 'an abandoned key is forgotten when its TTL ends'(context) {
    await hold(context, { lease: 1, ttl: context.shortTime });
    await context.waitOut();
    assertEntry(
      await context.store.claim(context.key, context.newClaim({ mayTakeOver: false })),
      'acquired',
    );
  },

  async 'a lease or a TTL of over 30 days does not overflow'(context) {
    const { store, key, waitOut } = context;
    const holder = await hold(context, { lease: FORTY_DAYS, ttl: FORTY_DAYS });
    await waitOut();
    assertEntry(await store.get(key), 'running same');
    await store.complete(key, holder, RECORD);
    await waitOut();
    assertEntry(await store.get(key), 'completed same first');
  },

  async 'delete removes a key in any state, and says whether there was one'(context) {
    const { store, key } = context;
    await hold(context);
    const removed = [await store.delete(key)];
    await store.complete(key, await hold(context), RECORD);
    removed.push(await store.delete(key), await store.delete(key));
    deepStrictEqual(removed, [true, true, false]);
    assertEntry(await store.get(key), 'absent');
  },

  async 'one of many racing claims acquires an absent key'(context) {
    for (let round = 0; round < 5; round++) {
      assertEntry(await race({ ...context, key: context.key + round }), 'acquired');
    }
  },

  async 'one of many racing claims takes over an abandoned key'(context) {
    await abandon(context);
    assertEntry(await race(context), 'acquired by takeover');
  },

  async 'one of many racing claims acquires an expired key'(context) {
    await context.store.complete(
      context.key,
      await hold(context, { ttl: context.shortTime }),
      RECORD,
    );
    await context.waitOut();
    assertEntry(await race(context), 'acquired');
  },

  async 'one of many racing completions writes an absent key, and its record is kept'(context) {
    const { store, peer, newClaim } = context;
    for (let round = 0; round < 5; round++) {
      const key = context.key + round;
      const stored = await Promise.all(
        Array.from({ length: RACERS }, (_, index) =>
          (index % 2 ? store : peer).complete(key, newClaim(), Buffer.from(`${index}`)),
        ),
      );
      const winners = stored.filter(Boolean).length;
      equal(winners, 1, `${winners} of ${RACERS} racing completions returned true`);
      assertEntry(await peer.get(key), `completed same ${stored.indexOf(true)}`);
    }
  },

  async 'a late completion and a takeover never both win'(context) {
    const rounds = Array.from({ length: 8 }, async (_, round) => {
      const key = context.key + round;
      const late = await abandon({ ...context, key });
      const [completed, found] = await Promise.all([
        context.store.complete(key, late, RECORD),
        context.peer.claim(key, context.newClaim()),
      ]);
      equal(completed, found.state !== 'acquired');
    });
    await Promise.all(rounds);
  },
};

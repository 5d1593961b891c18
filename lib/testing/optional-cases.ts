import { deepStrictEqual, equal, ok } from 'node:assert/strict';
import type { StoredKey } from '../engine/store.js';
import { abandon, assertEntry, hold, type CaseContext } from './cases.js';

const RECORD = Buffer.from('first');
const OTHER = Buffer.from([0, 32, 255]);
const MINUTE = 60_000;
/** For a slow call, and for a clock that counts whole seconds. */
const SLACK = 10_000;
const RACES = 8;

function assertAbout(timeLeft: number | undefined, expected: number): void {
  ok(
    timeLeft !== undefined && Math.abs(timeLeft - expected) < SLACK,
    `${timeLeft} ms are left, and not about ${expected}`,
  );
}

async function complete(context: CaseContext, ttl = MINUTE): Promise<void> {
  await context.store.complete(context.key, await hold(context, { ttl }), RECORD);
}

async function assertRecord({ store, key }: CaseContext, record?: Buffer): Promise<void> {
  const entry = await store.get(key);
  const found = entry?.state === 'completed' && [entry.fingerprint, entry.record.toString('hex')];
  deepStrictEqual(found, ['same', record?.toString('hex')]);
}

/** The rules of the optional methods. A store that lacks a method passes its cases. */
export const OPTIONAL_CASES: Record<string, (context: CaseContext) => Promise<void>> = {
  async 'deleteIf, if there is one, removes a key only in the given state'(context) {
    const { peer, key } = context;
    if (!peer.deleteIf) return;
    const enter = { running: hold, abandoned: abandon, completed: complete };
    const states = ['running', 'abandoned', 'completed'] as const;
    for (const state of states) {
      equal(await peer.deleteIf(key, state), false);
      await enter[state](context);
      for (const other of states.filter((each) => each !== state)) {
        equal(await peer.deleteIf(key, other), false, `a key that is ${state} passed as ${other}`);
      }
      equal((await peer.get(key))?.state, state);
      equal(await peer.deleteIf(key, state), true);
      assertEntry(await peer.get(key), 'absent');
    }
  },

  async "deleteIf, if there is one, leaves another claim's key alone"(context) {
    const { store, key, newClaim } = context;
    if (!store.deleteIf) return;
    const { token } = await hold(context);
    equal(await store.deleteIf(key, 'running', newClaim().token), false);
    equal(await store.deleteIf(key, 'running', token), true);
  },

  async 'deleteIf, if there is one, never removes a key that a racing takeover won'(context) {
    const { store, peer, newClaim } = context;
    const race = async (key: string): Promise<void> => {
      await abandon({ ...context, key });
      const [isRemoved, found] = await Promise.all([
        store.deleteIf?.(key, 'abandoned'),
        peer.claim(key, newClaim()),
      ]);
      // A store may turn a claim away while the removal has the key locked.
      if (found.state !== 'acquired') return equal(isRemoved, true);
      equal(isRemoved, !found.takeover);
      assertEntry(await store.get(key), 'running same');
    };
    if (!store.deleteIf) return;
    await Promise.all(Array.from({ length: RACES }, (_, index) => race(`${context.key}-${index}`)));
  },

  async 'replaceRecord, if there is one, changes only a completed key that has the old record'(
    context,
  ) {
    const { store, peer, key } = context;
    if (!peer.replaceRecord) return;
    equal(await peer.replaceRecord(key, RECORD, { record: OTHER }), false);
    assertEntry(await peer.get(key), 'absent');
    const holder = await hold(context, { ttl: 5 * MINUTE });
    equal(await peer.replaceRecord(key, RECORD, { record: OTHER }), false);
    assertEntry(await peer.get(key), 'running same');
    await store.complete(key, holder, RECORD);
    equal(await peer.replaceRecord(key, Buffer.from('FIRST'), { record: OTHER }), false);
    equal(await peer.replaceRecord(key, RECORD, { record: OTHER }), true);
    await assertRecord(context, OTHER);
    equal(await store.renew(key, holder), true, 'the key has lost its token');
    if (store.timeLeft) assertAbout(await store.timeLeft(key), 5 * MINUTE);
  },

  async 'replaceRecord, if there is one, sets the token and the ttl that it is given'(context) {
    const { store, peer, key, newClaim } = context;
    if (!peer.replaceRecord) return;
    const [holder, next] = [await hold(context), newClaim()];
    await store.complete(key, holder, RECORD);
    const change = { record: OTHER, token: next.token, ttl: 5 * MINUTE };
    equal(await peer.replaceRecord(key, RECORD, change), true);
    equal(await store.complete(key, holder, RECORD), false, 'the old claim could still write');
    await assertRecord(context, OTHER);
    equal(await store.renew(key, next), true, 'the key does not have the new token');
    if (store.timeLeft) assertAbout(await store.timeLeft(key), 5 * MINUTE);
  },

  async 'replaceRecord, if there is one, lets one of several racing changes win'(context) {
    const { store, peer, key } = context;
    if (!peer.replaceRecord) return;
    await complete(context);
    const records = Array.from({ length: RACES }, (_, index) => Buffer.from(`record ${index}`));
    const answers = await Promise.all(
      records.map(async (record, at) =>
        (at % 2 ? store : peer).replaceRecord?.(key, RECORD, { record }),
      ),
    );
    const winners = records.filter((_, at) => answers[at]);
    equal(winners.length, 1);
    await assertRecord(context, winners[0]);
  },

  async 'timeLeft, if there is one, counts the lease and the ttl, and then the ttl alone'(context) {
    const { store, peer, key } = context;
    if (!peer.timeLeft) return;
    equal(await peer.timeLeft(key), undefined);
    const holder = await hold(context, { lease: MINUTE, ttl: 5 * MINUTE });
    assertAbout(await peer.timeLeft(key), 6 * MINUTE);
    await store.complete(key, holder, RECORD);
    assertAbout(await peer.timeLeft(key), 5 * MINUTE);
  },

  async 'list, if there is one, gives the live keys under a prefix, which is plain text'(context) {
    const { peer, shortTime } = context;
    if (!peer.list) return;
    // What a pattern of SQL, of Redis or of a regular expression would read as a wildcard.
    const prefix = `${context.key}:%_.*[a]?\\:`;
    const under = (name: string): CaseContext => ({ ...context, key: prefix + name });
    await hold({ ...context, key: `${context.key}:%_.-a-:outside` });
    await hold({ ...context, key: `${prefix.toUpperCase()}outside` });
    await hold(under('running'), { lease: MINUTE, ttl: MINUTE });
    await complete(under('completed'), 5 * MINUTE);
    await hold(under('expired'), {
      lease: Math.ceil(shortTime / 2),
      ttl: Math.ceil(shortTime / 2),
    });
    await abandon(under('abandoned'));

    const found = new Map<string, StoredKey>();
    for await (const page of peer.list(prefix)) for (const each of page) found.set(each.key, each);
    deepStrictEqual([...found.values()].map(({ key, state }) => `${key} ${state}`).sort(), [
      `${prefix}abandoned abandoned`,
      `${prefix}completed completed`,
      `${prefix}running running`,
    ]);
    assertAbout(found.get(`${prefix}running`)?.timeLeft, 2 * MINUTE);
    assertAbout(found.get(`${prefix}completed`)?.timeLeft, 5 * MINUTE);
  },
};

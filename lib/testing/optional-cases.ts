import { deepStrictEqual, equal, ok } from 'node:assert/strict';
import type { StoredKey } from '../engine/store.js';
import { abandon, assertEntry, hold, type CaseContext } from './cases.js';

const RECORD = Buffer.from('first');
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

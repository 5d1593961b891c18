import { setTimeout as sleep } from 'node:timers/promises';
import { backoffDelays } from '../../time.js';
import type { Claim, ClaimResult, KeyState } from '../../engine/store.js';
import type { BatchOperation } from '../batcher.js';
import { ERRNO, hasErrno, isGeneral } from './errors.js';
import type { Row, Rows } from './rows.js';

export interface Bid {
  readonly key: string;
  readonly claim: Claim;
}

export interface Completion extends Bid {
  readonly record: Buffer;
  /** Whether the claim has written before, so that a transaction may be holding its row. */
  readonly isRepeat: boolean;
}

/** Outlasts another of the store's own statements, which holds its locks for a moment. */
const LOCK_BACKOFF = { interval: 5, multiplier: 2 };
const CLAIM_RETRIES = 2;
const WRITE_RETRIES = 6;

const ACQUIRED: ClaimResult = { state: 'acquired', takeover: false };

export function claiming(rows: Rows): BatchOperation<Bid, ClaimResult> {
  return {
    isGeneral,

    async together(bids): Promise<(ClaimResult | undefined)[]> {
      const found = await rows.read(bids.map(({ key }) => key));
      const fresh = onePerKey(bids.filter(({ key }) => !found.has(key)));
      // An INSERT that waited for one key would hold up the rest.
      const mayInsert =
        fresh.length > 0 &&
        (bids.length === 1 || (await rows.areAbsent(fresh.map(({ key }) => key))));
      const won = new Set(mayInsert && (await rows.insert(fresh)) ? fresh : []);
      return bids.map((bid) => (won.has(bid) ? ACQUIRED : answerOf(found.get(bid.key), bid.claim)));
    },

    async alone(bid): Promise<ClaimResult> {
      const { key, claim } = bid;
      const held: ClaimResult = { state: 'running', fingerprint: claim.fingerprint };
      const waitForLock = lockWaiter(CLAIM_RETRIES);
      try {
        for (;;) {
          const row = await rows.readOne(key);
          const answer = answerOf(row, claim);
          if (answer) return answer;
          if (row && !(await rows.isUnlocked(key))) {
            if (await waitForLock()) continue;
            return held;
          }
          const write = { ...bid, takeover: row?.entry !== undefined };
          if (await (row ? rows.replace(row, write) : rows.insert([write]))) {
            return { state: 'acquired', takeover: write.takeover };
          }
        }
      } catch (error) {
        if (hasErrno(error, ERRNO.locked)) return held;
        throw error;
      }
    },
  };
}

export function completing(rows: Rows): BatchOperation<Completion, boolean> {
  return {
    isGeneral,

    async together(completions): Promise<(true | undefined)[]> {
      let ready = onePerKey(completions);
      // A first write that is by itself can hold up nobody else, and saves the round trip.
      if (completions.length > 1 || completions[0]?.isRepeat) {
        const free = await rows.unlocked(ready.map(({ key }) => key));
        ready = ready.filter(({ key, claim }) => free.get(key)?.token === claim.token);
      }
      const areStored = ready.length > 0 && (await rows.complete(ready)) === ready.length;
      const stored = new Set(areStored ? ready : []);
      return completions.map((completion) => stored.has(completion) || undefined);
    },

    async alone(completion): Promise<boolean> {
      const { key, claim, isRepeat } = completion;
      // A write that waited for the claim's own transaction would land after a rollback.
      const waitForLock = lockWaiter(isRepeat ? 0 : WRITE_RETRIES);
      for (;;) {
        const row = await rows.readOne(key);
        if (row?.entry && row.token !== claim.token) return false;
        if (row && !(await rows.isUnlocked(key))) {
          if (await waitForLock()) continue;
          throw stillLocked();
        }
        if (await (row ? rows.replace(row, completion) : rows.insert([completion]))) return true;
      }
    },
  };
}

export async function release(rows: Rows, { key, claim }: Bid): Promise<void> {
  const waitForLock = lockWaiter(WRITE_RETRIES);
  for (;;) {
    const row = await rows.readOne(key);
    if (row?.token !== claim.token || row.entry?.state === 'completed') return;
    if (await rows.isUnlocked(key)) return rows.release(key, claim, row.takeover);
    if (!(await waitForLock())) throw stillLocked();
  }
}

export async function deleteIf(
  rows: Rows,
  key: string,
  state: KeyState,
  token?: string,
): Promise<boolean> {
  const waitForLock = lockWaiter(CLAIM_RETRIES);
  for (;;) {
    const row = await rows.readOne(key);
    if (row?.entry?.state !== state || (token !== undefined && row.token !== token)) return false;
    const outcome = await rows.deleteUnchanged(key, row);
    if (outcome === 'deleted') return true;
    // A lock that lasts is that of a transaction which has written its result, and may still commit.
    if (outcome === 'locked' && !(await waitForLock())) return false;
  }
}

/** What a claim is told without a write. Nothing, if it may take the key. */
function answerOf(row: Row | undefined, claim: Claim): ClaimResult | undefined {
  if (!row?.entry) return undefined;
  const { entry, token, takeover } = row;
  if (entry.state === 'completed') return entry;
  if (token === claim.token) return { state: 'acquired', takeover };
  const isOpen =
    entry.state === 'abandoned' && claim.mayTakeOver && entry.fingerprint === claim.fingerprint;
  return isOpen ? undefined : entry;
}

function onePerKey<T extends Bid>(bids: T[]): T[] {
  const seen = new Set<string>();
  return bids.filter(({ key }) => !seen.has(key) && seen.add(key));
}

/** Each call pauses, with no connection held, and says whether to try again. */
function lockWaiter(retries: number): () => Promise<boolean> {
  const remaining = backoffDelays({ ...LOCK_BACKOFF, retries });
  return async () => {
    const { value: pause } = remaining.next();
    return pause !== undefined && sleep(pause, true);
  };
}

/** The engine tries again in the background. */
function stillLocked(): Error {
  return new Error("The key's row is locked by an open transaction.");
}

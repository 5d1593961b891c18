import type { Call } from '../engine/call.js';
import type { ClaimWriter } from '../engine/claim-writer.js';
import { isFailure, UNDONE } from '../engine/record.js';
import { newToken, type StoreEntry } from '../engine/store.js';
import type { CompletedEntry, StoreClient } from '../engine/store-client.js';
import type { EventHub } from '../events/event-hub.js';
import {
  callOf,
  isReadyUndo,
  isUndecided,
  mayWaitAgain,
  type Change,
  type Entries,
  type Row,
} from './entries.js';

/** After an undo, a new run would get the refunded charge back from the provider. */
const CLOSED_FOR = 90 * 24 * 3_600_000;
/** How often held work is looked at again, in case an instance that writes no commit row has finished it. */
const HELD_FOR = 3_600_000;

export interface CloserParts {
  readonly store: StoreClient;
  readonly entries: Entries;
  readonly events: EventHub;
  createWriter(call: Call): ClaimWriter;
}

/**
 * Decides whether a key's steps are undone. The key itself settles every race: an undo may run only once
 * the key holds a final record, and to write one this must win the key just as a retry would.
 */
export class Closer {
  constructor(private readonly parts: CloserParts) {}

  /** Decides on the rows that are due, and gives the key's rows. A ready undo is among them only if the key is closed. */
  async decide(key: Call): Promise<Row[]> {
    const { store } = this.parts;
    const seen = await this.read(key);
    const due = seen.find((row) => row.dueIn <= 0 && (isUndecided(row) || isReadyUndo(row)));
    if (!due) return seen;

    const call = callOf(due);
    const found = await this.close(call, seen);
    // Again, since the key's last attempt may have written more.
    const rows = await this.read(call);
    const others = rows.filter(({ entry }) => entry.kind === 'afterCommit');
    const undecided = rows.filter(isUndecided);
    const final = found?.state === 'completed' ? found : undefined;
    const hasSucceeded = final && !isFailure(store.decode(call, final).record);

    let undos = rows.filter(isReadyUndo);
    if (hasSucceeded) {
      // With no commit row, an older instance or an operator has finished it, or a step has ended late.
      const stale = undecided.filter(({ version }) => seen.some((row) => row.version === version));
      await Promise.all(stale.map((row) => this.parts.entries.remove(call, row)));
    } else if (found?.state !== 'running' && isPastReturn(rows)) {
      await this.hold(call, undecided);
    } else {
      undos = [...undos, ...undecided];
    }
    if (undos.length === 0) return others;
    if (final && (await this.keepClosed(call, final, hasSucceeded))) {
      return [...others, ...(await this.makeReady(call, undos))];
    }
    await this.postpone(call, undos, found?.state === 'running');
    return others;
  }

  /** The key's rows, once its commit has been applied to them. */
  async read(call: Call): Promise<Row[]> {
    const { entries } = this.parts;
    const rows = await entries.read(call);
    const commits = rows.filter(({ entry }) => entry.kind === 'commit');
    const received = commits.flatMap(({ entry }) => entry.received ?? []);
    const isOver = ({ entry, dueIn }: Row): boolean => entry.stage === 'done' && dueIn <= 0;
    const isCancelled = (row: Row): boolean =>
      commits.length > 0 &&
      isUndecided(row) &&
      (row.entry.kind === 'noReturn' || received.includes(row.entry.step as string));

    const needless = rows.filter((row) => isOver(row) || isCancelled(row));
    const removed = await Promise.all(needless.map((row) => entries.remove(call, row)));
    // A row that is left beside no commit row would be undone once the key has expired.
    if (removed.includes(false)) return this.read(call);
    const left = rows.filter((row) => !needless.includes(row) && !commits.includes(row));
    if (commits.length === 0) return left;
    const decided = await this.makeReady(call, left);
    await Promise.all(commits.map((row) => entries.remove(call, row)));
    return decided;
  }

  /** Records that unfinished work is undone, if its time is up and no retry gets there first. Gives what the key then holds. */
  private async close(call: Call, rows: Row[]): Promise<StoreEntry | undefined> {
    const { store, events, entries } = this.parts;
    const found = await store.get(call, 'running');
    if (found && found.state !== 'abandoned') return found;
    const isEarly = rows.some((row) => isUndecided(row) && row.dueIn > 0);
    const mayBeAlive = found && store.health.delaysTakeover(call.storeKey);
    if (isPastReturn(rows) || isEarly || mayBeAlive) return found;

    const held = { ...call, fingerprint: found?.fingerprint ?? call.fingerprint };
    const writer = this.parts.createWriter(held);
    const claimed = await writer.acquire(found !== undefined, 'running');
    if (claimed.state !== 'acquired') return claimed;
    let isClosed = false;
    try {
      // An attempt may have come and gone since the rows were read.
      const now = await entries.read(call);
      const isSame = now.length === rows.length && now.every((row) => rows.some(isSameAs(row)));
      const claim = { ...writer.claim, ttl: closedFor(call) };
      isClosed = isSame && (await store.complete(held, claim, UNDONE));
    } finally {
      if (!isClosed) await writer.discard();
    }
    if (isClosed) events.emit(call, { type: 'undone' });
    return store.get(call, 'running');
  }

  /** Before each undo, so that the key outlasts it. False if the key has changed. */
  private async keepClosed(
    call: Call,
    final: CompletedEntry,
    hasSucceeded = false,
  ): Promise<boolean> {
    const { store, events } = this.parts;
    const stored = store.decode(call, final);
    // A late write of a failure would bring its short ttl back. A success may still be recording its response.
    const change = { ttl: closedFor(call), token: hasSucceeded ? undefined : newToken() };
    const isKept = await store.replaceRecord(call, final, { ...stored, isClosed: true }, change);
    if (isKept && !stored.isClosed && !hasSucceeded) events.emit(call, { type: 'undone' });
    return isKept;
  }

  /** An undo with no value keeps its time, since the step's effect may still be on its way. */
  private makeReady(call: Call, rows: Row[]): Promise<Row[]> {
    const ready = (row: Row): Change | undefined => {
      const { entry } = row;
      if (!isUndecided(row)) return undefined;
      return { entry: { ...entry, stage: 'ready' }, dueIn: entry.values ? 0 : undefined };
    };
    return Promise.all(
      rows.map(async (row) => (await this.parts.entries.update(call, row, ready)) ?? row),
    );
  }

  private async hold(call: Call, rows: Row[]): Promise<void> {
    const { entries, events } = this.parts;
    const hold = (row: Row): Change | undefined =>
      isUndecided(row) ? { entry: { ...row.entry, stage: 'held' }, dueIn: HELD_FOR } : undefined;
    const held = await Promise.all(rows.map((row) => entries.update(call, row, hold)));
    const reached = rows.find(({ entry }, at) => entry.kind === 'noReturn' && held[at]);
    if (reached && rows.some(({ entry }) => entry.stage === 'waiting')) {
      events.noReturn(call, reached.entry.step as string);
    }
  }

  /** Until the last step's time is up. An attempt that still runs may die yet, and then needs time for its retry. */
  private async postpone(call: Call, rows: Row[], isRunning: boolean): Promise<void> {
    const { undoAfter, lease, retryAfter } = call.policy;
    const latest = Math.max(...rows.filter(isUndecided).map(({ dueIn }) => dueIn));
    const pause = Math.min(undoAfter, isRunning ? lease : retryAfter);
    const later = (row: Row): Change | undefined => {
      const isWhole = isRunning && isUndecided(row) && mayWaitAgain(row);
      const dueIn = isWhole ? undoAfter : latest > 0 ? latest : pause;
      return row.dueIn > 0 ? undefined : { entry: row.entry, dueIn };
    };
    await Promise.all(rows.map((row) => this.parts.entries.update(call, row, later)));
  }
}

export function isPastReturn(rows: Row[]): boolean {
  return rows.some(({ entry }) => entry.kind === 'noReturn');
}

function isSameAs({ version }: Row): (other: Row) => boolean {
  return (other) => other.version === version;
}

function closedFor({ policy }: Call): number {
  return Math.max(CLOSED_FOR, policy.ttl) + policy.maxRunTime;
}

import type { Call } from '../engine/call.js';
import type { ClaimWriter } from '../engine/claim-writer.js';
import { isFailure, UNDONE } from '../engine/record.js';
import { newToken, type StoreEntry } from '../engine/store.js';
import type { CompletedEntry, StoreClient } from '../engine/store-client.js';
import type { EventHub } from '../events/event-hub.js';
import {
  callOf,
  findSkipped,
  isHeld,
  isPastReturn,
  isReadyUndo,
  isUndecided,
  type Entries,
  type Row,
} from './entries.js';

/** After an undo, a new run would get the refunded charge back from the provider. */
const CLOSED_FOR = 90 * 24 * 3_600_000;
/** How often held work is looked at again, in case an instance that writes no commit row has finished it. */
const HELD_FOR = 3_600_000;

/** How soon a key that could not be closed is looked at again. */
const PAUSE = 1000;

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

  /** Decides on the rows that are due, and gives the key's rows. A ready undo is due among them only if the key is closed. */
  async decide(key: Call): Promise<Row[]> {
    const { store, entries } = this.parts;
    const seen = await this.applyCommit(key);
    const due = seen.find((row) => row.dueIn <= 0 && (isUndecided(row) || isReadyUndo(row)));
    if (!due) return seen;

    const call = callOf(due);
    const found = await this.close(call, seen);
    const final = found?.state === 'completed' ? found : undefined;
    const stored = final && store.decode(call, final);
    const hasSucceeded = stored !== undefined && !isFailure(stored.record);
    // Again, since the key's last attempt may have written more.
    const rows = await this.applyCommit(call);

    const isNeedless = ({ entry }: Row): boolean =>
      // An older instance or an operator has finished the work, or a step has ended late.
      (hasSucceeded && !entry.isSkipped) ||
      // A paused attempt has written it, and was refused its step.
      (entry.kind === 'noReturn' && stored?.isClosed === true);
    // One that has changed since the key was read may belong to a later run.
    const stale = seen.filter((row) => isUndecided(row) && isNeedless(row));
    await Promise.all(stale.map((row) => entries.remove(call, row)));
    let undecided = rows.filter((row) => isUndecided(row) && !isNeedless(row));
    if (found?.state !== 'running' && isPastReturn(undecided)) {
      await this.hold(call, undecided);
      undecided = [];
    }

    const undos = [...rows.filter(isReadyUndo), ...undecided];
    if (final && undos.length > 0 && (await this.keepClosed(call, final, hasSucceeded))) {
      await entries.hasten(call, undecided, { stage: 'ready' });
      // Another instance may have been faster with some.
      return undecided.length > 0 ? entries.read(call) : rows;
    }
    // All wait for the last step's time to be up, so that they can be undone in order.
    const latest = Math.max(
      ...undecided.map((row) => (isEarly(row) && !isHeld(row) ? row.dueIn : 0)),
    );
    await entries.postpone(call, undos, Math.max(latest, Math.min(PAUSE, call.policy.undoAfter)));
    return rows.filter(({ entry }) => entry.kind === 'afterCommit');
  }

  /** Reads the key's rows. If it has committed, that cancels the rows of the steps that it used, and marks the rest as skipped. */
  async applyCommit(call: Call): Promise<Row[]> {
    const { entries } = this.parts;
    const rows = await entries.read(call);
    const commits = rows.filter(({ entry }) => entry.kind === 'commit');
    const isUsed = ({ entry: { kind, step = '', attempt } }: Row): boolean =>
      // The attempt that has committed may have gone on to a step after its `completeIn`.
      commits.some(
        ({ entry }) =>
          entry.used?.includes(step) || (kind === 'noReturn' && entry.attempt === attempt),
      );
    const open = commits.length > 0 ? rows.filter(isUndecided) : [];
    const skipped = findSkipped(open.filter((row) => !isUsed(row)));
    const needless = [
      ...open.filter((row) => !skipped.includes(row)),
      ...rows.filter(({ entry, dueIn }) => entry.stage === 'done' && dueIn <= 0),
    ];
    const removed = await Promise.all(needless.map((row) => entries.remove(call, row)));
    // A row that is left beside no commit row would be undone once the key has expired.
    if (removed.includes(false)) return this.applyCommit(call);
    await entries.hasten(call, skipped, { isSkipped: true });
    await Promise.all(commits.map((row) => entries.remove(call, row)));
    if (skipped.length > 0) return entries.read(call);
    return rows.filter((row) => !needless.includes(row) && !commits.includes(row));
  }

  /** Records that unfinished work is undone, if its time is up and no retry gets there first. Gives what the key then holds. */
  private async close(call: Call, rows: Row[]): Promise<StoreEntry | undefined> {
    const { store, events, entries } = this.parts;
    const found = await store.get(call, 'running');
    if (found && found.state !== 'abandoned') return found;
    const mayBeAlive = found && store.health.delaysTakeover(call.storeKey);
    if (mayBeAlive || !mayClose(rows)) return found;

    const held = { ...call, fingerprint: found?.fingerprint ?? call.fingerprint };
    const writer = this.parts.createWriter(held);
    const claimed = await writer.acquire(found !== undefined, 'running');
    if (claimed.state !== 'acquired') return claimed;
    let isClosed = false;
    try {
      // An attempt may have come and gone since the rows were read.
      const claim = { ...writer.claim, ttl: closedFor(call) };
      isClosed = mayClose(await entries.read(call)) && (await store.complete(held, claim, UNDONE));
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
    hasSucceeded: boolean,
  ): Promise<boolean> {
    const { store, events } = this.parts;
    const stored = store.decode(call, final);
    // A late write of a failure would bring its short ttl back. A success may still be recording its response.
    const change = { ttl: closedFor(call), token: hasSucceeded ? undefined : newToken() };
    const isKept = await store.replaceRecord(call, final, { ...stored, isClosed: true }, change);
    if (isKept && !stored.isClosed && !hasSucceeded) events.emit(call, { type: 'undone' });
    return isKept;
  }

  /** An operator who settles the key meanwhile changes the rows, which are then left as they are. */
  private async hold(call: Call, rows: Row[]): Promise<void> {
    const { entries, events } = this.parts;
    const held = await entries.changeAll(call, rows, (row) => {
      const entry = { stage: 'held', hasWaited: !isEarly(row) } as const;
      return rows.includes(row) ? { entry, dueIn: HELD_FOR } : undefined;
    });
    const reached = rows.find(
      (row, at) => row.entry.kind === 'noReturn' && !isHeld(row) && held[at],
    );
    if (reached) events.noReturn(call, reached.entry.step as string);
  }
}

/** Whether a retry still has time to finish this step's work. */
function isEarly(row: Row): boolean {
  return isUndecided(row) && row.dueIn > 0 && !row.entry.hasWaited;
}

function mayClose(rows: Row[]): boolean {
  const hasUndos = rows.some((row) => isUndecided(row) || isReadyUndo(row));
  const hasCommitted = rows.some(({ entry }) => entry.kind === 'commit');
  return hasUndos && !hasCommitted && !isPastReturn(rows) && !rows.some(isEarly);
}

function closedFor({ policy }: Call): number {
  return Math.max(CLOSED_FOR, policy.ttl) + policy.maxRunTime;
}

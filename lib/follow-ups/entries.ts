// What the rows of the outbox mean, and how they are read and changed.
import type { Call, Origin, Policy } from '../engine/call.js';
import type { KeptRecord, ValueRecord } from '../engine/record.js';
import { newToken } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
import { parseStoreKey, refOf } from '../identity/store-key.js';
import { resolveSettings } from '../options/settings.js';
import { NoOutboxError, type ListedRow, type OutboxRow, type RowVersion } from './outbox.js';

/**
 * The state of a row. An `afterCommit` is `ready` from the start. An `undo` goes through the stages:
 *
 *   waiting ── its key is closed, or commits without it ──► ready ──► (removed, or done)
 *     │  └──── its key commits with it ──► (removed)
 *     └─────── a `noReturn` step has started ──► held, until a retry or an operator settles the key
 *
 * Undos are written beside the app's transaction, whose snapshot may not see them. So that transaction
 * cancels them by inserting a `commit` row, which the runner then applies.
 */
export interface Entry {
  readonly kind: 'afterCommit' | 'undo' | 'noReturn' | 'commit';
  readonly stage: 'waiting' | 'held' | 'ready' | 'done';
  readonly origin: Origin;
  readonly fingerprint: string;
  readonly timing: Pick<Policy, 'ttl' | 'lease' | 'maxRunTime' | 'undoAfter'>;
  /** When the row was made, as `Date.now()` gave it. */
  readonly since: number;
  readonly step?: string;
  /** Of the step among those of its run. */
  readonly position?: number;
  /** How often the step has ended with a value. */
  readonly values?: number;
  /** The steps whose values the committed run has received. */
  readonly received?: readonly string[];
  readonly tries?: number;
  readonly firstTriedAt?: number;
  /** Of the try that holds the row until it is next due. */
  readonly token?: string;
}

export interface Row extends Omit<ListedRow, 'state'> {
  readonly entry: Entry;
  /** Missing in a listing. */
  readonly data?: Buffer;
}

/** What is left out stays as it is. */
export type Change = Pick<Row, 'entry'> & Partial<Pick<Row, 'name' | 'dueIn' | 'data'>>;

/** A follow-up that is still not done this long after it fell due needs somebody's attention. */
const OVERDUE_AFTER = 5 * 60_000;

const DEFAULTS = resolveSettings('service', []);

/** Reads and writes the rows of a key. Every write is a compare-and-set, so that instances need no lock. */
export class Entries {
  constructor(private readonly store: StoreClient) {}

  async read(call: Call): Promise<Row[]> {
    return (await this.store.inOutbox(call, (outbox) => outbox.read(call.storeKey))).map(parseRow);
  }

  /** For a caller that has work to do even where there is no outbox. */
  async readIfAny(call: Call): Promise<Row[]> {
    return this.store.outbox ? this.read(call).catch(ifNoOutbox([])) : [];
  }

  /**
   * Writes what `decide` makes of a row, and gives the new row. If the row is no longer as it was `seen`,
   * `decide` is asked again. It may decline by giving nothing.
   */
  async change(
    call: Call,
    id: string,
    seen: Row | undefined,
    decide: (row: Row | undefined) => Change | undefined,
  ): Promise<Row | undefined> {
    for (let row = seen; ;) {
      const change = decide(row);
      if (!change) return undefined;
      const before = row;
      const next = toOutboxRow(call, id, { ...row, ...change });
      const { version, name, state } = next;
      const isWritten = await this.store.inOutbox(call, (outbox) =>
        before
          ? outbox.update(before, { version, name, state, dueIn: change.dueIn, data: change.data })
          : outbox.insert(next),
      );
      if (isWritten) return parseRow(next);
      row = (await this.read(call)).find((each) => each.id === id);
      // A driver may have sent the write twice.
      if (row?.version === version) return row;
    }
  }

  /** The same for a row that must still be there. */
  update(
    call: Call,
    seen: Row,
    decide: (row: Row) => Change | undefined,
  ): Promise<Row | undefined> {
    return this.change(call, seen.id, seen, (row) => row && decide(row));
  }

  /** False if the row has changed since it was seen. */
  remove(call: Call, seen: RowVersion): Promise<boolean> {
    return this.store.inOutbox(call, (outbox) => outbox.remove(seen));
  }

  /** Makes the undos of work that has failed for good due now. One with no value waits: its effect may be on its way. */
  async hasten(call: Call, rows: Row[]): Promise<void> {
    const hasten = (row: Row): Change | undefined => {
      const { entry } = row;
      const mayBeNow = entry.values !== undefined || entry.kind === 'noReturn';
      if (!isUndecided(row) || !(mayBeNow || isHeld(row))) return undefined;
      return {
        entry: { ...entry, stage: 'waiting' },
        dueIn: mayBeNow ? 0 : entry.timing.undoAfter,
      };
    };
    await Promise.all(rows.map((row) => this.update(call, row, hasten)));
  }

  /** A row's data is a record, so it is encrypted as one. It holds the tenant too, which keys have only as a hash. */
  seal(call: Call, id: string, value: ValueRecord): Buffer {
    const head =
      call.tenant === undefined ? undefined : { status: 0, headers: { tenant: call.tenant } };
    return this.store.encode({ ...call, fingerprint: id, context: undefined }, { ...value, head });
  }

  open(call: Call, { id, data }: Row): { value: ValueRecord; tenant: string | undefined } {
    const entry = { state: 'completed', fingerprint: id, record: data as Buffer } as const;
    const value = this.store.decode(call, entry).record as KeptRecord as ValueRecord;
    return { value, tenant: value.head?.headers.tenant as string | undefined };
  }
}

export function newEntry(call: Call, kind: Entry['kind'], rest: Partial<Entry> = {}): Entry {
  const { ttl, lease, maxRunTime, undoAfter } = call.policy;
  return {
    kind,
    stage: kind === 'afterCommit' || kind === 'commit' ? 'ready' : 'waiting',
    origin: call.origin,
    fingerprint: call.fingerprint,
    timing: { ttl, lease, maxRunTime, undoAfter },
    since: Date.now(),
    ...rest,
  };
}

export function toOutboxRow({ storeKey }: Call, id: string, change: Change): OutboxRow {
  const { entry, name = '', dueIn = 0, data = Buffer.alloc(0) } = change;
  return {
    key: storeKey,
    id,
    version: newToken(),
    name,
    dueIn,
    state: JSON.stringify(entry),
    data,
  };
}

export function parseRow({ state, ...row }: ListedRow): Row {
  return { ...row, entry: JSON.parse(state) as Entry };
}

/** The call that a row follows, as far as the runner needs it. */
export function callOf({ key, entry }: Row): Call {
  return {
    key: parseStoreKey(key)?.key ?? refOf(key),
    storeKey: key,
    fingerprint: entry.fingerprint,
    origin: entry.origin,
    policy: { ...DEFAULTS, ...entry.timing },
  };
}

/** A row of a step, whose work may yet commit. */
export function isUndecided({ entry }: Row): boolean {
  return entry.stage === 'waiting' || entry.stage === 'held';
}

export function isHeld({ entry }: Row): boolean {
  return entry.stage === 'held';
}

export function isReadyUndo({ entry }: Row): boolean {
  return entry.kind === 'undo' && entry.stage === 'ready';
}

export function isRunning({ entry, dueIn }: Row): boolean {
  return entry.token !== undefined && dueIn > 0;
}

/** Milliseconds for which it has been due, if that is too long. */
export function findDelay({ entry, dueIn }: Row): number | undefined {
  const delay = Math.max(-dueIn, Date.now() - (entry.firstTriedAt ?? Infinity));
  return delay > OVERDUE_AFTER && entry.stage !== 'done' ? delay : undefined;
}

/** Whether it may wait one more `undoAfter` for a retry, which needs the records of the key's steps. */
export function mayWaitAgain({ entry: { since, timing } }: Row): boolean {
  return Date.now() + timing.undoAfter <= since + timing.ttl;
}

/** For `catch`. */
export function ifNoOutbox<T>(answer: T): (error: unknown) => T {
  return (error) => {
    if (error instanceof NoOutboxError) return answer;
    throw error;
  };
}

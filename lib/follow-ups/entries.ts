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
 *   waiting ── its key fails, or commits without it ──────► ready ──► (removed, or done)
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
  /** The token of the attempt that has committed, or has started the step after its `completeIn`. */
  readonly attempt?: string;
  readonly step?: string;
  /** Of the step among those of its run. */
  readonly position?: number;
  /** How often the step has ended with a value. */
  readonly values?: number;
  /** Its `undoAfter` has passed since the step last started, whenever the row is next due. */
  readonly hasWaited?: boolean;
  /** The key's work has succeeded without this step. */
  readonly isSkipped?: boolean;
  /** The steps with an undo whose values the committed run has received, and those with none that it has called. */
  readonly used?: readonly string[];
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

export type NewRow = Pick<Row, 'name' | 'entry' | 'dueIn' | 'data'>;

/** What is left out stays as it is, in the entry too. */
export type Change = Partial<Omit<NewRow, 'entry'>> & { readonly entry?: Partial<Entry> };

/** A follow-up that is still not done this long after it fell due needs somebody's attention. */
const OVERDUE_AFTER = 5 * 60_000;

const DEFAULTS = resolveSettings('service', []);

/** Stands for a search of the whole outbox. It is quiet, since whoever searches is told of a failure. */
export const SEARCH: Call = {
  key: '',
  storeKey: 'outbox',
  fingerprint: '',
  policy: DEFAULTS,
  origin: { source: 'service', process: 'default' },
  isQuiet: true,
};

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
   * Makes the change that `decide` gives, and gives the new row. If the row is no longer as it was `seen`,
   * `decide` is asked again. It may decline by giving nothing. A row that is missing is made from `fresh`, if given.
   */
  async change(
    call: Call,
    seen: Row | string,
    decide: (row: Row) => Change | undefined,
    fresh?: NewRow,
  ): Promise<Row | undefined> {
    const id = typeof seen === 'string' ? seen : seen.id;
    for (let row = typeof seen === 'string' ? undefined : seen; ;) {
      const before = row;
      const change = before && decide(before);
      const wanted = before ? change && applyChange(before, change) : fresh;
      if (!wanted) return undefined;
      const next = toOutboxRow(call, id, wanted);
      const isWritten = await this.store.inOutbox(call, (outbox) =>
        before
          ? outbox.update(before, { ...next, dueIn: change?.dueIn, data: change?.data })
          : outbox.insert(next),
      );
      if (isWritten) return parseRow(next);
      row = (await this.read(call)).find((each) => each.id === id);
      // A driver may have sent the write twice.
      if (row?.version === next.version) return row;
    }
  }

  changeAll(
    call: Call,
    rows: Iterable<Row>,
    decide: (row: Row) => Change | undefined,
  ): Promise<(Row | undefined)[]> {
    return Promise.all(Array.from(rows, (row) => this.change(call, row, decide)));
  }

  /** Moves the rows that are due out of the way of others, for now. */
  async postpone(call: Call, rows: Row[], dueIn: number): Promise<void> {
    await this.changeAll(call, rows, (row) =>
      row.dueIn > 0 ? undefined : { dueIn, entry: { hasWaited: true } },
    );
  }

  /** False if the key has a row with that id. */
  insert(call: Call, row: OutboxRow): Promise<boolean> {
    return this.store.inOutbox(call, (outbox) => outbox.insert(row));
  }

  /** False if the row has changed since it was seen. */
  remove(call: Call, seen: RowVersion): Promise<boolean> {
    return this.store.inOutbox(call, (outbox) => outbox.remove(seen));
  }

  /** Makes the rows of steps due as soon as they may be, since their work has ended for good. */
  async hasten(call: Call, rows: Row[], also: Partial<Entry> = {}): Promise<void> {
    const entry = { stage: 'waiting', ...also } as const;
    await this.changeAll(call, rows, (row) =>
      isUndecided(row) ? { entry, dueIn: findEarliest(row) } : undefined,
    );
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

function applyChange(row: Row, change: Change): NewRow {
  const { name = row.name, dueIn = row.dueIn, data = row.data } = change;
  return { name, dueIn, data, entry: { ...row.entry, ...change.entry } };
}

export function toOutboxRow({ storeKey }: Call, id: string, row: NewRow): OutboxRow {
  const { entry, name, dueIn, data = Buffer.alloc(0) } = row;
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

/** When a step may be undone, or undefined for the time that its row has. With no value, its effect may be on its way. */
function findEarliest({ entry }: Row): number | undefined {
  if (entry.values || entry.hasWaited || entry.kind === 'noReturn') return 0;
  return entry.stage === 'held' ? entry.timing.undoAfter : undefined;
}

/** Of the rows that a successful run has passed by, those that still matter. With no undo, there is no return to guard. */
export function findSkipped(rows: Row[]): Row[] {
  const open = rows.filter(isUndecided);
  return open.some(({ entry }) => entry.kind === 'undo') ? open : [];
}

export function isPastReturn(rows: Row[]): boolean {
  return rows.some(({ entry }) => entry.kind === 'noReturn');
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

/** For `catch`. */
export function ifNoOutbox<T>(answer: T): (error: unknown) => T {
  return (error) => {
    if (error instanceof NoOutboxError) return answer;
    throw error;
  };
}

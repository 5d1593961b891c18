import { AsyncLocalStorage } from 'node:async_hooks';
import { succeeds } from '../callbacks.js';
import type { Class } from '../codecs/codec.js';
import { NO_VALUE, type Values } from '../codecs/values.js';
import type { StepOptions } from '../engine/attempt.js';
import { isDirect, type Call } from '../engine/call.js';
import type { HeldClaim } from '../engine/held-claim.js';
import { isFailure } from '../engine/record.js';
import type { StoreClient } from '../engine/store-client.js';
import { misuse, refuse } from '../errors.js';
import { idDigest } from '../identity/store-key.js';
import { retry, type Sleeper } from '../time.js';
import type { AttemptTransaction, WrittenRecord } from '../transactions/attempt-transaction.js';
import {
  isPastReturn,
  isReadyUndo,
  isUndecided,
  newEntry,
  toOutboxRow,
  type Change,
  type Entries,
  type NewRow,
  type Row,
} from './entries.js';
import { NoOutboxError, type OutboxRow } from './outbox.js';
import type { FollowUpRunner } from './runner.js';

export interface FollowUpParts {
  readonly store: StoreClient;
  readonly values: Values;
  readonly sleeper: Sleeper;
  readonly entries: Entries;
  readonly followUps: FollowUpRunner;
}

/** What a step tells its attempt's follow-ups, if it has an `undo` or comes after one that has. */
export interface StepRow {
  /** Before an effect outside a transaction. It rejects if the step must not start. */
  start(): Promise<void>;
  /** After that effect. */
  end(value: unknown): Promise<void>;
  /** What commits with a transactional step, in place of those two. */
  toCommit(value: unknown): OutboxRow;
  /** The work is given the step's value, which may be an earlier attempt's. */
  receive(value: unknown): Promise<void>;
}

/** `failed` is for good. After `unfinished`, a retry may come. */
export type WorkEnding = 'stands' | 'failed' | 'unfinished';

const MAX_DATA_BYTES = 1024 * 1024;

/** Protected work, or one of its steps, and the same for the code that has called it. */
interface Frame {
  readonly owner: AttemptFollowUps;
  readonly isStep: boolean;
  readonly outer?: Frame;
}

/** It slows every promise, so only an app with follow-ups starts it. */
const frames = new AsyncLocalStorage<Frame>();

/** Writes the follow-ups of one attempt: an undo before its step starts, and the rest with the attempt's record. */
export class AttemptFollowUps {
  /** Whether the work has used `undo` or `afterCommit`, and so must end in a transaction. */
  isUsed = false;
  private readonly call: Call;
  private readonly isNested: boolean;
  /** The key's rows by their ids, as this attempt has last seen them. */
  private readonly rows = new Map<string, Row>();
  private noOutbox?: Error;
  private latestUndo?: string;
  private ending?: WorkEnding;
  private hasCommitRows = false;
  private thisRun = newRun();

  constructor(
    private readonly parts: FollowUpParts,
    private readonly held: HeldClaim,
    private readonly transaction: AttemptTransaction,
  ) {
    this.call = held.call;
    this.isNested =
      isDirect(held.call) &&
      isInside(
        ({ owner }) =>
          owner.parts.followUps === parts.followUps && !owner.ending && !owner.call.isKeyless,
      );
  }

  /** Runs the work, or one of its steps, so that what it calls can be told from what runs beside it. */
  enter<T>(work: () => T, isStep = false): T {
    return frames.run({ owner: this, isStep, outer: frames.getStore() }, work);
  }

  /** Whether a failure would have a step to undo, of this attempt or an earlier one. */
  get hasUndos(): boolean {
    return this.latestUndo !== undefined;
  }

  /**
   * Reads what earlier attempts have left, none of which can start a step by now. That is done before the work,
   * since inside a transaction it could wait for a connection that transactions have all taken.
   */
  async load(): Promise<void> {
    let rows: Row[] = [];
    try {
      if (!this.call.isKeyless) rows = await this.parts.entries.read(this.call);
    } catch (error) {
      if (!(error instanceof NoOutboxError)) throw error;
      this.noOutbox = error;
    }
    for (const row of rows) this.rows.set(row.id, row);
    this.latestUndo = rows.find(isUndecided)?.name;

    // The rows outlast the records of the key and its steps. Without those, a retry would run the steps again.
    const hasExpired = (row: Row): boolean => isUndecided(row) && timeLeft(row) < 0;
    if (!rows.some((row) => isReadyUndo(row) || hasExpired(row))) return;
    throw isPastReturn(rows) ? refuse.outcomeUnknown() : refuse.undone();
  }

  /** The work's transaction was rolled back, and it runs again. */
  restart(): void {
    this.thisRun = newRun();
  }

  /** For every step, as soon as it is called. */
  async beginStep(step: string, { undo, type }: StepOptions): Promise<StepRow | undefined> {
    const { thisRun } = this;
    const position = thisRun.steps++;
    if (undo !== undefined) this.refuseMisplaced('undo');
    const name = (thisRun.undo = undo ?? thisRun.undo);
    this.latestUndo = name ?? this.latestUndo;
    if (undo !== undefined) await this.refuseIfUnwritable('A step with undo');
    if (name === undefined) return undefined;

    const kind = undo === undefined ? 'noReturn' : 'undo';
    const id = `${kind}:${idDigest(step)}`;
    const fresh = (value?: { value: unknown }): NewRow => ({
      name,
      entry: newEntry(this.call, kind, { step, position, values: undo && value ? 1 : undefined }),
      dueIn: this.call.policy.undoAfter,
      data: undo && value ? this.sealValue(id, value.value, type) : this.seal(id),
    });
    let hasEnded = false;
    const end = async (value: unknown): Promise<void> => {
      hasEnded = true;
      if (undo) await this.saveValue(id, fresh({ value }));
    };
    return {
      start: () => this.start(id, fresh()),
      end,
      toCommit: (value) => {
        hasEnded = true;
        return toOutboxRow(this.call, id, fresh({ value }));
      },
      receive: async (value) => {
        // The attempt that ran the step may have failed to write this, or had no `undo` on it yet.
        if (!hasEnded && !this.rows.get(id)?.entry.values && this.isHolder) await end(value);
        thisRun.received.push(step);
      },
    };
  }

  /** The row is kept in memory, and written with the record. */
  async afterCommit(name: string, data: unknown): Promise<void> {
    const { call, thisRun, transaction } = this;
    this.refuseMisplaced('afterCommit()');
    const id = `after:${this.held.claim.token}:${thisRun.followUps++}`;
    const owner = { ...call, origin: { ...call.origin, process: `afterCommit('${name}')` } };
    const value = this.parts.values.encode(owner, data);
    if (value.body.length > MAX_DATA_BYTES) {
      throw misuse(`The data of ${owner.origin.process} is over 1 MiB. Pass an id instead.`);
    }
    const entry = newEntry(call, 'afterCommit');
    const row = toOutboxRow(call, id, { name, entry, dueIn: 0, data: this.seal(id, value) });
    const { written } = transaction;
    // It awaits only if it must, in case the work does not wait for this call.
    if (written || this.noOutbox) await this.refuseIfUnwritable('afterCommit()');

    // Nothing shows when work that opens its own transaction tries that again, except a rolled back record.
    const earlier = thisRun.rows.findIndex((other) => other.row.name === name);
    if (earlier >= 0 && transaction.tx === undefined) {
      if (thisRun.rows[earlier]?.written === written) {
        throw misuse(
          `${owner.origin.process} was called twice in work that is not transactional, and the first may belong to a transaction ` +
            'that was rolled back. Pass a list in one call, or set transactional: true.',
        );
      }
      thisRun.rows.splice(earlier, 1);
    }
    thisRun.rows.push({ row, written });
  }

  /** What commits with this record. */
  async rowsToCommit({ record, byHand }: WrittenRecord): Promise<OutboxRow[]> {
    const { call, thisRun, latestUndo: name } = this;
    thisRun.isOver = !byHand;
    const earlier = thisRun.rows.find(({ written }) => written !== this.transaction.written);
    if (earlier && (await this.isRolledBack())) {
      throw misuse(
        `afterCommit('${earlier.row.name}') went with a transaction that was rolled back, and may not hold for this one. ` +
          'Call it again in each try, or set transactional: true.',
      );
    }
    const rows = thisRun.rows.map(({ row }) => row);
    // A failure cancels no undo.
    if (name !== undefined && !isFailure(record)) {
      const entry = newEntry(call, 'commit', { received: thisRun.received });
      rows.push(toOutboxRow(call, `commit:${this.held.claim.token}`, { name, entry, dueIn: 0 }));
    }
    this.hasCommitRows = rows.length > 0;
    return rows;
  }

  /** No step starts once the claim begins to end. If the rows cannot be changed, the runner decides later. */
  async end<T>(ending: WorkEnding, endClaim: () => Promise<T>): Promise<T> {
    const { call, rows, hasUndos } = this;
    const { entries, followUps } = this.parts;
    // Nobody can retry a call that has no key.
    this.ending = ending === 'unfinished' && call.isKeyless ? 'failed' : ending;
    // Before the record, or the runner would take it for that of an older instance, and drop the undos.
    const skipsUndos = ending === 'stands' && hasUndos && !this.isUsed && !this.hasCommitRows;
    if (skipsUndos) await succeeds(entries.changeAll(call, rows.values(), skip));

    const result = await endClaim();
    const isDue = skipsUndos || (this.ending === 'failed' && hasUndos);
    if (isDue) await succeeds(entries.read(call).then((found) => entries.hasten(call, found)));
    if (this.ending === 'unfinished')
      await succeeds(entries.changeAll(call, rows.values(), waitAgain));
    if (isDue || this.hasCommitRows) followUps.wake(call);
    return result;
  }

  private get isHolder(): boolean {
    return !this.ending && this.held.lease.state === 'held';
  }

  /** The row comes first and the check second, so whoever wins the key after this attempt is sure to see the row. */
  private async start(id: string, fresh: NewRow): Promise<void> {
    const { call, held, parts } = this;
    const isUndo = fresh.entry.kind === 'undo';
    // Once the work stands, there is no return to guard.
    const isFree = (): boolean => !isUndo && this.ending === 'stands';
    if (isFree()) return;
    let isNew = true;
    const restart = (row: Row): Change | undefined => {
      isNew = false;
      const entry = { stage: 'waiting', hasWaited: false, isSkipped: false } as const;
      return isUndecided(row) ? { name: fresh.name, dueIn: fresh.dueIn, entry } : undefined;
    };
    const row = this.ending ? undefined : await this.write(id, restart, fresh);
    if (isFree()) return;
    const isHeld = this.isHolder || (!this.ending && (await parts.store.renew(call, held.claim)));
    if (row && isHeld && !this.ending && !(isUndo && this.thisRun.isOver)) return;
    if (row && isNew) await parts.entries.remove(call, row).catch(() => undefined);
    throw refuse.claimLost(call.policy.retryAfter);
  }

  /** The effect has happened, so a failure here does not fail the step. If the undo has run already, it runs again. */
  private async saveValue(id: string, fresh: NewRow): Promise<void> {
    const { call, parts } = this;
    const { data } = fresh;
    const withValue = (row: Row): Change => {
      const { values = 0, stage, token } = row.entry;
      const entry = { values: values + 1 };
      if (isUndecided(row)) return { entry, data, dueIn: this.ending === 'failed' ? 0 : undefined };
      const again = stage === 'done' && { tries: undefined, firstTriedAt: undefined };
      return { entry: { ...entry, ...again, stage: 'ready' }, data, dueIn: token ? undefined : 0 };
    };
    const save = async (): Promise<boolean> => {
      await this.write(id, withValue, this.isHolder ? fresh : { ...fresh, dueIn: 0 });
      if (!this.isHolder) parts.followUps.wake(call);
      return true;
    };
    await save().catch(() => void retry(parts.sleeper, call.policy.maxRunTime, save));
  }

  private async write(
    id: string,
    decide: (row: Row) => Change | undefined,
    fresh: NewRow,
  ): Promise<Row | undefined> {
    const row = await this.parts.entries.change(this.call, this.rows.get(id) ?? id, decide, fresh);
    if (row) this.rows.set(id, row);
    return row;
  }

  private seal(id: string, value = NO_VALUE): Buffer {
    return this.parts.entries.seal(this.call, id, value);
  }

  /** A value that cannot be kept fails its step, whose effect must still be undone. */
  private sealValue(id: string, value: unknown, type?: Class): Buffer {
    try {
      const record = this.parts.values.encode(this.call, value, type);
      return this.seal(id, record.body.length > MAX_DATA_BYTES ? NO_VALUE : record);
    } catch {
      return this.seal(id);
    }
  }

  private refuseMisplaced(what: 'undo' | 'afterCommit()'): void {
    if (isInside(({ owner, isStep }) => owner === this && isStep)) {
      throw misuse(
        `${what} was used inside a step, which a retry may skip. Move it out of the step.`,
      );
    }
    if (what === 'undo' && this.isNested) {
      throw misuse(
        `${this.call.origin.process} has a step with undo, and was called from other protected work, whose retries ` +
          'would find it undone. Pass the outer attempt on, and make the step one of its own.',
      );
    }
    if (this.ending || this.thisRun.isOver) {
      throw misuse(`${what} was used after the work had ended. Await it before you return.`);
    }
    this.isUsed = true;
  }

  private async refuseIfUnwritable(what: string): Promise<void> {
    if (this.noOutbox) throw this.noOutbox;
    if (!this.transaction.written?.byHand || (await this.isRolledBack())) return;
    throw misuse(
      `${what} came after completeIn(), and cannot be part of that commit. Call it before.`,
    );
  }

  private async isRolledBack(): Promise<boolean> {
    return (await this.parts.store.commitStatus(this.call, this.held.claim)) === 'rolled back';
  }
}

/** Until the records of the key's steps may have expired. */
function timeLeft({ entry }: Row): number {
  return entry.since + entry.timing.ttl - Date.now();
}

/** After a throw, the wait for a retry starts afresh. */
function waitAgain(row: Row): Change | undefined {
  const { stage, timing } = row.entry;
  const mayWait = stage === 'waiting' && timing.undoAfter <= timeLeft(row);
  return mayWait ? { entry: { hasWaited: false }, dueIn: timing.undoAfter } : undefined;
}

function skip(row: Row): Change | undefined {
  return isUndecided(row) && row.entry.kind === 'undo' ? { entry: { isSkipped: true } } : undefined;
}

/** One run of the work, which a transaction that tries again starts afresh. */
function newRun(): {
  steps: number;
  followUps: number;
  /** The name of the latest undo, after which a step with none is the point of no return. */
  undo?: string;
  readonly received: string[];
  /** Each with the record that the attempt had written by then. */
  readonly rows: { row: OutboxRow; written: unknown }[];
  /** The work has returned, and its record is being written. */
  isOver: boolean;
} {
  return { steps: 0, followUps: 0, received: [], rows: [], isOver: false };
}

function isInside(matches: (frame: Frame) => boolean): boolean {
  let frame = frames.getStore();
  while (frame && !matches(frame)) frame = frame.outer;
  return frame !== undefined;
}

import { AsyncLocalStorage } from 'node:async_hooks';
import { succeeds } from '../callbacks.js';
import type { Class } from '../codecs/codec.js';
import { NO_VALUE, type Values } from '../codecs/values.js';
import type { StepOptions } from '../engine/attempt.js';
import { isDirect, type Call } from '../engine/call.js';
import type { Lease } from '../engine/lease.js';
import { isFailure } from '../engine/record.js';
import type { Shutdown } from '../engine/shutdown.js';
import type { Claim, CommitStatus } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
import { StoreTimeout } from '../engine/store-limiter.js';
import { misuse, refuse, type IdempotencyError } from '../errors.js';
import type { EventHub } from '../events/event-hub.js';
import { idDigest } from '../identity/store-key.js';
import { retry, type Sleeper } from '../time.js';
import type { AttemptTransaction, WrittenRecord } from '../transactions/attempt-transaction.js';
import {
  findSkipped,
  isPastReturn,
  isReadyUndo,
  isUndecided,
  newEntry,
  parseRow,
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
  readonly events: EventHub;
  readonly sleeper: Sleeper;
  readonly shutdown: Shutdown;
  readonly entries: Entries;
  readonly followUps: FollowUpRunner;
}

/** What a step tells its attempt's follow-ups, if it has an `undo` or comes after one that has. */
export interface StepRow {
  /** Lets `write` insert the row with the step's claim, and say if it did. It gets none if `start` has more to decide. */
  insertWith(write: (row?: OutboxRow) => Promise<boolean>): Promise<unknown>;
  isInserted(): boolean;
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
  readonly step?: StepOptions & { readonly name: string };
  readonly outer?: Frame;
}

/** One run of the work, which a transaction that tries again starts afresh. */
interface Run {
  steps: number;
  followUps: number;
  /** The name of the latest undo, after which a step with none is the point of no return. */
  undo?: string;
  /** The steps whose rows its commit cancels. */
  readonly used: string[];
  /** Of `afterCommit`, each with the record that had been sent by then. */
  readonly rows: { row: OutboxRow; written?: WrittenRecord }[];
  /** The latest record that was sent to a transaction. */
  sent?: WrittenRecord;
}

/** It slows every promise, so only an app with follow-ups starts it. */
const frames = new AsyncLocalStorage<Frame>();

/** Writes the follow-ups of one attempt: an undo before its step starts, and the rest with the attempt's record. */
export class AttemptFollowUps {
  /** Whether the work has used `undo` or `afterCommit`, and so must end in a transaction. */
  isUsed = false;
  protected readonly call: Call;
  private readonly isNested: boolean;
  /** The key's rows by their ids, as this attempt has last seen them. */
  protected readonly rows = new Map<string, Row>();
  private readonly derived = new Set<string>();
  private noOutbox?: Error;
  private latestUndo?: string;
  protected ending?: WorkEnding;
  private hasCommitRows = false;
  protected thisRun = newRun();

  constructor(
    protected readonly parts: FollowUpParts,
    protected readonly held: { readonly call: Call; readonly claim: Claim; readonly lease?: Lease },
    protected readonly transaction: AttemptTransaction,
  ) {
    this.call = held.call;
    this.isNested =
      isDirect(held.call) &&
      findFrame(({ owner }) => owner.parts.followUps === parts.followUps && owner.mayBeRetried) !==
        undefined;
  }

  /** Runs the work, or one of its steps, so that what it calls can be told from what runs beside it. */
  enter<T>(work: () => T, step?: Frame['step']): T {
    // Frames that have ended are left out, or a loop that starts each call from the last would keep them all.
    const outer = findFrame(({ owner }) => owner.mayBeRetried);
    return frames.run({ owner: this, step, outer }, work);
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
      rows = await this.parts.entries.read(this.call);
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

  /** With no value, an undo has only its `stepKey` to find the effect by. Whether it needs that cannot be known. */
  noteDerivedKey(name: string): void {
    this.derived.add(name);
    const step = frames.getStore()?.step;
    if (step?.undo === undefined || this.derived.has(step.name)) return;
    this.parts.events.warnOnce(
      `The step ${JSON.stringify(step.name)} of ${this.call.origin.process} derives a key of another name, so after a crash its undo's ` +
        `stepKey would not find the effect. Use deriveKey(${JSON.stringify(step.name)}), or rename the step.`,
    );
  }

  /** The work's transaction was rolled back, and it runs again. */
  restart(): void {
    this.thisRun = newRun();
  }

  /** For every step, as soon as it is called. */
  async beginStep(
    step: string,
    { undo, type, transactional }: StepOptions,
  ): Promise<StepRow | undefined> {
    const { thisRun } = this;
    const position = thisRun.steps++;
    if (undo !== undefined) this.refuseMisplaced('undo');
    const name = (thisRun.undo = undo ?? thisRun.undo);
    this.latestUndo = name ?? this.latestUndo;
    if (undo !== undefined) await this.refuseIfUnwritable('A step with undo');
    if (name === undefined) return undefined;
    if (undo !== undefined && transactional && this.transaction.tx !== undefined) {
      this.parts.events.warnOnce(
        `The step ${JSON.stringify(step)} of ${this.call.origin.process} is transactional, so a rollback drops its undo too. ` +
          'If its effect is outside the database, write transactional: false.',
      );
    }

    if (undo === undefined) thisRun.used.push(step);
    const kind = undo === undefined ? 'noReturn' : 'undo';
    const id = `${kind}:${idDigest(step)}`;
    const fresh = (value?: { value: unknown }): NewRow => ({
      name,
      entry: newEntry(this.call, kind, {
        step,
        position,
        values: undo && value ? 1 : undefined,
        attempt: thisRun.sent && this.held.claim.token,
      }),
      dueIn: this.wait,
      data: undo && value ? this.sealValue(id, value.value, type) : this.seal(id),
    });
    let inserted: Row | undefined;
    let hasEnded = false;
    const end = async (value: unknown): Promise<void> => {
      hasEnded = true;
      if (undo) await this.saveValue(id, fresh({ value }));
    };
    return {
      insertWith: async (write) =>
        this.isHolder && !this.isOver && !this.rows.has(id)
          ? (inserted = await this.insert(id, fresh(), write))
          : write(),
      isInserted: () => inserted !== undefined,
      start: () => this.start(id, fresh(), inserted),
      end,
      toCommit: (value) => {
        hasEnded = true;
        return toOutboxRow(this.call, id, fresh({ value }));
      },
      receive: async (value) => {
        if (!undo) return;
        // The attempt that ran the step may have failed to write this, or had no `undo` on it yet.
        if (!hasEnded && !this.rows.get(id)?.entry.values && this.isHolder) await end(value);
        if (thisRun.sent?.byHand) await this.refuseIfUnwritable('The value of a step with undo');
        thisRun.used.push(step);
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
    const { sent: written } = thisRun;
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
  async rowsToCommit(written: WrittenRecord): Promise<OutboxRow[]> {
    const { call, thisRun, latestUndo: name } = this;
    if (name !== undefined && isFailure(written.record)) {
      throw misuse(
        'This work has a step with undo, and was about to commit under a status of 400 or more. ' +
          'Throw that failure instead, so that its transaction rolls back.',
      );
    }
    const earlier = thisRun.rows.find((row) => row.written !== thisRun.sent);
    if (earlier && !['open', 'committed'].includes(await this.statusOfSent())) {
      throw misuse(
        `afterCommit('${earlier.row.name}') went with a transaction that was rolled back, and was not called for this one. ` +
          'Call it again in each try of your transaction, or set transactional: true.',
      );
    }
    const rows = thisRun.rows.map(({ row }) => row);
    thisRun.sent = written;
    if (name !== undefined) {
      const entry = newEntry(call, 'commit', {
        used: thisRun.used,
        attempt: this.held.claim.token,
      });
      rows.push(toOutboxRow(call, `commit:${this.held.claim.token}`, { name, entry, dueIn: 0 }));
    }
    this.hasCommitRows = rows.length > 0;
    return rows;
  }

  /** No step starts once the claim begins to end. If the rows cannot be changed, the runner decides later. */
  async end<T>(ending: WorkEnding, endClaim: () => Promise<T>): Promise<T> {
    const { call, rows, hasUndos } = this;
    const { entries, followUps } = this.parts;
    this.ending = ending;
    // Before the record, or the runner would take it for that of an older instance, and drop the undos.
    const isPassedBy = ending === 'stands' && !this.isUsed && !this.hasCommitRows;
    const skipped = isPassedBy ? findSkipped([...rows.values()]) : [];
    if (skipped.length > 0) await succeeds(entries.changeAll(call, skipped, skip));

    const result = await endClaim();
    const isDue = skipped.length > 0 || (ending === 'failed' && hasUndos);
    if (isDue) await succeeds(entries.read(call).then((found) => entries.hasten(call, found)));
    if (ending === 'unfinished') await this.waitAgain(call.policy.undoAfter);
    if (isDue || this.hasCommitRows) followUps.wake(call);
    return result;
  }

  /** Nothing could say whether such work has taken effect. It is taken to have, and the call fails so that a test shows it. */
  reportMissingCommit(): IdempotencyError {
    const fault = misuse(
      `${this.call.origin.process} uses undo or afterCommit(), and has returned with no commit of its result in a transaction. ` +
        'Its key is done, and no follow-up will run. Set transactional: true, or call attempt.completeIn() in your transaction.',
    );
    this.parts.events.misused(fault);
    return fault;
  }

  /** How long a step's row waits from its start. */
  protected get wait(): number {
    return this.call.policy.undoAfter;
  }

  /** Starts the wait afresh, unless the records of the key's steps would expire meanwhile. */
  protected async waitAgain(dueIn: number): Promise<void> {
    const later = (row: Row): Change | undefined =>
      row.entry.stage === 'waiting' && dueIn <= timeLeft(row)
        ? { entry: { hasWaited: false }, dueIn }
        : undefined;
    await succeeds(this.parts.entries.changeAll(this.call, this.rows.values(), later));
  }

  /** Whether the key is still this attempt's. */
  protected async confirmKey(): Promise<boolean> {
    return this.isHolder || this.parts.store.renew(this.call, this.held.claim);
  }

  private get mayBeRetried(): boolean {
    return !this.ending && !this.call.isKeyless;
  }

  private get isHolder(): boolean {
    return !this.ending && (this.held.lease?.state ?? 'held') === 'held';
  }

  /** The library is writing the record, since the work has returned. */
  private get isOver(): boolean {
    return this.thisRun.sent?.byHand === false;
  }

  /** The row comes first and the check second, so whoever wins the key after this attempt is sure to see the row. */
  private async start(id: string, fresh: NewRow, inserted?: Row): Promise<void> {
    const { call, parts } = this;
    const isUndo = fresh.entry.kind === 'undo';
    // Once the work stands, there is no return to guard.
    const isFree = (): boolean => !isUndo && this.ending === 'stands';
    if (isFree()) return;
    let isNew = true;
    const restart = (row: Row): Change | undefined => {
      isNew = false;
      const { attempt } = fresh.entry;
      const entry = { stage: 'waiting', hasWaited: false, isSkipped: false, attempt } as const;
      return isUndecided(row) ? { name: fresh.name, dueIn: fresh.dueIn, entry } : undefined;
    };
    let row = inserted;
    if (!row && !this.ending) {
      const insert = (first: OutboxRow): Promise<boolean> => parts.entries.insert(call, first);
      if (!this.rows.has(id)) row = await this.insert(id, fresh, insert);
      row ??= await this.write(id, restart, fresh);
    }
    if (isFree()) return;
    const isHeld = !this.ending && (await this.confirmKey());
    if (row && isHeld && !this.ending && !(isUndo && this.isOver)) return;
    if (row && isNew) await parts.entries.remove(call, row).catch(() => undefined);
    throw refuse.claimLost(call.policy.retryAfter);
  }

  /** If the write fails, the step never starts. But its row may land, and would have it undone, or hold the key. */
  private async insert(
    id: string,
    fresh: NewRow,
    write: (row: OutboxRow) => Promise<boolean>,
  ): Promise<Row | undefined> {
    const { call, parts } = this;
    const row = toOutboxRow(call, id, fresh);
    try {
      if (!(await write(row))) return undefined;
    } catch (error) {
      const { cause } = error as Error;
      const remove = (): Promise<boolean> =>
        succeeds(parts.entries.remove({ ...call, isQuiet: true }, row));
      void Promise.allSettled([cause instanceof StoreTimeout && cause.lateAnswer]).then(
        async () => (await remove()) || retry(parts.sleeper, call.policy.maxRunTime, remove),
      );
      throw error;
    }
    this.rows.set(id, parseRow(row));
    return this.rows.get(id);
  }

  /** The effect has happened, so a failure here does not fail the step. If the undo has run already, it runs again. */
  private async saveValue(id: string, fresh: NewRow): Promise<void> {
    const { call, parts } = this;
    const { data } = fresh;
    const withValue = (row: Row): Change => {
      const { values = 0, stage, token, isSkipped } = row.entry;
      const entry = { values: values + 1 };
      const isDue = this.ending === 'failed' || isSkipped;
      if (isUndecided(row)) return { entry, data, dueIn: isDue ? 0 : undefined };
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
    if (findFrame(({ owner, step }) => owner === this && step !== undefined)) {
      throw misuse(
        `${what} was used inside a step, which a retry may skip. Move it out of the step.`,
      );
    }
    if (what === 'undo' && this.isNested) {
      throw misuse(
        `${this.call.origin.process} has a step with undo, and was called from other protected work, whose retries ` +
          'would find it undone. Pass the outer attempt on, and call step() on that attempt.',
      );
    }
    if (this.ending || this.isOver) {
      throw misuse(`${what} was used after the work had ended. Await it before you return.`);
    }
    this.isUsed = true;
  }

  private async refuseIfUnwritable(what: string): Promise<void> {
    if (this.noOutbox) throw this.noOutbox;
    if (!this.thisRun.sent?.byHand || (await this.statusOfSent()) === 'rolled back') return;
    throw misuse(
      `${what} came after completeIn(), and cannot be part of that commit. Await it before you call completeIn().`,
    );
  }

  /** Nothing can tell while the write is under way, after it has failed, or if the key has no claim. */
  private async statusOfSent(): Promise<CommitStatus> {
    const isWritten = this.thisRun.sent === this.transaction.written;
    return isWritten ? this.parts.store.commitStatus(this.call, this.held.claim) : 'lost';
  }
}

/** Until the records of the key's steps may have expired. */
function timeLeft({ entry }: Row): number {
  return entry.since + entry.timing.ttl - Date.now();
}

function skip(row: Row): Change | undefined {
  return isUndecided(row) ? { entry: { isSkipped: true } } : undefined;
}

function newRun(): Run {
  return { steps: 0, followUps: 0, used: [], rows: [] };
}

function findFrame(matches: (frame: Frame) => boolean): Frame | undefined {
  let frame = frames.getStore();
  while (frame && !matches(frame)) frame = frame.outer;
  return frame;
}

import type { Call } from '../engine/call.js';
import { hasRoomForContext, isFailure, type KeptRecord } from '../engine/record.js';
import { newToken, type StoreEntry } from '../engine/store.js';
import type { StoreClient } from '../engine/store-client.js';
import {
  ifNoOutbox,
  isHeld,
  isPastReturn,
  isUndecided,
  type Entries,
  type Row,
} from '../follow-ups/entries.js';
import type { FollowUpRunner } from '../follow-ups/runner.js';
import type { ForgetOptions, ResolveOptions } from '../options/options.js';
import { backoffDelays, untilLapse, type Sleeper } from '../time.js';
import type { Repair } from './repair.js';
import { unlessUnreadable } from './step-index.js';

/**
 * `resolve` and `forget`, for a key that may have undos. It looks for them whether or not this instance has
 * follow-ups, since an operator's script has none.
 */
export class Settler {
  constructor(
    private readonly repair: Repair,
    private readonly store: StoreClient,
    private readonly entries: Entries,
    private readonly followUps: FollowUpRunner,
    private readonly sleeper: Sleeper,
  ) {}

  /** A success cancels the key's undos. A failure has them run, even past the point of no return. */
  async resolve(call: Call, record: KeptRecord, options: ResolveOptions): Promise<boolean> {
    const isResolved =
      (await this.repair.resolve(call, record, options)) ||
      (await this.replaceRecord(call, record));
    if (!isResolved) return false;
    const isNeedless = ({ entry }: Row): boolean => entry.kind === 'noReturn' || !isFailure(record);
    for (;;) {
      const rows = (await this.readUndos(call)).filter(isUndecided);
      if (!(await this.remove(call, rows.filter(isNeedless)))) continue;
      const left = rows.filter((row) => !isNeedless(row));
      await this.entries.hasten(call, left);
      if (left.length > 0) this.followUps.wake(call);
      return true;
    }
  }

  /** A new run would get a refunded charge back from the provider, so a key that has undos mostly stays. */
  async forget(call: Call, options: ForgetOptions): Promise<boolean> {
    if (!this.store.outbox) return this.repair.forget(call, options);
    for (const pause of backoffDelays(untilLapse(call.policy.lease))) {
      const isForgotten = await this.tryToForget(call, options);
      if (isForgotten !== undefined) return isForgotten;
      await this.sleeper.sleep(pause);
    }
    return false;
  }

  /** Undefined if the key has changed meanwhile. */
  private async tryToForget(call: Call, options: ForgetOptions): Promise<boolean | undefined> {
    const { store } = this;
    const { ifState, keepSteps } = options;
    // A key has its undos before it fails, and is marked as closed before they go. So one of these reads shows them.
    const before = await store.get(call);
    const rows = await this.readUndos(call);
    const entry = await store.get(call);
    if (before?.state !== entry?.state) return undefined;
    if ((await this.isClosed(call, entry)) || !rows.every(isUndecided)) return false;

    const isRunning = entry?.state === 'running';
    const state = !entry || (rows.some(isHeld) && !isRunning) ? 'failed' : entry.state;
    if (ifState && ifState !== state) return false;
    if (rows.length === 0) {
      return ifState
        ? this.repair.forget(call, options)
        : this.forgetIfStill(call, entry, keepSteps);
    }
    if (isRunning) return false;
    // The retry resumes, and the undos still wait for it.
    if (keepSteps) return entry?.state !== 'completed' && this.forgetIfStill(call, entry, true);
    if (!isPastReturn(rows)) return false;
    // Somebody has cleaned up by hand what could not be undone.
    if ((await this.forgetIfStill(call, entry)) === undefined) return undefined;
    return (await this.remove(call, rows)) || undefined;
  }

  /** An unconditional delete could land on the key after it has been closed. */
  private async forgetIfStill(
    call: Call,
    entry: StoreEntry | undefined,
    keepSteps = false,
  ): Promise<boolean | undefined> {
    let isRemoved = false;
    const removeKey = async (): Promise<boolean> =>
      (isRemoved = entry !== undefined && (await this.store.prepareDeleteIf(call, entry.state)()));
    const isForgotten = await this.repair.forget(call, { keepSteps }, removeKey);
    return entry && !isRemoved ? undefined : isForgotten;
  }

  /** Work that has a record, and was left half done past its point of no return, is listed as failed, and so can be resolved. */
  private async replaceRecord(call: Call, record: KeptRecord): Promise<boolean> {
    const { store } = this;
    const rows = await this.readUndos(call);
    if (!isPastReturn(rows)) return false;
    const entry = await store.get(call);
    if (entry?.state !== 'completed') return false;
    const { record: old, context, isClosed } = store.decode(call, entry);
    if (isClosed || !(isFailure(old) || rows.some((row) => row.entry.isSkipped))) return false;
    const stored = { record, context: hasRoomForContext(record) ? context : undefined };
    return store.replaceRecord(call, entry, stored, { token: newToken() });
  }

  private async readUndos(call: Call): Promise<Row[]> {
    if (!this.store.outbox) return [];
    const rows = await this.followUps.closer.applyCommit(call).catch(ifNoOutbox([]));
    return rows.filter(({ entry }) => entry.kind !== 'afterCommit');
  }

  /** The point of no return goes last, or an undo that is left would run. */
  private async remove(call: Call, rows: Row[]): Promise<boolean> {
    for (const kind of ['undo', 'noReturn']) {
      const ofKind = rows.filter(({ entry }) => entry.kind === kind);
      const removed = await Promise.all(ofKind.map((row) => this.entries.remove(call, row)));
      if (removed.includes(false)) return false;
    }
    return true;
  }

  /** A record that cannot be read may be forgotten, since nothing else would free its key. */
  private isClosed(call: Call, entry: StoreEntry | undefined): Promise<boolean | undefined> {
    const quiet = { ...call, isQuiet: true };
    return unlessUnreadable(
      () => entry?.state === 'completed' && this.store.decode(quiet, entry).isClosed,
    );
  }
}

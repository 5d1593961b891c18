import { AsyncLocalStorage } from 'node:async_hooks';
import type { Values } from '../codecs/values.js';
import { deriveKey } from '../engine/attempt.js';
import { refuseObservable, type Call } from '../engine/call.js';
import { Lease } from '../engine/lease.js';
import type { Shutdown } from '../engine/shutdown.js';
import { newToken } from '../engine/store.js';
import { misuse } from '../errors.js';
import type { QuietLog } from '../events/quiet-log.js';
import { retry, type Sleeper } from '../time.js';
import { Closer, type CloserParts } from './closer.js';
import {
  callOf,
  findDelay,
  isReadyUndo,
  isRunning,
  parseRow,
  type Change,
  type Row,
} from './entries.js';
import { NoOutboxError } from './outbox.js';

/** What a follow-up is given. */
export interface FollowUpCall<Data = unknown> {
  /**
   * What `afterCommit` was given, or the value of the step to undo. It is undefined if that step
   * started and its value was never recorded, so that its effect may or may not have happened.
   */
  readonly data: Data;
  /** A UUID that is the same on each try. Send it as the idempotency key of whatever you call. */
  readonly key: string;
  /** What `attempt.deriveKey()` gives for the step's name. After a commit, it is for the follow-up's name. */
  readonly stepKey: string;
  /** The id that the `tenant` option gave for the attempt, as text. */
  readonly tenant: string | undefined;
}

export type FollowUpFunction<Data = unknown> = (call: FollowUpCall<Data>) => unknown;

export interface RunnerParts extends CloserParts {
  readonly values: Values;
  readonly sleeper: Sleeper;
  readonly shutdown: Shutdown;
  readonly log: QuietLog;
}

const POLL_INTERVAL = 1000;
/** How often to look for follow-ups that no instance takes. */
const WATCH_INTERVAL = 60_000;
/** Of one name in one instance, so that a provider which hangs holds up no other name. */
const MAX_RUNNING = 50;
const FIRST_BACKOFF = 1000;
const MAX_BACKOFF = 5 * 60_000;

/** Has this instance's follow-ups, and runs them when they are due. It is idle until one is registered. */
export class FollowUpRunner {
  readonly closer: Closer;
  private readonly registered = new Map<string, { run: FollowUpFunction; running: number }>();
  private readonly underWay = new Set<Promise<unknown>>();
  /** A follow-up must not see the transaction or the tenant of whichever request has woken the runner. */
  private readonly inOwnContext = AsyncLocalStorage.snapshot();
  private stage: 'new' | 'started' | 'polling' | 'draining' | 'stopped' = 'new';
  /** Set while the poll waits for a full name to have room. */
  private onRoom?: () => void;

  constructor(private readonly parts: RunnerParts) {
    this.closer = new Closer(parts);
  }

  get isInUse(): boolean {
    return this.registered.size > 0 && this.parts.store.outbox !== undefined;
  }

  has(name: string): boolean {
    return this.registered.has(name);
  }

  register(name: string, run: FollowUpFunction): void {
    if (typeof name !== 'string' || !/^\P{C}{1,100}$/u.test(name) || typeof run !== 'function') {
      throw misuse(
        "A follow-up needs a name of 1 to 100 characters, such as 'refund', and a function.",
      );
    }
    if (this.has(name)) {
      throw misuse(
        `The follow-up ${JSON.stringify(name)} is registered twice. Give each its own name.`,
      );
    }
    this.registered.set(name, { run, running: 0 });
    if (this.stage === 'started') void this.start();
  }

  /** Gives the fault that stops the boot, if the outbox cannot be used. */
  async start(): Promise<Error | undefined> {
    this.stage = this.isInUse ? 'polling' : 'started';
    if (!this.isInUse) return undefined;
    void this.inOwnContext(() => this.keepPolling());
    const error: unknown = await this.findDue(1).catch((thrown: unknown) => thrown);
    return error instanceof NoOutboxError ? error : undefined;
  }

  /** Stops looking for work. What this instance's own calls make due still runs. */
  drain(): void {
    if (this.stage !== 'stopped') this.stage = 'draining';
  }

  /** What has not started is left to other instances. */
  stop(): void {
    this.stage = 'stopped';
  }

  /** This instance has made rows of the key due, and need not wait for a poll to find them. */
  wake(call: Call): void {
    if (this.isInUse && this.stage !== 'stopped') {
      this.inOwnContext(() => this.track(this.visit(call)));
    }
  }

  /** Resolves once all that was due has been tried, and what this instance had under way has ended. */
  async runDue(): Promise<void> {
    const startedAt = performance.now();
    for (let isFirst = true; this.isInUse; isFirst = false) {
      while (this.underWay.size > 0) await Promise.all(this.underWay);
      // What has fallen due since is left out, or under steady traffic there would be no end.
      const passed = isFirst ? 0 : performance.now() - startedAt;
      const rows = (await this.findDue(MAX_RUNNING)).filter(({ dueIn }) => -dueIn >= passed);
      if (rows.length === 0 || this.stage === 'stopped') return;
      const [failure] = await this.inOwnContext(() => this.visitAll(rows));
      if (failure) throw failure;
    }
  }

  // 1. Find what is due.

  private async keepPolling(): Promise<void> {
    const { sleeper, log } = this.parts;
    let watchedAt = -Infinity;
    let hasMore = false;
    for (;;) {
      if (!hasMore) await sleeper.sleep(POLL_INTERVAL, { holdProcess: false });
      if (this.stage !== 'polling') return;
      try {
        hasMore = await this.poll();
        if (performance.now() - watchedAt < WATCH_INTERVAL) continue;
        watchedAt = performance.now();
        await this.reportOverdue();
      } catch (error) {
        hasMore = false;
        log.error('poll', `Follow-ups could not be looked for: ${describe(error)}`);
      }
    }
  }

  /** Resolves to whether there may be a backlog, once there is room for more of it. */
  private async poll(): Promise<boolean> {
    const limit = MAX_RUNNING / 2;
    const rows = await this.findDue(limit, (running) => running <= limit);
    if ((await this.visitAll(rows)).length > 0) return false;
    if (rows.length >= limit) return true;
    if (![...this.registered.values()].some(({ running }) => running > limit)) return false;
    const room = new Promise<void>((resolve) => (this.onRoom = resolve));
    await Promise.race([room, this.parts.sleeper.sleep(POLL_INTERVAL, { holdProcess: false })]);
    return true;
  }

  private async findDue(
    limit: number,
    hasRoom = (_running: number): boolean => true,
  ): Promise<Row[]> {
    const names = [...this.registered].flatMap(([name, { running }]) =>
      hasRoom(running) ? name : [],
    );
    if (names.length === 0) return [];
    return (await this.parts.store.scanOutbox((outbox) => outbox.due(names, limit))).map(parseRow);
  }

  /** The oldest of each name, also of those that this instance does not have, as after a rename. */
  private async reportOverdue(): Promise<void> {
    const oldest = await this.parts.store.scanOutbox(async (outbox) => {
      const names = await outbox.names();
      return names.length > 0 ? outbox.due(names, 1) : [];
    });
    for (const row of oldest.map(parseRow)) this.reportIfOverdue(row);
  }

  private reportIfOverdue(row: Row): void {
    const delay = findDelay(row);
    if (delay === undefined) return;
    this.parts.events.emit(callOf(row), { type: 'follow-up-overdue', name: row.name, delay });
    this.parts.log.error(
      `overdue ${row.name}`,
      `The follow-up ${JSON.stringify(row.name)} has been due for ${Math.round(delay / 60_000)} minutes.` +
        (this.has(row.name) ? '' : ' This instance has none of that name.'),
    );
  }

  // 2. Take it.

  /** Resolves, once their follow-ups have started, to the errors of the keys that could not be dealt with. */
  private async visitAll(rows: Row[]): Promise<Error[]> {
    const visit = async (row: Row): Promise<Error[]> => {
      const call = callOf(row);
      try {
        await this.visit(call);
        return [];
      } catch (error) {
        // Or a few keys whose records cannot be read would fill every page.
        const later = ({ entry, dueIn }: Row): Change | undefined =>
          dueIn > 0 ? undefined : { entry, dueIn: call.policy.lease };
        await this.parts.entries.update(call, row, later).catch(() => undefined);
        this.reportIfOverdue(row);
        return [error as Error];
      }
    };
    const visits = Promise.all([...new Map(rows.map((row) => [row.key, row])).values()].map(visit));
    this.track(visits);
    return (await visits).flat();
  }

  private async visit(call: Call): Promise<void> {
    const rows = await this.closer.decide(call);
    const due = rows.filter(
      ({ name, entry, dueIn }) => entry.stage === 'ready' && dueIn <= 0 && this.has(name),
    );
    const undos = due.filter(isReadyUndo).sort((a, b) => positionOf(b) - positionOf(a));
    const later = ({ entry, dueIn }: Row): Change | undefined =>
      dueIn > 0 ? undefined : { entry, dueIn: POLL_INTERVAL };
    await Promise.all([
      ...due.filter((row) => !isReadyUndo(row)).map((row) => this.startInTurn([row])),
      // Whoever runs one of the key's undos goes on to the rest.
      ...(rows.some((row) => isReadyUndo(row) && isRunning(row))
        ? undos.map((row) => this.parts.entries.update(call, row, later))
        : [this.startInTurn(undos)]),
    ]);
  }

  /** Resolves once the first has started, or another instance has it. Each of the rest starts when the one before has ended. */
  private async startInTurn([row, ...rest]: Row[]): Promise<void> {
    const own = row && this.registered.get(row.name);
    if (!own || own.running >= MAX_RUNNING || this.stage === 'stopped') return;
    const call = callOf(row);
    const since = performance.now();
    const take = (now: Row): Change | undefined => {
      const { stage, tries = 0, firstTriedAt = Date.now() } = now.entry;
      if (stage !== 'ready' || now.entry.tries !== row.entry.tries || isRunning(now)) {
        return undefined;
      }
      const entry = { ...now.entry, token: newToken(), tries: tries + 1, firstTriedAt };
      return { entry, dueIn: call.policy.lease };
    };
    const leave = (): void => {
      if (--own.running === MAX_RUNNING / 2) this.onRoom?.();
    };
    own.running++;
    let taken: Row | undefined;
    try {
      taken = await this.parts.entries.update(call, row, take);
    } finally {
      if (!taken) leave();
    }
    if (!taken) return;
    this.reportIfOverdue(row);
    const ended = this.run(call, taken, own.run, since).finally(leave);
    this.track(ended.then(() => this.startInTurn(rest)));
  }

  // 3. Run it.

  private async run(call: Call, row: Row, fn: FollowUpFunction, since: number): Promise<void> {
    const { entries, events, log, sleeper } = this.parts;
    const { name, entry } = row;
    const tries = entry.tries as number;
    let seen = row;
    const renew = async (): Promise<boolean> => {
      const renewed = await entries.update(call, seen, (now) =>
        now.entry.token === entry.token
          ? { entry: now.entry, dueIn: call.policy.lease }
          : undefined,
      );
      seen = renewed ?? seen;
      return renewed !== undefined;
    };
    let onOverdue!: () => void;
    const hung = new Promise((_, reject) => {
      onOverdue = (): void => reject(new Error('It has not ended within maxRunTime.'));
    });
    const lease = new Lease(call, events, { since, renew, onOverdue });

    let hasFailed = false;
    try {
      // After a slow answer or a stall, another instance may have it by now.
      if (performance.now() - since > call.policy.lease / 2 && !(await renew())) return;
      events.emit(call, { type: 'follow-up-due', name, tries });
      const given = this.describeCall(call, row);
      refuseObservable(
        `the follow-up ${JSON.stringify(name)}`,
        await Promise.race([fn(given), hung]),
      );
      events.emit(call, { type: 'follow-up-done', name, tries });
    } catch (cause) {
      hasFailed = true;
      events.emit(call, { type: 'follow-up-failed', name, tries, cause });
      log.error(
        `follow-up ${name}`,
        `The follow-up ${JSON.stringify(name)} of ${call.origin.process} failed on try ${tries}, and will come again: ${describe(cause)}`,
      );
    } finally {
      lease.stop();
    }
    const finish = (): Promise<boolean> => this.finish(call, seen, entry, hasFailed);
    await finish().catch(() => retry(sleeper, call.policy.lease, finish));
  }

  private describeCall(call: Call, row: Row): FollowUpCall {
    const { value, tenant } = this.parts.entries.open(call, row);
    return {
      data: this.parts.values.inspect(call, value),
      key: deriveKey(`${call.storeKey} follow-up`, row.id),
      stepKey: deriveKey(call.storeKey, row.entry.step ?? row.name),
      tenant,
    };
  }

  /** `ran` is the entry as it was when the try began. */
  private async finish(
    call: Call,
    seen: Row,
    ran: Row['entry'],
    hasFailed: boolean,
  ): Promise<true> {
    const { entries } = this.parts;
    // An undo that had no value stays for a while, since its step may still end.
    const isOver = ({ entry }: Row): boolean =>
      !hasFailed &&
      entry.values === ran.values &&
      (ran.kind !== 'undo' || ran.values !== undefined);
    const next = (row: Row): Change | undefined => {
      if (row.entry.token !== ran.token || isOver(row)) return undefined;
      const entry = { ...row.entry, token: undefined };
      const backoff = Math.min(FIRST_BACKOFF * 2 ** ((ran.tries as number) - 1), MAX_BACKOFF);
      if (hasFailed) return { entry, dueIn: backoff };
      if (entry.values !== ran.values) return { entry, dueIn: 0 };
      return { entry: { ...entry, stage: 'done' }, dueIn: call.policy.ttl };
    };
    for (let row: Row | undefined = seen; row;) {
      if (await (isOver(row) ? entries.remove(call, row) : entries.update(call, row, next))) break;
      row = (await entries.read(call)).find(
        (now) => now.id === seen.id && now.entry.token === ran.token,
      );
    }
    return true;
  }

  /** Shutdown and `runDue` wait for it. A failure of the store has been reported, and the rows stay. */
  private track(work: Promise<unknown>): void {
    const { shutdown } = this.parts;
    const ended: Promise<unknown> = Promise.allSettled([work]).then(() => {
      this.underWay.delete(ended);
      shutdown.stopWaitingFor(ended);
    });
    this.underWay.add(ended);
    shutdown.waitFor(ended);
  }
}

function positionOf({ entry }: Row): number {
  return entry.position ?? 0;
}

function describe(error: unknown): string {
  if (!(error instanceof Error)) return 'Something that is no Error was thrown.';
  return error.cause instanceof Error ? `${error.message} (${error.cause.message})` : error.message;
}

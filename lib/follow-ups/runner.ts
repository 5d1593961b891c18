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
  SEARCH,
  findDelay,
  isReadyUndo,
  isRunning,
  parseRow,
  type Change,
  type Entry,
  type Row,
} from './entries.js';
import { NoOutboxError } from './outbox.js';

/** What a follow-up is given. */
export interface FollowUpCall<Data = unknown> {
  /**
   * What `afterCommit` was given, or the value of the step to undo. It is undefined if that step started and its
   * value was never recorded, so that its effect may or may not have happened. It is also undefined if the step's
   * value was over 1 MiB, or could not be kept.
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
/** How many rows of one name are fetched at once, if that name has room for them. */
const PAGE = MAX_RUNNING / 2;
const FIRST_BACKOFF = 1000;
const MAX_BACKOFF = 5 * 60_000;

/** Follow-ups that have started. It is no bare promise, so that their start can be awaited without their end. */
interface Started {
  readonly ended?: Promise<unknown>;
}

/** Has this instance's follow-ups, and runs them when they are due. It is idle until one is registered. */
export class FollowUpRunner {
  readonly closer: Closer;
  private readonly registered = new Map<string, { run: FollowUpFunction; running: number }>();
  private readonly underWay = new Set<Promise<unknown>>();
  private readonly deciding = new Map<string, Promise<Row[]>>();
  /** A follow-up must not see the transaction or the tenant of whichever request has woken the runner. */
  private readonly inOwnContext = AsyncLocalStorage.snapshot();
  private stage: 'new' | 'started' | 'polling' | 'draining' | 'stopped' = 'new';
  /** Of the tries that are running here. */
  private readonly tokens = new Set<string | undefined>();

  constructor(private readonly parts: RunnerParts) {
    this.closer = new Closer(parts);
  }

  get isInUse(): boolean {
    return this.registered.size > 0 && this.parts.store.outbox !== undefined;
  }

  require(what: string, name: string): void {
    if (this.has(name)) return;
    const known = Array.from(this.registered.keys(), (each) => JSON.stringify(each)).join(', ');
    throw misuse(
      `${what} names the follow-up ${JSON.stringify(name)}, which nothing has registered. This app has ${known || 'none'}. ` +
        "Correct the name, put @FollowUp() on a provider's method, or call followUp() on the service.",
    );
  }

  private has(name: string): boolean {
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
    const error: unknown = await this.findDue().catch((thrown: unknown) => thrown);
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
      void this.inOwnContext(() => this.track(this.visit(call)));
    }
  }

  /** Resolves once all that was due has been tried, and what this instance had under way has ended. */
  async runDue(): Promise<void> {
    const startedAt = performance.now();
    for (let passed = 0; this.isInUse && this.stage !== 'stopped';) {
      const wasBusy = this.isBusy;
      // What has fallen due since is left out, or under steady traffic there would be no end.
      const rows = (await this.findDue()).filter(({ dueIn }) => -dueIn >= passed);
      const [failure] = await this.inOwnContext(() => this.visitAll(rows));
      if (failure) throw failure;
      if (rows.length === 0 && !wasBusy) break;
      if (rows.length === 0 && this.isBusy) await Promise.race(this.underWay);
      passed = performance.now() - startedAt;
    }
    await Promise.all(this.underWay);
  }

  // 1. Find what is due.

  private get isBusy(): boolean {
    return [...this.registered.values()].some(({ running }) => running > PAGE);
  }

  private async keepPolling(): Promise<void> {
    const { sleeper, log } = this.parts;
    let watchedAt = -Infinity;
    let hasBacklog = false;
    let pause: Promise<unknown> | undefined;
    for (;;) {
      if (!hasBacklog) {
        pause ??= sleeper
          .sleep(POLL_INTERVAL, { holdProcess: false })
          .then(() => (pause = undefined));
        // A name that had no room may have a backlog, which should not wait for the next poll.
        await Promise.race([pause, ...(this.isBusy ? this.underWay : [])]);
      }
      if (this.stage !== 'polling') return;
      try {
        const wasBusy = this.isBusy;
        const rows = await this.findDue();
        const failures = await this.visitAll(rows);
        hasBacklog = failures.length === 0 && (rows.length >= PAGE || (wasBusy && !this.isBusy));
        if (performance.now() - watchedAt < WATCH_INTERVAL) continue;
        watchedAt = performance.now();
        await this.reportOverdue();
      } catch (error) {
        hasBacklog = false;
        log.error('poll', `Could not look for follow-ups: ${describe(error)}`);
      }
    }
  }

  private async findDue(): Promise<Row[]> {
    const names = [...this.registered].flatMap(([name, { running }]) =>
      running > PAGE ? [] : name,
    );
    if (names.length === 0) return [];
    return (await this.parts.store.inOutbox(SEARCH, (outbox) => outbox.due(names, PAGE))).map(
      parseRow,
    );
  }

  /** The oldest of each name, also of those that this instance does not have, as after a rename. */
  private async reportOverdue(): Promise<void> {
    const oldest = await this.parts.store.inOutbox(SEARCH, async (outbox) => {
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
        (this.has(row.name)
          ? ''
          : ' This instance has no follow-up of that name. If it was renamed, register the old name too.') +
        " Find it with listFollowUps({ state: 'overdue' }).",
    );
  }

  // 2. Take it.

  /** Resolves, once their follow-ups have started, to the errors of the keys that could not be dealt with. */
  private async visitAll(rows: Row[]): Promise<Error[]> {
    const visit = async (row: Row): Promise<Error[]> => {
      const call = callOf(row);
      try {
        await this.track(this.visit(call));
        return [];
      } catch (error) {
        // Or a few keys whose records cannot be read would fill every page.
        await this.parts.entries.postpone(call, [row], call.policy.lease).catch(() => undefined);
        return [error as Error];
      }
    };
    const onePerKey = new Map(rows.map((row) => [row.key, row])).values();
    return (await Promise.all(Array.from(onePerKey, visit))).flat();
  }

  /** Each row that is due is started or postponed, unless its own name has no room. So a poll never finds it twice. */
  private async visit(call: Call): Promise<Started> {
    const rows = await this.decideInTurn(call);
    const ready = rows.filter(({ name, entry }) => entry.stage === 'ready' && this.has(name));
    const due = ready.filter(({ dueIn }) => dueIn <= 0);
    // One that was only postponed keeps its place among those that are due.
    const isNext = ({ entry, dueIn }: Row): boolean =>
      dueIn <= 0 || (!!entry.hasWaited && !entry.tries);
    const undos = due.some(isReadyUndo) ? ready.filter(isReadyUndo).filter(isNext) : [];
    undos.sort((a, b) => positionOf(b) - positionOf(a));
    const chains = due.filter((row) => !isReadyUndo(row)).map((row) => [row]);
    // Whoever runs one of the key's undos goes on to the rest.
    if (!rows.some((row) => isReadyUndo(row) && isRunning(row))) chains.push(undos);
    else await this.parts.entries.postpone(call, undos, POLL_INTERVAL);
    const started = await Promise.all(chains.map((chain) => this.startInTurn(chain)));
    return { ended: Promise.allSettled(started.map(async ({ ended }) => ended)) };
  }

  /** Of two at once, the one that loses would postpone the undos that the other has just made due. */
  private async decideInTurn(call: Call): Promise<Row[]> {
    const decide = (): Promise<Row[]> => this.closer.decide(call);
    const own = this.deciding.get(call.storeKey)?.then(decide, decide) ?? decide();
    this.deciding.set(call.storeKey, own);
    try {
      return await own;
    } finally {
      if (this.deciding.get(call.storeKey) === own) this.deciding.delete(call.storeKey);
    }
  }

  /** Starts the first, unless another instance has it. Each of the rest starts when the one before has ended. */
  private async startInTurn([row, ...rest]: Row[]): Promise<Started> {
    const own = row && this.registered.get(row.name);
    if (!own || this.stage === 'stopped') return {};
    const { entries, store } = this.parts;
    const call = callOf(row);
    // In an outage no lease could be renewed, so a try whose lease has lapsed may still be running.
    const { token } = row.entry;
    const mayBeAlive =
      token !== undefined && (this.tokens.has(token) || store.health.delaysTakeover(call.storeKey));
    if (mayBeAlive || own.running >= MAX_RUNNING) {
      await entries.postpone(call, mayBeAlive ? [row, ...rest] : rest, POLL_INTERVAL);
      return {};
    }

    const take = (now: Row): Change | undefined => {
      const { stage, tries = 0, firstTriedAt = Date.now() } = now.entry;
      if (stage !== 'ready' || now.entry.tries !== row.entry.tries || isRunning(now)) {
        return undefined;
      }
      const entry = { token: newToken(), tries: tries + 1, firstTriedAt };
      return { entry, dueIn: call.policy.lease };
    };
    const since = performance.now();
    let taken: Row | undefined;
    own.running++;
    try {
      taken = await entries.change(call, row, take);
    } finally {
      if (!taken) own.running--;
    }
    if (!taken) return {};
    this.reportIfOverdue(row);
    const ran = this.run(call, taken, own.run, since).finally(() => own.running--);
    return { ended: ran.then(async () => (await this.startInTurn(rest)).ended) };
  }

  // 3. Run it.

  private async run(call: Call, row: Row, fn: FollowUpFunction, since: number): Promise<void> {
    const { entries, events, log, sleeper } = this.parts;
    const { name, entry } = row;
    const tries = entry.tries as number;
    let seen = row;
    const renew = async (): Promise<boolean> => {
      const renewed = await entries.change(call, seen, (now) =>
        now.entry.token === entry.token ? { dueIn: call.policy.lease } : undefined,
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
    this.tokens.add(entry.token);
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
      this.tokens.delete(entry.token);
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
  private async finish(call: Call, seen: Row, ran: Entry, hasFailed: boolean): Promise<true> {
    const { entries } = this.parts;
    // An undo that had no value stays for a while, since its step may still end.
    const isOver = ({ entry }: Row): boolean =>
      !hasFailed &&
      entry.values === ran.values &&
      (ran.kind !== 'undo' || ran.values !== undefined);
    const next = (row: Row): Change | undefined => {
      if (row.entry.token !== ran.token || isOver(row)) return undefined;
      const entry = { token: undefined };
      const backoff = Math.min(FIRST_BACKOFF * 2 ** ((ran.tries as number) - 1), MAX_BACKOFF);
      if (hasFailed) return { entry, dueIn: backoff };
      if (row.entry.values !== ran.values) return { entry, dueIn: 0 };
      return { entry: { ...entry, stage: 'done' }, dueIn: call.policy.ttl };
    };
    for (let row: Row | undefined = seen; row;) {
      if (await (isOver(row) ? entries.remove(call, row) : entries.change(call, row, next))) break;
      row = (await entries.read(call)).find(
        (now) => now.id === seen.id && now.entry.token === ran.token,
      );
    }
    return true;
  }

  /** Shutdown and `runDue` wait for its end. A failure of the store has been reported, and the rows stay. */
  private track(starting: Promise<Started>): Promise<Started> {
    const { shutdown } = this.parts;
    const ended: Promise<unknown> = Promise.allSettled([starting.then((each) => each.ended)]).then(
      () => {
        this.underWay.delete(ended);
        shutdown.stopWaitingFor(ended);
      },
    );
    this.underWay.add(ended);
    shutdown.waitFor(ended);
    return starting;
  }
}

function positionOf({ entry }: Row): number {
  return entry.position ?? 0;
}

/** Only messages and codes, since the rest may be secret: Nest's RabbitMQ client rejects with `{ err, url }`. */
function describe(thrown: unknown): string {
  const { cause, err } = Object(thrown) as Record<string, unknown>;
  const reasons = [thrown, cause ?? err].flatMap((each) => {
    const { message, code } = Object(each) as Record<string, unknown>;
    return [each, message, code].filter((text) => typeof text === 'string').find(Boolean) ?? [];
  });
  return reasons.join(': ') || 'What it threw has no message.';
}

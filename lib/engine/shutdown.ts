import { AsyncLocalStorage } from 'node:async_hooks';
import { settlesWithin } from '../time.js';
import { DIRECT_CALLS, isDirect, type Call, type Origin } from './call.js';
import { ChurnMap } from './churn-map.js';
import { NotSent } from './store-limiter.js';

/** How long one round of the shutdown waits. */
export const SHUTDOWN_GRACE = 10_000;
/** A round goes on while results or steps keep queuing for the store. None waits there for over a minute. */
const MAX_EXTENSIONS = 5;

const REQUESTS: Origin['source'][] = ['message', 'http', 'graphql'];

interface Task {
  /** Counts up, so that a round can tell slow work from hung work. */
  progress: number;
  /** Tells each round that is waiting for it. */
  readonly onEnd: (() => void)[];
}

interface RunningWork {
  readonly call: Call;
  stop(): void;
}

/** Winds the engine down in rounds. Each waits for what is under way, and refuses more than the last. */
export class Shutdown {
  /** The writers of claims that nobody will run. They are not waited for, and get one last try. */
  readonly discarded = new Set<{ tryOnce(): Promise<unknown> }>();
  private stage: 'open' | 'draining' | 'closed' = 'open';
  private readonly refused = new Set<Origin['source']>();
  /** What a round has to wait for. */
  private readonly tasks = new ChurnMap<object, Task>();
  /** Even work that is no longer waited for, each with whether it is traced. If not, its own calls look like new ones. */
  private readonly running = new ChurnMap<RunningWork, boolean>();
  private untraced = 0;
  /** Marks the calls of work that began during the shutdown. It slows every promise, so it is off until then. */
  private readonly nested = new AsyncLocalStorage<true>();

  constructor(private readonly store: { readonly hasBacklog: boolean }) {}

  /** Has shutdown wait until `stopWaitingFor(owner)`. Call it again after progress, and the wait gets another round. */
  waitFor(owner: object): void {
    const task = this.tasks.get(owner);
    if (task) task.progress++;
    else this.tasks.set(owner, { progress: 0, onEnd: [] });
  }

  stopWaitingFor(owner: object): void {
    this.tasks.get(owner)?.onEnd.forEach((tell) => tell());
    this.tasks.delete(owner);
  }

  addRunning(work: RunningWork): void {
    const isTraced = this.traces(work.call);
    this.running.set(work, isTraced);
    if (!isTraced) this.untraced++;
  }

  removeRunning(work: RunningWork): void {
    if (this.running.get(work) === false) this.untraced--;
    this.running.delete(work);
  }

  /** Whether the current code was called by traced work. */
  get isNested(): boolean {
    return this.nested.getStore() === true;
  }

  accepts(call: Call, isNested = this.isNested): boolean {
    if (!this.refused.has(call.origin.source)) return true;
    const mayBeNested = isDirect(call) && (isNested || this.untraced > 0);
    // Refusing these would lose work, or fail work that is half done.
    return (call.isStep || call.isLastCopy || mayBeNested) && this.mayStart(call);
  }

  /** Whether a call that has won its key may run. A step belongs to an attempt that has begun. */
  mayStart({ isStep }: Call): boolean {
    return this.stage !== 'closed' || isStep === true;
  }

  /** Runs work so that the calls which it makes are still accepted. */
  trace<T>(call: Call | undefined, work: () => T): T {
    return call && this.traces(call) ? this.nested.run(true, work) : work();
  }

  /** Runs while the app's clients are still open. `messages` is the end of the held messages. */
  async drain(messages: Promise<unknown>): Promise<void> {
    await this.round([], messages);
    this.refused.add('message');
    // Under steady traffic, there would otherwise be no end.
    if (this.tasks.size > 0) await this.round(REQUESTS);
    // Any running work may make these, so they are accepted for longest.
    if (this.tasks.size > 0) await this.round(DIRECT_CALLS);
    await this.releaseDiscarded();
  }

  /** Waits for what has started since `drain`, and then lets nothing start. */
  async close(messages: Promise<unknown>): Promise<void> {
    await this.round([...REQUESTS, ...DIRECT_CALLS], messages);
    this.stage = 'closed';
    await this.round([]);
    await this.releaseDiscarded();
    this.nested.disable();
    for (const [work] of this.running.entries()) work.stop();
  }

  private async round(refuse: Origin['source'][], alongside?: Promise<unknown>): Promise<void> {
    if (this.stage === 'open') this.stage = 'draining';
    for (const source of refuse) this.refused.add(source);
    const waited = this.tasks
      .entries()
      .map(([owner, task]) => ({ owner, task, at: task.progress }));
    const ends = waited.map(({ task }) => new Promise<void>((end) => task.onEnd.push(end)));
    const ended = Promise.all([...ends, alongside]);
    for (let extensions = 0; !(await settlesWithin(ended, SHUTDOWN_GRACE)); extensions++) {
      if (!this.store.hasBacklog || extensions === MAX_EXTENSIONS) break;
    }
    // What has made no progress in a round is hung, and is not waited for again.
    for (const { owner, task, at } of waited) {
      if (this.tasks.get(owner) === task && task.progress === at) this.stopWaitingFor(owner);
    }
  }

  private async releaseDiscarded(): Promise<void> {
    const tries = Array.from(this.discarded, (writer) => writer.tryOnce());
    await settlesWithin(Promise.all(tries), SHUTDOWN_GRACE);
  }

  /** Only a direct call can be traced, since Nest starts a handler in a context of its own. */
  private traces(call: Call): boolean {
    return this.stage === 'draining' && isDirect(call);
  }
}

export function shuttingDown(): NotSent {
  return new NotSent('The app is shutting down.');
}

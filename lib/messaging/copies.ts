import type { Call } from '../engine/call.js';

const byApp = new WeakMap<object, Map<string, Copies>>();

/** What a copy does when it can be held no longer. */
export type LastResort =
  /** For the copy that is running, which may yet fail. */
  | 'wait'
  /** Another copy has done the work. */
  | 'skip'
  /** Another attempt was last seen to have the key. */
  | 'drop'
  | 'run unprotected';

/**
 * The copies of one event that this process has at the same time, where nothing redelivers. Such an event runs
 * with no claim rather than be lost, so the store cannot keep its copies apart. This class does: a copy defers to
 * each run that the store cannot tell it of, and runs only if that has failed.
 */
export class Copies {
  private state: 'open' | 'key in use' | 'done' = 'open';
  /** Each resolves to whether the run has succeeded. */
  private currentRun?: Promise<boolean>;
  private latestUnprotectedRun?: Promise<boolean>;
  private members = 0;

  private constructor(private readonly forget: () => void) {}

  static join(app: object, { storeKey, fingerprint }: Call): Copies {
    const all = byApp.get(app) ?? new Map<string, Copies>();
    const id = `${storeKey} ${fingerprint}`;
    const copies = all.get(id) ?? new Copies(() => all.delete(id));
    byApp.set(app, all.set(id, copies));
    copies.members++;
    return copies;
  }

  leave(): void {
    if (--this.members === 0) this.forget();
  }

  /** For a copy that is about to claim the key. The store will tell it of every other run. */
  wasDoneUnprotected(): Promise<boolean> | false {
    return this.latestUnprotectedRun ?? false;
  }

  /** For a copy that could not claim the key. If it is to run, call `startRun` at once, or another may be told the same. */
  chooseLastResort(mayWait: boolean): LastResort {
    if (this.currentRun && mayWait) return 'wait';
    if (this.state === 'done') return 'skip';
    return this.state === 'key in use' ? 'drop' : 'run unprotected';
  }

  get runEnded(): Promise<unknown> | undefined {
    return this.currentRun;
  }

  get isDone(): boolean {
    return this.state === 'done';
  }

  noteKeyInUse(): void {
    if (this.state === 'open') this.state = 'key in use';
  }

  /** Returns the function to call when the run has ended. */
  startRun({ isProtected }: { isProtected: boolean }): (hasSucceeded: boolean) => void {
    let wake: (hasSucceeded: boolean) => void;
    const run = new Promise<boolean>((resolve) => (wake = resolve));
    this.currentRun = run;
    if (!isProtected) this.latestUnprotectedRun = run;
    return (hasSucceeded) => {
      if (this.state !== 'done') this.state = hasSucceeded ? 'done' : 'open';
      if (this.currentRun === run) this.currentRun = undefined;
      wake(hasSucceeded);
    };
  }
}

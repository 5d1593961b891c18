import type { Call } from '../engine/call.js';

const byApp = new WeakMap<object, Map<string, Copies>>();

/** The copies of one event that this process has at the same time. While the store is down, they know only of each other. */
export class Copies {
  /** It is `taken` if an attempt was last known to have the key. */
  state: 'open' | 'taken' | 'done' = 'open';
  /** Set while one of them runs. */
  running?: Promise<boolean>;
  /** Whether the latest run that had no claim succeeds. The store will know nothing of it. */
  unprotectedRun?: Promise<boolean>;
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

  noteTaken(): void {
    if (this.state === 'open') this.state = 'taken';
  }

  /** Gives the function to call when the run has ended. */
  startRun(isProtected: boolean): (hasSucceeded: boolean) => void {
    let wake: (hasSucceeded: boolean) => void;
    const run = (this.running = new Promise<boolean>((resolve) => (wake = resolve)));
    if (!isProtected) this.unprotectedRun = run;
    return (hasSucceeded) => {
      if (this.state !== 'done') this.state = hasSucceeded ? 'done' : 'open';
      if (this.running === run) this.running = undefined;
      wake(hasSucceeded);
    };
  }
}

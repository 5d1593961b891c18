import { settlesWithin } from './timers.js';

/** What shutdown waits for. */
export class Tasks {
  /** Each task, with whatever waits for its end. */
  private readonly open = new Map<object, (() => void) | undefined>();

  get isBusy(): boolean {
    return this.open.size > 0;
  }

  add(task: object): void {
    if (!this.open.has(task)) this.open.set(task, undefined);
  }

  delete(task: object): void {
    this.open.get(task)?.();
    this.open.delete(task);
  }

  /** Waits for the tasks that are open now. Those that outlast `limit` are not waited for again. */
  async wait(limit: number): Promise<void> {
    const pending = new Set(this.open.keys());
    const ends = Array.from(this.open, async ([task, earlier]) => {
      await new Promise<void>((resolve) => this.open.set(task, resolve));
      pending.delete(task);
      earlier?.();
    });
    if (await settlesWithin(Promise.all(ends), limit)) return;
    for (const task of pending) this.delete(task);
  }
}

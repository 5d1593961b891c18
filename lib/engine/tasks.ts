import { Roster, type Place } from './roster.js';
import { settlesWithin } from '../time.js';

/** One thing that shutdown waits for, while it is open. */
export class Task {
  private place?: Place<Task>;
  private waiters?: (() => void)[];

  constructor(private readonly roster: Roster<Task>) {}

  open(): this {
    this.place ??= this.roster.add(this);
    return this;
  }

  close(): void {
    if (this.place) this.roster.remove(this.place);
    this.waiters?.forEach((wake) => wake());
    this.place = this.waiters = undefined;
  }

  closed(): Promise<void> {
    return new Promise((resolve) => (this.waiters ??= []).push(resolve));
  }
}

export class Tasks {
  private readonly open = new Roster<Task>();

  get isBusy(): boolean {
    return !this.open.isEmpty;
  }

  start(): Task {
    return new Task(this.open).open();
  }

  /** Waits for the tasks that are open now. Those that outlast `limit` are not waited for again. */
  async wait(limit: number): Promise<void> {
    const pending = new Set(this.open);
    const ends = Array.from(pending, (task) => task.closed().then(() => pending.delete(task)));
    if (await settlesWithin(Promise.all(ends), limit)) return;
    for (const task of pending) task.close();
  }
}

import { Roster } from './roster.js';
import { deadline } from '../time.js';

interface Group {
  readonly expiries: Roster<() => void>;
  stopTimer?: () => void;
}

/** Deadlines of one length. Those that are set within a microtask of each other share a timer. */
export class Deadlines {
  private forming?: Group;

  constructor(private readonly timeout: number) {}

  /**
   * Gives a function that cancels the deadline, and says whether that was in time. `expire` may be
   * called in another caller's AsyncLocalStorage, so it must run none of the app's code.
   */
  set(expire: () => void): () => boolean {
    const group = (this.forming ??= this.newGroup());
    const place = group.expiries.add(expire);
    return () => {
      const isInTime = group.expiries.remove(place);
      if (group.expiries.isEmpty) group.stopTimer?.();
      return isInTime;
    };
  }

  private newGroup(): Group {
    const expiries = new Roster<() => void>();
    const group: Group = { expiries, stopTimer: undefined };
    const expireAll = (): void => expiries.removeAll().forEach((expire) => expire());
    // A microtask later, since a store in this process has answered by then and needs no timer.
    void Promise.resolve().then(() => {
      this.forming = undefined;
      if (!expiries.isEmpty) group.stopTimer = deadline(this.timeout, expireAll);
    });
    return group;
  }
}

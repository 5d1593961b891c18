// The server runs a subject's events one at a time, and may then acknowledge them. But it does not wait for the
// stream that an interceptor makes of a handler. So they line up here, where they can be kept from timing out too.
import type { Holds } from '../../engine/holds.js';
import { SHUTDOWN_GRACE } from '../../engine/shutdown.js';
import { settlesWithin } from '../../time.js';

export interface Turn {
  /** The server may never send this event again. */
  readonly isLastCopy: boolean;
  /** Milliseconds after which the server takes it back. */
  readonly ackWait: number;
  /** Tells the server that it is still in progress. */
  working(): void;
  take(): Promise<void>;
}

export class EventLine {
  isClosed = false;
  private waiting: Turn[] = [];
  private readonly runningLastCopies = new Set<Promise<void>>();
  /** One entry for each protected handler that the line stands still for. */
  private readonly held = new Set<object>();
  private holds?: Pick<Holds, 'endDuring'>;
  private runningSince = 0;
  private moving?: Promise<void>;

  add(turn: Turn): void {
    if (this.isClosed && !turn.isLastCopy) return;
    if (this.moving) this.waiting.push(turn);
    else this.moving = this.move(turn);
  }

  /** The line stands still until the function that this gives is called. */
  hold(holds: Pick<Holds, 'endDuring'>): () => void {
    const entry = {};
    this.holds = holds;
    this.held.add(entry);
    return () => void (this.held.delete(entry) && (this.runningSince = performance.now()));
  }

  /** Leaves to the server what it will send again, and finishes the rest once no more can come. */
  async close(disconnected: Promise<unknown>): Promise<void> {
    this.isClosed = true;
    this.waiting = this.waiting.filter(({ isLastCopy }) => isLastCopy);
    await Promise.allSettled([disconnected]);
    if (this.waiting.length + this.runningLastCopies.size === 0) return;
    const finished = this.finish();
    await (this.holds?.endDuring(finished) ?? finished);
  }

  /** In order while there is time, and then all at once, since to lose them would be worse. */
  private async finish(): Promise<void> {
    if (this.moving) await settlesWithin(this.moving, SHUTDOWN_GRACE / 2);
    for (const turn of this.waiting.splice(0)) void this.start(turn);
    await settlesWithin(Promise.all(this.runningLastCopies), SHUTDOWN_GRACE / 2);
  }

  private async move(first: Turn): Promise<void> {
    const sendProgress = (): void => this.waiting.forEach((turn) => turn.working());
    const progress = setInterval(sendProgress, first.ackWait / 3).unref();
    for (let turn: Turn | undefined = first; turn; turn = this.waiting.shift()) {
      // So that the wait takes nothing from its handler's time.
      if (turn !== first) turn.working();
      this.runningSince = performance.now();
      const ended = this.start(turn);
      while (!(await settlesWithin(ended, this.patience(turn))) && this.patience(turn) > 0);
    }
    clearInterval(progress);
    this.moving = undefined;
  }

  private start(turn: Turn): Promise<void> {
    const ended = turn.take().finally(() => this.runningLastCopies.delete(ended));
    if (turn.isLastCopy) this.runningLastCopies.add(ended);
    return ended;
  }

  /** A handler that outlasts `ackWait` may hang, and the server has sent its event again by then anyway. */
  private patience({ ackWait }: Turn): number {
    return ackWait - (this.held.size > 0 ? 0 : performance.now() - this.runningSince);
  }
}

// Parts of an acknowledger that keep a broker from taking back, or committing, a message that waits for its handler.
import { Sleeper } from '../time.js';
import type { Acknowledger, CallerState, DeliveryOutcome } from './message.js';

/** Calls every part's `start` and `finish`, in order. Only one part may have each of the other members. */
export function combine(...parts: Acknowledger[]): Acknowledger {
  return {
    ...(Object.assign({}, ...parts) as Acknowledger),
    start: (isInTransaction) => parts.forEach((part) => part.start?.(isInTransaction)),
    finish: (outcome) => parts.forEach((part) => part.finish?.(outcome)),
  };
}

/** Calls `act` if the message still waits after `delay` milliseconds, and again after each delay that it returns. */
export function repeatWhileWaiting(
  delay: number,
  act: () => number | void | Promise<number>,
): Acknowledger {
  const sleeper = new Sleeper();
  const repeat = async (): Promise<void> => {
    let next: number | void = delay;
    while (next && (await sleeper.sleep(next))) next = await act();
  };
  // The connection has closed, so the broker has taken the message back anyway.
  repeat().catch(() => undefined);
  return { start: () => sleeper.end(), finish: () => sleeper.end() };
}

/**
 * Kafka and JetStream settle an event once Nest has ended its handling. An interceptor's timeout ends that
 * early, while the event may still be held. So they also wait here, for each handler that has yet to start.
 */
export class PendingHandlers {
  private readonly waits: Promise<void>[] = [];

  /**
   * The handler is pending until it starts. If it is late, meaning that Nest has stopped waiting before then,
   * it is pending until it has finished.
   */
  add(
    caller: CallerState,
    onFinish?: (outcome: DeliveryOutcome, isLate: boolean) => void,
  ): Acknowledger {
    let endWait!: () => void;
    this.waits.push(new Promise((resolve) => (endWait = resolve)));
    let hasStartedInTime = false;
    return {
      start(): void {
        hasStartedInTime = !caller.hasStoppedWaiting;
        if (hasStartedInTime) endWait();
      },
      finish(outcome): void {
        onFinish?.(outcome, caller.hasStoppedWaiting && !hasStartedInTime);
        endWait();
      },
    };
  }

  wait(): Promise<unknown> {
    return Promise.all(this.waits);
  }
}

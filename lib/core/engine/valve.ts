import { isRefusal } from '../errors.js';
import { CallWindow, Overloaded } from './call-window.js';
import { StoreHealth } from './store-health.js';
import { withDeadline } from './timers.js';

/**
 * `new`: work that has not begun, which waits its turn. `running`: work that has, which goes first.
 * `renewal`: the same, for a lease. `result`: finished work, which is sent even to a store that is down.
 */
export type Lane = 'new' | 'running' | 'renewal' | 'result';

/** Decides whether and when a call goes to the store, so that a slow store gets no backlog. */
export class Valve {
  readonly health = new StoreHealth();
  private readonly window: CallWindow;

  constructor(private readonly timeout: number) {
    this.window = new CallWindow(timeout);
  }

  /** `send` is not called if the call is refused, or waits too long. */
  async pass<T>(lane: Lane, key: string, send: () => Promise<T>): Promise<T> {
    const { health, window } = this;
    if (health.isDown && lane !== 'result') {
      if (!health.startProbe()) throw storeDown();
      return this.watch(lane, key, send).finally(() => health.endProbe());
    }
    if (lane !== 'new') return this.watch(lane, key, send);

    const { answers } = health;
    const entry = window.enter();
    const ticket = typeof entry === 'number' ? entry : await entry;
    if (ticket === undefined) {
      if (health.isDown || health.answers === answers) throw storeDown();
      throw new Overloaded(`the call waited ${this.timeout} ms, unsent`);
    }
    const sentAt = performance.now();
    try {
      return await this.watch(lane, key, send);
    } finally {
      window.leave(ticket, performance.now() - sentAt);
    }
  }

  private watch<T>(lane: Lane, key: string, send: () => Promise<T>): Promise<T> {
    const { health } = this;
    const { answers } = health;
    const answer = send();
    answer.then(this.noteAnswer, (error: unknown) => {
      if (isRefusal(error)) health.noteAnswer();
      // A store that rejects only renewals has kept no result from being written.
      else if (lane !== 'renewal') health.noteFailure();
    });
    return withDeadline(answer, this.timeout, () => {
      health.noteTimeout(key, answers);
      if (health.isDown) this.window.dropWaiting();
    });
  }

  private readonly noteAnswer = (): void => this.health.noteAnswer();
}

function storeDown(): Error {
  return new Error('The store has stopped answering, so the call was not sent.');
}

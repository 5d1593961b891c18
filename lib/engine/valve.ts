import { isRefusal } from '../errors.js';
import { CallWindow, Overloaded } from './call-window.js';
import { Deadlines } from './deadlines.js';
import { StoreHealth } from './store-health.js';

/**
 * `new`: work that has not begun, which waits its turn. `running`: work that has, which goes first.
 * `renewal`: the same, for a lease. `result`: finished work, which is sent even to a store that is down.
 */
export type Lane = 'new' | 'running' | 'renewal' | 'result';

/** A store call that was sent, and may still take effect. */
export class StoreTimeout extends Error {
  constructor(timeout: number) {
    super(`The store did not answer within ${timeout} ms.`);
  }
}

/** Decides whether and when a call goes to the store, so that a slow store gets no backlog. */
export class Valve {
  readonly health = new StoreHealth();
  private readonly window: CallWindow;
  private readonly deadlines: Deadlines;

  constructor(private readonly timeout: number) {
    this.window = new CallWindow(timeout);
    this.deadlines = new Deadlines(timeout);
  }

  /** `send` is not called if the call is refused, or waits too long. */
  pass<T>(lane: Lane, key: string, send: () => Promise<T>): Promise<T> {
    if (this.health.isDown && lane !== 'result') return this.probe(lane, key, send);
    if (lane !== 'new') return this.watch(lane, key, send);
    const ticket = this.window.enter();
    return ticket === undefined ? this.waitInLine(key, send) : this.watch(lane, key, send, ticket);
  }

  private async probe<T>(lane: Lane, key: string, send: () => Promise<T>): Promise<T> {
    if (!this.health.startProbe()) throw storeDown();
    return this.watch(lane, key, send).finally(() => this.health.endProbe());
  }

  private async waitInLine<T>(key: string, send: () => Promise<T>): Promise<T> {
    const { health } = this;
    const { answers } = health;
    const ticket = await this.window.waitToEnter();
    if (ticket !== undefined) return this.watch('new', key, send, ticket);
    if (health.isDown || health.answers === answers) throw storeDown();
    throw new Overloaded(`the call waited ${this.timeout} ms, unsent`);
  }

  /** Rejects if the store has not answered in time. The call itself cannot be cancelled. */
  private watch<T>(lane: Lane, key: string, send: () => Promise<T>, ticket?: number): Promise<T> {
    const { health, window } = this;
    const { answers } = health;
    const sentAt = performance.now();
    return new Promise((resolve, reject) => {
      const leave = (): void => {
        if (ticket !== undefined) window.leave(ticket, performance.now() - sentAt);
      };
      const succeed = (answer: T): void => {
        health.noteAnswer();
        if (cancelDeadline()) leave();
        resolve(answer);
      };
      const fail = (error: Error): void => {
        if (isRefusal(error)) health.noteAnswer();
        // A store that rejects only renewals has kept no result from being written.
        else if (lane !== 'renewal') health.noteFailure();
        if (cancelDeadline()) leave();
        reject(error);
      };
      try {
        Promise.resolve(send()).then(succeed, fail);
      } catch (error) {
        leave();
        throw error;
      }
      // After `send`, so that an answer which is there already is heard before a timer is made.
      const cancelDeadline = this.deadlines.set(() => {
        health.noteTimeout(key, answers);
        if (health.isDown) window.dropWaiting();
        leave();
        reject(new StoreTimeout(this.timeout));
      });
    });
  }
}

function storeDown(): Error {
  return new Error('The store has stopped answering, so the call was not sent.');
}

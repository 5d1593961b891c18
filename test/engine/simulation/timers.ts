import { AsyncLocalStorage } from 'node:async_hooks';
import { jest } from '@jest/globals';
import { sleep } from '../../support/clock.js';

const running = new AsyncLocalStorage<Timers | undefined>();

/** Runs what belongs to no instance: the network, the database and the passing of time. */
export const outside = <T>(action: () => T) => running.run(undefined, action);

/** A pause of the simulation's own, which is not counted among an instance's timers. */
export const wait = (milliseconds) => outside(() => sleep(milliseconds));

export const never = () => new Promise<never>(() => undefined);

/** The timers that one instance has pending. All instances share one fake clock. */
export class Timers {
  readonly pending = new Set<NodeJS.Timeout>();
  /** Set while the instance is paused. A timer that falls due then fires when it wakes. */
  pause?: Promise<unknown>;

  /** Timers that `action` starts, now or later, count as these. */
  own<T>(action: () => T): T {
    return running.run(this, action);
  }

  clear() {
    for (const timer of this.pending) clearTimeout(timer);
  }
}

/** Call it after the fake clock is installed. Removing that clock undoes it. */
export function trackTimers() {
  const owners = new WeakMap<object, Timers>();
  for (const kind of ['Timeout', 'Interval']) {
    const [start, clear] = [globalThis[`set${kind}`], globalThis[`clear${kind}`]];
    const trackedStart = (callback, delay, ...args) => {
      const owner = running.getStore();
      if (!owner) return start(callback, delay, ...args);
      const fire = () => {
        if (owner.pause) return void owner.pause.then(() => owner.pending.has(timer) && fire());
        if (kind === 'Timeout') owner.pending.delete(timer);
        owner.own(() => callback(...args));
      };
      const timer = start(fire, delay);
      owner.pending.add(timer);
      owners.set(timer, owner);
      return timer;
    };
    const trackedClear = (timer) => {
      owners.get(timer)?.pending.delete(timer);
      clear(timer);
    };
    // The fake clock knows its own functions by their properties.
    globalThis[`set${kind}`] = Object.assign(trackedStart, start);
    globalThis[`clear${kind}`] = Object.assign(trackedClear, clear);
  }
}

/** The fake clock does not reach this module by itself. Call it before the library is imported. */
export function fakePromisedTimers() {
  jest.unstable_mockModule('node:timers/promises', () => ({
    ...jest.requireActual<object>('node:timers/promises'),
    setTimeout: (milliseconds, value) => sleep(milliseconds).then(() => value),
  }));
}

import { afterEach, beforeEach, jest } from '@jest/globals';

/** For every test in the file, time moves only through `pass`. */
export function useFakeClock() {
  beforeEach(() => void jest.useFakeTimers({ doNotFake: ['nextTick', 'setImmediate'] }));
  afterEach(() => void jest.useRealTimers());
}

export const pass = (milliseconds) => jest.advanceTimersByTimeAsync(milliseconds);

/** Unlike the one in node:timers/promises, it follows the fake clock. */
export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

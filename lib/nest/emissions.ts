import { lastValueFrom, toArray } from 'rxjs';
import type { StartHandler } from './handler-entry.js';
import type { CallState } from './internals/call-state.js';

/** Starts a handler, and has `@CurrentAttempt()` give it its attempt. */
export function withAttempt(start: StartHandler, state: CallState): StartHandler {
  return (execution, around) => {
    state.attempt = execution.attempt;
    return start(execution, around);
  };
}

/** All that a handler emits. It stays subscribed, whatever the interceptors above do. */
export function emissionsOf(
  start: StartHandler,
): (...given: Parameters<StartHandler>) => Promise<unknown[]> {
  return (...given) => lastValueFrom(start(...given).pipe(toArray()));
}

import { lastValueFrom, toArray } from 'rxjs';
import type { RunningAttempt } from '../core/engine/work.js';
import type { StartHandler } from './handler-entry.js';
import type { CallState } from './internals/call-state.js';

/** Starts a handler, and has `@CurrentAttempt()` give it its attempt. */
export function withAttempt(start: StartHandler, state: CallState): StartHandler {
  return (attempt) => {
    state.attempt = attempt;
    return start(attempt);
  };
}

/** All that a handler emits. It stays subscribed, whatever the interceptors above do. */
export function emissionsOf(start: StartHandler): (attempt: RunningAttempt) => Promise<unknown[]> {
  return (attempt) => lastValueFrom(start(attempt).pipe(toArray()));
}

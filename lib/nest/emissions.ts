import { lastValueFrom, toArray, type Observable } from 'rxjs';
import type { Attempt } from '../core/engine/attempt.js';
import type { CallState } from './internals/call-state.js';

/** Runs a handler with its attempt, and gives all that it emits. It stays subscribed, whatever the interceptors above do. */
export function emissionsOf(
  handler: Observable<unknown>,
  state: CallState,
): (attempt: Attempt) => Promise<unknown[]> {
  return (attempt) => {
    state.attempt = attempt;
    return lastValueFrom(handler.pipe(toArray()));
  };
}

import { setImmediate } from 'node:timers/promises';

/** Taken now, so that an app's fake timers cannot hold its requests up. */
const endOfTurn = setImmediate;

let pending: Promise<void> | undefined;

/**
 * Resolves once Node has read all the requests that have arrived. They then go through each step
 * together, while its code is in the processor's cache, and their store calls fill one batch.
 */
export function afterArrivals(): Promise<void> {
  return (pending ??= endOfTurn().then(() => (pending = undefined)));
}

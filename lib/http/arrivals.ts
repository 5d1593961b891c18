import { scheduler } from 'node:timers/promises';

let pending: Promise<void> | undefined;

/**
 * Resolves once Node has read all the requests that have arrived. They then go through each step
 * together, while its code is in the processor's cache, and their store calls fill one batch.
 */
export function afterArrivals(): Promise<void> {
  // This is `setImmediate`, in the one form that an app's fake timers leave alone.
  return (pending ??= scheduler.yield().then(() => (pending = undefined)));
}

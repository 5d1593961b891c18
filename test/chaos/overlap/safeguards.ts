import { pathToFileURL } from 'node:url';
import type { IdempotencyStore } from 'nestjs-idempotency';
import { sabotaged } from '../sabotage.js';
import type { StoreName } from './settings.js';

/** What `--without` can take from the current instances. */
export const SAFEGUARDS: Record<StoreName, string[]> = {
  redis: ['renewal', 'token-check', 'hold-back', 'clean-up'],
  postgres: ['transaction', 'clean-up'],
};

export async function without(
  safeguard: string | undefined,
  store: IdempotencyStore,
): Promise<IdempotencyStore> {
  // That one is the handler's to leave out.
  if (safeguard === 'transaction') return store;
  if (safeguard === 'clean-up') return hoarding(store);
  if (safeguard !== 'hold-back') return sabotaged(store, safeguard);

  const { HoldBack } = await import(pathToFileURL('dist/esm/core/engine/hold-back.js').href);
  HoldBack.prototype.covers = () => false;
  return store;
}

/** Keeps every claim and record for good, as a leak would. */
function hoarding(store: IdempotencyStore): IdempotencyStore {
  const complete = store.complete.bind(store);
  const hoard: unknown[] = [];
  store.complete = (...call) => {
    hoard.push(call);
    return complete(...call);
  };
  return store;
}

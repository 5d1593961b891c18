import type { IdempotencyStore } from 'nestjs-idempotency';

/** Takes a safeguard out of a store, to show that the campaign notices. */
export function sabotaged(store: IdempotencyStore, safeguard?: string): IdempotencyStore {
  const complete = store.complete.bind(store);
  if (safeguard === 'renewal') {
    store.renew = () => Promise.resolve(true);
  } else if (safeguard === 'token-check') {
    store.complete = async (key, claim, record) =>
      (await complete(key, claim, record)) ||
      store.delete(key).then(() => complete(key, claim, record));
  } else if (safeguard) {
    throw new Error('Write --without renewal or --without token-check.');
  }
  return store;
}

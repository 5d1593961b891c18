import type { IdempotencyStore } from 'nestjs-idempotency';

const CLAIM = {
  token: 'a',
  fingerprint: 'f',
  lease: 60_000,
  ttl: 60_000,
  mayTakeOver: true,
};

/** The contract passes a store that lacks these, so each store's tests say which it has. */
export const onCallMethodsOf = (store: IdempotencyStore) =>
  ['deleteIf', 'replaceRecord', 'timeLeft', 'list'].filter(
    (name) => typeof store[name] === 'function',
  );

/** Completes `count` keys, and gives them in the order of `listingOf`. */
export async function fill(store: IdempotencyStore, count: number, record = Buffer.from('done')) {
  const keys = Array.from({ length: count }, (_, index) => `:default:${index}`);
  await Promise.all(keys.map((key) => store.complete(key, CLAIM, record)));
  return keys.sort();
}

/** `afterFirstPage` disturbs the listing while it is under way. */
export async function listingOf(store: IdempotencyStore, afterFirstPage?: () => Promise<unknown>) {
  const keys = new Set<string>();
  const sizes: number[] = [];
  for await (const page of store.list!('')) {
    for (const { key } of page) keys.add(key);
    if (sizes.push(page.length) === 1) await afterFirstPage?.();
  }
  return { keys: [...keys].sort(), pages: sizes.length, largestPage: Math.max(...sizes) };
}

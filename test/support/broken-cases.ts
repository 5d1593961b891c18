import type { IdempotencyStore } from 'nestjs-idempotency';
import { storeContract } from 'nestjs-idempotency/testing';

/** Each case of the contract that fails, as `name: message`. They run at once, as the contract allows. */
export async function brokenCases(
  store: IdempotencyStore,
  peer: IdempotencyStore,
  shortTime = 300,
) {
  const cases = storeContract(() => store, { createPeer: () => peer, shortTime });
  const results = cases.map(({ name, run }) =>
    run().then(
      () => [],
      (error) => [`${name}: ${error.message}`],
    ),
  );
  return (await Promise.all(results)).flat();
}

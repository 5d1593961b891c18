import { expect, it } from '@jest/globals';
import type { Claim, IdempotencyStore } from 'nestjs-idempotency';
import { storeContract } from 'nestjs-idempotency/testing';

export const claimOf = (token: string, fields: Partial<Claim> = {}): Claim => ({
  token,
  fingerprint: '',
  lease: 60_000,
  ttl: 60_000,
  mayTakeOver: true,
  ...fields,
});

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

type Connect = () => IdempotencyStore | Promise<IdempotencyStore>;

/** Runs the contract on two stores from `connect`, and shuts them down. */
export async function contractFailures(connect: Connect) {
  const [store, peer] = [await connect(), await connect()];
  const broken = await brokenCases(store, peer);
  await Promise.all([store.onShutdown?.(), peer.onShutdown?.()]);
  return broken;
}

export const keepsTheContract = (name: string, connect: Connect) =>
  it(`${name} keeps the contract`, async () => expect(await contractFailures(connect)).toEqual([]));

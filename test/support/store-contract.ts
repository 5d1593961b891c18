import { expect, it } from '@jest/globals';
import type { Claim, IdempotencyStore } from 'nestjs-idempotency';
import { storeContract } from 'nestjs-idempotency/testing';
import { IS_ECOSYSTEM_TIER } from './tier.js';

export const claimOf = (token: string, fields: Partial<Claim> = {}): Claim => ({
  token,
  fingerprint: '',
  lease: 60_000,
  ttl: 60_000,
  mayTakeOver: true,
  ...fields,
});

/** The ecosystem tier runs beside a dozen consumer processes, which can stall a test for a second. */
const LEAST_SHORT_TIME = IS_ECOSYSTEM_TIER ? 1500 : 0;

/** Each case of the contract that fails, as `name: message`. They run at once, as the contract allows. */
export async function brokenCases(
  store: IdempotencyStore,
  peer: IdempotencyStore,
  shortTime = 500,
) {
  const cases = storeContract(() => store, {
    createPeer: () => peer,
    shortTime: Math.max(shortTime, LEAST_SHORT_TIME),
  });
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
export async function contractFailures(connect: Connect, shortTime?: number) {
  const [store, peer] = [await connect(), await connect()];
  const broken = await brokenCases(store, peer, shortTime);
  await Promise.all([store.onShutdown?.(), peer.onShutdown?.()]);
  return broken;
}

export const keepsTheContract = (name: string, connect: Connect) =>
  it(`${name} keeps the contract`, async () => expect(await contractFailures(connect)).toEqual([]));

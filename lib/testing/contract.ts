import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { newToken, type IdempotencyStore } from '../engine/store.js';
import { CASES } from './cases.js';
import { OPTIONAL_CASES } from './optional-cases.js';

/** One rule of the contract. `run` rejects if the store breaks it. */
export interface ContractCase {
  readonly name: string;
  readonly run: () => Promise<void>;
}

/** Options of `storeContract`. */
export interface ContractOptions {
  /**
   * Milliseconds of the leases and TTLs that the cases wait out. Raise it for a slow store.
   * @default 150
   */
  shortTime?: number;
  /**
   * A second store over the same data, as another process would have. Races run between the two.
   * @default the store itself
   */
  createPeer?: () => IdempotencyStore | Promise<IdempotencyStore>;
}

/**
 * The rules that every store must keep, races included, as cases for any test runner. The cases of an optional
 * method pass if the store lacks it.
 *
 * @example
 * ```ts
 * for (const { name, run } of storeContract(() => new MyStore(client))) test(name, run);
 * ```
 */
export function storeContract(
  createStore: () => IdempotencyStore | Promise<IdempotencyStore>,
  { shortTime = 150, createPeer }: ContractOptions = {},
): ContractCase[] {
  return Object.entries({ ...CASES, ...OPTIONAL_CASES }).map(([name, check]) => ({
    name,
    run: async (): Promise<void> => {
      const store = await createStore();
      await check({
        store,
        peer: (await createPeer?.()) ?? store,
        key: `contract:${randomUUID()}`,
        shortTime,
        newClaim: (fields) => ({
          token: newToken(),
          fingerprint: 'same',
          lease: 60_000,
          ttl: 60_000,
          mayTakeOver: true,
          ...fields,
        }),
        waitOut: () => sleep(shortTime * 1.25),
      });
    },
  }));
}

import type { Claim, ClaimResult, StoreEntry } from '../engine/store.js';

/** A key and the claim that acts on it. */
export interface KeyClaim {
  readonly key: string;
  readonly claim: Claim;
}

/** A key's row, as a database store has read it. */
export interface HeldKey {
  readonly token: string;
  readonly takeover: boolean;
  /** Absent once the row has expired. */
  readonly entry?: StoreEntry;
}

/** The answer that a claim gets without a write. Undefined if the claim may take the key. */
export function answerClaim(row: HeldKey | undefined, claim: Claim): ClaimResult | undefined {
  if (!row?.entry) return undefined;
  const { entry, token, takeover } = row;
  if (entry.state === 'completed') return entry;
  if (token === claim.token) return { state: 'acquired', takeover };
  const mayTakeOver =
    entry.state === 'abandoned' && claim.mayTakeOver && entry.fingerprint === claim.fingerprint;
  return mayTakeOver ? undefined : entry;
}

/** The answer for a key that the claim could take, if a transaction that may still commit did not hold it. */
export function inUse({ fingerprint }: Claim): ClaimResult {
  return { state: 'running', fingerprint };
}

/** A write that waited for the transaction could land after its rollback. The engine tries again instead. */
export class KeyLockedError extends Error {
  constructor() {
    super(
      'The key is locked by a transaction that is still open. If this goes on, look for a stuck transaction.',
    );
  }
}

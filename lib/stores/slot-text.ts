import { refuse } from '../errors.js';
import type { IdempotencyStore } from '../engine/store.js';
import { claimSlot, completeSlot, releaseSlot, renewSlot, type Change, type Slot } from './slot.js';

export type Decide<T> = (slot: Slot | undefined, now: number) => Change<T>;

const VERSION = 1;
/** Of a slot's `record`. */
export const ENCODING = 'base64';

export function slotToText(slot: Slot): string {
  return JSON.stringify({ version: VERSION, ...slot });
}

/** Takes text or its bytes. Anything but a whole slot is refused: as a miss it would run the work again. */
export function slotFromText(stored: unknown): Slot {
  try {
    const slot = JSON.parse((stored as string | Buffer).toString()) as Record<string, unknown>;
    if (slot.version === VERSION && isSlot(slot)) return slot;
  } catch {
    // Refused below.
  }
  throw refuse.unreadable('the store holds something else under it');
}

/** The methods of a store that keeps slots as text, given its way to change one in a single step. */
export function changesThrough(
  change: <T>(key: string, decide: Decide<T>) => Promise<T>,
): Pick<IdempotencyStore, 'claim' | 'renew' | 'complete' | 'release'> {
  return {
    claim: (key, claim) => change(key, (slot, now) => claimSlot(slot, claim, now, ENCODING)),
    renew: (key, claim) => change(key, (slot, now) => renewSlot(slot, claim, now)),
    complete: (key, claim, record) =>
      change(key, (slot, now) => completeSlot(slot, claim, record.toString(ENCODING), now)),
    release: (key, claim) => change(key, (slot) => releaseSlot(slot, claim)),
  };
}

function isSlot(fields: Partial<Record<keyof Slot, unknown>>): fields is Slot {
  const { token, fingerprint, takeover, leaseEnd, expiresAt, record = '' } = fields;
  return (
    [token, fingerprint, record].every((text) => typeof text === 'string') &&
    [leaseEnd, expiresAt].every((time) => typeof time === 'number') &&
    typeof takeover === 'boolean'
  );
}

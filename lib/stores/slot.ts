import { refuse } from '../errors.js';
import type {
  Claim,
  ClaimResult,
  KeyState,
  RecordChange,
  StoredKey,
  StoreEntry,
} from '../engine/store.js';
import { answerClaim } from './claim-rule.js';

/**
 * A key in a store that has no logic of its own. The functions here are the store contract:
 * each takes the slot that is there, if it has not expired, and says what replaces it.
 */
export interface Slot {
  /** Empty once a takeover has been released. */
  readonly token: string;
  readonly fingerprint: string;
  readonly takeover: boolean;
  readonly leaseEnd: number;
  readonly expiresAt: number;
  /** The record's bytes as text, once completed. */
  readonly record?: string;
}

/** `next` is the new slot, null to remove it, or absent to leave it alone. */
export interface Change<T> {
  readonly answer: T;
  readonly next?: Slot | null;
}

export function claimSlot(
  slot: Slot | undefined,
  claim: Claim,
  now: number,
  encoding: BufferEncoding,
): Change<ClaimResult> {
  const answer = answerClaim(slot && { ...slot, entry: entryOf(slot, now, encoding) }, claim);
  if (!answer) return acquire(claim, slot !== undefined, now);
  return answer.state === 'acquired' ? acquire(claim, answer.takeover, now) : { answer };
}

export function renewSlot(slot: Slot | undefined, claim: Claim, now: number): Change<boolean> {
  if (slot?.token !== claim.token) return { answer: false };
  return {
    answer: true,
    next: slot.record === undefined ? running(claim, slot.takeover, now) : undefined,
  };
}

export function completeSlot(
  slot: Slot | undefined,
  claim: Claim,
  record: string,
  now: number,
): Change<boolean> {
  if (slot && slot.token !== claim.token) return { answer: false };
  const { token, fingerprint, ttl } = claim;
  return {
    answer: true,
    next: { token, fingerprint, takeover: false, leaseEnd: 0, expiresAt: now + ttl, record },
  };
}

export function releaseSlot(slot: Slot | undefined, claim: Claim): Change<void> {
  if (slot?.token !== claim.token || slot.record !== undefined) return { answer: undefined };
  return { answer: undefined, next: slot.takeover ? { ...slot, token: '', leaseEnd: 0 } : null };
}

export function deleteSlotIf(
  slot: Slot | undefined,
  state: KeyState,
  token: string | undefined,
  now: number,
): Change<boolean> {
  const isMet = slot && stateOf(slot, now) === state && (token ?? slot.token) === slot.token;
  return isMet ? { answer: true, next: null } : { answer: false };
}

export function replaceSlotRecord(
  slot: Slot | undefined,
  old: Buffer,
  { record, token, ttl }: RecordChange,
  now: number,
  encoding: BufferEncoding,
): Change<boolean> {
  if (slot?.record !== old.toString(encoding)) return { answer: false };
  const next = {
    ...slot,
    token: token ?? slot.token,
    leaseEnd: 0,
    expiresAt: ttl === undefined ? slot.expiresAt : now + ttl,
    record: record.toString(encoding),
  };
  return { answer: true, next };
}

export function storedKeyOf(key: string, slot: Slot, now: number): StoredKey {
  return { key, state: stateOf(slot, now), timeLeft: timeLeftOf(slot, now) };
}

/** A process honours its own lease even after its clock has jumped past the slot's expiry. */
export function timeLeftOf({ expiresAt }: Slot, now: number): number {
  return Math.max(0, expiresAt - now);
}

function stateOf({ record, leaseEnd }: Slot, now: number): KeyState {
  if (record !== undefined) return 'completed';
  return now < leaseEnd ? 'running' : 'abandoned';
}

export function entryOf(
  { fingerprint, record, leaseEnd }: Slot,
  now: number,
  encoding: BufferEncoding,
): StoreEntry {
  if (record !== undefined) {
    return { state: 'completed', fingerprint, record: Buffer.from(record, encoding) };
  }
  return { state: now < leaseEnd ? 'running' : 'abandoned', fingerprint };
}

function acquire(claim: Claim, takeover: boolean, now: number): Change<ClaimResult> {
  return { answer: { state: 'acquired', takeover }, next: running(claim, takeover, now) };
}

function running({ token, fingerprint, lease, ttl }: Claim, takeover: boolean, now: number): Slot {
  return { token, fingerprint, takeover, leaseEnd: now + lease, expiresAt: now + lease + ttl };
}

/** Of the JSON text in which compare-and-set stores keep a slot. */
const TEXT_VERSION = 1;

export function slotToText(slot: Slot): string {
  return JSON.stringify({ version: TEXT_VERSION, ...slot });
}

/** Refuses anything but a whole slot: taken for a miss, it would run the work again. */
export function slotFromText(text: string): Slot {
  try {
    const slot = JSON.parse(text) as Record<string, unknown>;
    if (slot.version === TEXT_VERSION && isSlot(slot)) return slot;
  } catch {
    // Refused below.
  }
  throw refuse.unreadable('the store holds something else under it');
}

function isSlot(fields: Partial<Record<keyof Slot, unknown>>): fields is Slot {
  const { token, fingerprint, takeover, leaseEnd, expiresAt, record = '' } = fields;
  return (
    [token, fingerprint, record].every((text) => typeof text === 'string') &&
    [leaseEnd, expiresAt].every((time) => typeof time === 'number') &&
    typeof takeover === 'boolean'
  );
}

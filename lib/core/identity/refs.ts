import type { Call, Policy } from '../engine/call.js';
import { misuse, refuse } from '../errors.js';
import type { LookupOptions } from '../options/options.js';
import { keyFilterOf } from './key-filter.js';
import { MAX_STORE_KEY_LENGTH, partsOf } from './keys.js';

/** The store key, with `~` for the two characters that a URL would need escaped. */
export function refOf(storeKey: string): string {
  return storeKey.replace(/[%#]/g, '~');
}

function storeKeyIn(ref: unknown): string {
  const isShort = typeof ref === 'string' && ref.length <= MAX_STORE_KEY_LENGTH;
  return isShort ? ref.replace(/^~/, '#').replaceAll('~', '%') : '';
}

/** Taken for a key, a ref would give a wrong answer that looks like a right one. */
export function refuseStrayRef(key: unknown, { from, process }: LookupOptions): void {
  if (from !== undefined || process !== undefined || !partsOf(storeKeyIn(key))) return;
  throw misuse("This key looks like a ref. Add from: 'ref', or name its process if it is a key.");
}

/** A ref is a whole address, so a tenant, a scope or a process that comes with it is a condition. */
export function refCall(ref: unknown, policy: Policy, options: LookupOptions): Call {
  const storeKey = storeKeyIn(ref);
  const parts = partsOf(storeKey);
  if (!parts) {
    throw refuse.keyInvalid("is not a ref. Take one from list() or an event, or drop from: 'ref'");
  }
  if (!keyFilterOf(options).matches(parts)) {
    throw refuse.keyInvalid(
      'is the ref of another tenant, scope or process, or of a key too long to tell',
    );
  }
  return {
    key: parts.key ?? refOf(storeKey),
    storeKey,
    fingerprint: '',
    policy,
    origin: { source: 'service', process: parts.process || 'default' },
  };
}

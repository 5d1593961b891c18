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

/** These would address a key that nothing uses, and give a wrong answer that looks like a right one. */
export function refuseStrayLookup(
  key: unknown,
  { from, process, field, scope }: LookupOptions,
): void {
  if (from === 'header' && field !== undefined) {
    throw misuse(
      "A mutation's key is stored under its process. Name that in place of from: 'header'.",
    );
  }
  const asRef = from === undefined && scope === undefined && partsOf(storeKeyIn(key));
  if (!asRef || (process !== undefined && asRef.process && asRef.process !== process)) return;
  throw misuse(
    "This key looks like a ref. Add from: 'ref'. If it really is a key, give its scope, or scope: false.",
  );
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

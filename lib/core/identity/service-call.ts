import type { Call } from '../engine/call.js';
import { misuse } from '../errors.js';
import type { LookupOptions } from '../options/options.js';
import type { Settings } from '../options/settings.js';
import { doubtsOf, fingerprintOf, type Doubts } from './fingerprint.js';
import { HEADER_PROCESS, keyText, scopeText, storeKeyOf, subKeyOf } from './keys.js';

/** Reduces the arguments of a service method to a call. Its scope and fingerprint are values. */
export function serviceCall(
  given: unknown,
  settings: Settings,
  options: LookupOptions,
  warnOnce: (message: string) => void,
): Call {
  const { process = 'default', from, field } = options;
  const doubts = doubtsOf(process, warnOnce);
  const key = keyText(given, settings, doubts);
  const scope = scopeOf(options, doubts);
  const storeKey = storeKeyOf(scope, from === 'header' ? HEADER_PROCESS : process, key);
  return {
    key,
    storeKey: field === undefined ? storeKey : subKeyOf(storeKey, 'field', field),
    fingerprint: fingerprintOfData(options, doubts),
    policy: settings,
    origin: { source: 'service', process },
  };
}

function fingerprintOfData({ fingerprint }: LookupOptions, doubts: Doubts): string {
  if (fingerprint === true) {
    throw misuse(
      'fingerprint: true compares nothing in a service call. Give the data itself, such as the order.',
    );
  }
  return fingerprint === undefined || fingerprint === false
    ? ''
    : fingerprintOf([fingerprint], doubts);
}

function scopeOf(options: LookupOptions, doubts: Doubts): string | undefined {
  // `scope: user.id` for a user with no id must not fall into the shared namespace.
  if (!('scope' in options) || options.scope === false) return undefined;
  const scope = scopeText(options.scope, doubts);
  if (scope === undefined) {
    throw misuse('The scope names nobody. Give an id, or false for the shared namespace.');
  }
  return scope;
}

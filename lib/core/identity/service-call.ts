import type { Call, Origin } from '../engine/call.js';
import { misuse } from '../errors.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import type { LookupOptions } from '../options/options.js';
import type { Settings } from '../options/settings.js';
import { refuseCall } from '../strict.js';
import { doubtsOf, fingerprintOf, type Doubts } from './fingerprint.js';
import { HEADER_PROCESS, keyText, scopeText, storeKeyOf, subKeyOf } from './keys.js';
import { refCall } from './refs.js';
import { acceptTenant, pickTenant, type TenantRules } from './selectors.js';

/** Reduces the arguments of a service method to a call. Its tenant, scope and fingerprint are values. */
export function serviceCall(
  given: unknown,
  settings: Settings,
  options: LookupOptions,
  warnOnce: (message: string) => void,
): MaybeAsync<Call> {
  const { from, field } = options;
  if (from === 'ref') return refCall(given, settings, options);
  const origin = serviceOrigin(options);
  const { process } = origin;
  const warnOrRefuse = settings.strict && settings.enabled ? refuseCall : warnOnce;
  const doubts = doubtsOf(process, warnOrRefuse);
  const key = keyText(given, settings, doubts);
  const scope = scopeOf(options, doubts);
  const fingerprint = fingerprintOfData(options, doubts);
  return andThen(tenantOf(options, { name: process, settings, doubts, warnOrRefuse }), (tenant) => {
    const storeKey = storeKeyOf(
      { tenant, scope },
      from === 'header' ? HEADER_PROCESS : process,
      key,
    );
    return {
      key,
      storeKey: field === undefined ? storeKey : subKeyOf(storeKey, 'field', field),
      fingerprint,
      policy: settings,
      origin,
    };
  });
}

export function serviceOrigin({ process = 'default' }: Pick<LookupOptions, 'process'>): Origin {
  return { source: 'service', process };
}

function tenantOf(options: LookupOptions, rules: TenantRules): MaybeAsync<string | undefined> {
  const { tenant } = options;
  if (tenant === false) return undefined;
  const isGiven = tenant !== undefined || ('tenant' in options && !rules.settings.tenant);
  return isGiven ? acceptTenant(rules, tenant) : pickTenant(rules);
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
    throw misuse(
      'The scope names nobody: it is undefined or empty. Give an id, or false for the shared namespace.',
    );
  }
  return scope;
}

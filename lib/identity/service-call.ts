import type { Call, Origin } from '../engine/call.js';
import { misuse } from '../errors.js';
import { andThen, type MaybeAsync } from '../maybe-async.js';
import type { LookupOptions } from '../options/options.js';
import type { Settings } from '../options/settings.js';
import { contextOf, shapeFacts } from './context.js';
import { fingerprintOf } from './fingerprint.js';
import { HEADER_PROCESS, readKey, readScope, storeKeyOf, subKeyOf, type Id } from './keys.js';
import { refCall } from './refs.js';
import { acceptTenant, pickTenant, type CallerRules, type HandlerRules } from './selectors.js';

/** Reduces the arguments of a service method to a call. Its tenant, scope and fingerprint are values. */
export function serviceCall(
  given: unknown,
  settings: Settings,
  options: LookupOptions,
  log: HandlerRules['log'],
): MaybeAsync<Call> {
  const { from, field, fingerprint: compared = false } = options;
  if (from === 'ref') return refCall(given, settings, options);
  const origin = serviceOrigin(options);
  const rules = { name: origin.process, origin, settings, log };
  const key = readKey(given, settings).text;
  const scope = scopeOf(options);
  if (compared === true) {
    throw misuse(
      'fingerprint: true compares nothing in a service call. Give the data itself, such as the order.',
    );
  }
  const fingerprint = compared === false ? '' : fingerprintOf([compared]);
  const process = from === 'header' ? HEADER_PROCESS : origin.process;
  return andThen(tenantOf(options, rules), (tenant) => {
    const storeKey = storeKeyOf({ tenant, scope }, process, key);
    return {
      key,
      storeKey: field === undefined ? storeKey : subKeyOf(storeKey, 'field', field),
      fingerprint,
      context: contextOf(shapeFacts(tenant, scope)),
      policy: settings,
      origin,
    };
  });
}

export function serviceOrigin({ process = 'default' }: Pick<LookupOptions, 'process'>): Origin {
  return { source: 'service', process };
}

function tenantOf(options: LookupOptions, rules: CallerRules): MaybeAsync<Id | undefined> {
  const { tenant } = options;
  if (tenant === false) return undefined;
  const isGiven = tenant !== undefined || ('tenant' in options && !rules.settings.tenant);
  return isGiven ? acceptTenant(rules, tenant) : pickTenant(rules);
}

function scopeOf(options: LookupOptions): Id | undefined {
  // `scope: user.id` for a user with no id must not fall into the shared namespace.
  if (!('scope' in options) || options.scope === false) return undefined;
  const scope = readScope(options.scope);
  if (scope) return scope;
  throw misuse(
    'The scope names nobody: it is undefined or empty. Give an id, or false for the shared namespace.',
  );
}

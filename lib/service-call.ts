import type { Call, Origin, Policy } from './engine/call.js';
import { misuse, refuse } from './errors.js';
import { andThen, type MaybeAsync } from './maybe-async.js';
import type { LookupOptions } from './options/options.js';
import type { Settings } from './options/settings.js';
import { contextOf, shapeFacts } from './identity/context.js';
import { fingerprintOf } from './identity/fingerprint.js';
import {
  createKeyFilter,
  HEADER_PROCESS,
  parseStoreKey,
  refOf,
  storeKeyIn,
  storeKeyOf,
  subKeyOf,
} from './identity/store-key.js';
import { readKey, readScope, type Id } from './identity/keys.js';
import {
  acceptTenant,
  pickTenant,
  type CallerRules,
  type HandlerRules,
} from './identity/selectors.js';

/** Reduces the arguments of a service method to a call. Its tenant, scope and fingerprint are values. */
export function buildServiceCall(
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

/** These would address a key that nothing uses, and give a wrong answer that looks like a right one. */
export function checkLookupAddress(
  key: unknown,
  { from, process, field, scope }: LookupOptions,
): void {
  if (from === 'header' && field !== undefined) {
    throw misuse(
      "A mutation's key is stored under its process. Name that in place of from: 'header'.",
    );
  }
  const asRef = from === undefined && scope === undefined && parseStoreKey(storeKeyIn(key));
  if (!asRef || (process !== undefined && asRef.process && asRef.process !== process)) return;
  throw misuse(
    "This key looks like a ref. Add from: 'ref'. If it really is a key, give its scope, or scope: false.",
  );
}

/** A ref is a whole address, so a tenant, a scope or a process that comes with it is a condition. */
export function refCall(ref: unknown, policy: Policy, options: LookupOptions): Call {
  const storeKey = storeKeyIn(ref);
  const parts = parseStoreKey(storeKey);
  if (!parts) {
    throw refuse.keyInvalid("is not a ref. Take one from list() or an event, or drop from: 'ref'");
  }
  if (!createKeyFilter(options).matches(parts)) {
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

export const buildTestCall = buildServiceCall;

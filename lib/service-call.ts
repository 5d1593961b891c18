// The call of a method of IdempotencyService. Its tenant, scope and fingerprint are values, and not selectors.
import type { Call, Origin } from './engine/call.js';
import { misuse, refuse } from './errors.js';
import { buildCall, type Part } from './identity/build-call.js';
import { fingerprintOf } from './identity/fingerprint.js';
import { readKey, readScope, type Id } from './identity/keys.js';
import { acceptTenant, tenantPart, type CallRules } from './identity/selectors.js';
import {
  buildStoreKey,
  createKeyFilter,
  HEADER_PROCESS,
  parseStoreKey,
  refOf,
  storeKeyOfRef,
  subKeyOf,
} from './identity/store-key.js';
import type { LookupOptions } from './options/options.js';
import type { Settings } from './options/settings.js';

export async function buildServiceCall(
  givenKey: unknown,
  settings: Settings,
  options: LookupOptions,
  log: CallRules['log'],
): Promise<Call> {
  const { from, field } = options;
  if (from === 'ref') return buildRefCall(givenKey, settings, options);
  const origin = serviceOrigin(options);
  const rules = { name: origin.process, origin, settings, log };
  const key = readKey(givenKey, settings);
  const scope = readGivenScope(options);
  const fingerprint = hashGivenData(options);
  return await buildCall(rules, {
    key,
    tenant: givenTenantPart(rules, options),
    caller: { read: () => ({ scope }) },
    content: { read: () => fingerprint },
    locate: (identity) => {
      const storeKey = buildStoreKey(identity, from === 'header' ? HEADER_PROCESS : origin.process);
      return { storeKey: field === undefined ? storeKey : subKeyOf(storeKey, 'field', field) };
    },
    compare: () => ({ fingerprint }),
  });
}

export function serviceOrigin({ process = 'default' }: Pick<LookupOptions, 'process'>): Origin {
  return { source: 'service', process };
}

/** The tenant that the call names, or else the one that the module's selector gives. */
function givenTenantPart(rules: CallRules, options: LookupOptions): Part<Id | undefined> {
  const { tenant } = options;
  if (tenant === false) return { read: () => undefined };
  const isGiven = tenant !== undefined || ('tenant' in options && !rules.settings.tenant);
  return isGiven ? { read: () => acceptTenant(rules, tenant) } : tenantPart(rules);
}

function readGivenScope(options: LookupOptions): Id | undefined {
  if (!('scope' in options) || options.scope === false) return undefined;
  const scope = readScope(options.scope);
  if (scope) return scope;
  // `scope: user.id` for a user with no id must not fall into the shared namespace.
  throw misuse(
    "The scope names nobody: it is undefined or empty. Give the caller's id, or false to let all callers share their keys.",
  );
}

function hashGivenData({ fingerprint: data = false }: LookupOptions): string {
  if (data === true) {
    throw misuse(
      'fingerprint: true compares nothing in a service call. Give the data itself, such as the order.',
    );
  }
  return data === false ? '' : fingerprintOf([data]);
}

/** A ref is a whole store key already, so a tenant, a scope or a process that comes with it is only checked. */
function buildRefCall(ref: unknown, settings: Settings, options: LookupOptions): Call {
  const storeKey = storeKeyOfRef(ref);
  const parts = parseStoreKey(storeKey);
  if (!parts) {
    throw refuse.keyInvalid("is not a ref. Take one from list() or an event, or drop from: 'ref'");
  }
  if (!createKeyFilter(options).matches(parts)) {
    throw refuse.keyInvalid(
      'is the ref of another tenant, scope or process, or of a key so long that its ref does not show them',
    );
  }
  return {
    key: parts.key ?? refOf(storeKey),
    storeKey,
    fingerprint: '',
    policy: settings,
    origin: { source: 'service', process: parts.process || 'default' },
  };
}

/** Refuses two mistakes that would address a key which nothing uses, and so give a wrong answer that looks right. */
export function checkLookupAddress(
  key: unknown,
  { from, process, field, scope }: LookupOptions,
): void {
  if (from === 'header' && field !== undefined) {
    throw misuse(
      "A mutation's key is stored under its process. Pass its process and its field, and leave out from: 'header'.",
    );
  }
  const asRef = from === undefined && scope === undefined && parseStoreKey(storeKeyOfRef(key));
  if (!asRef || (process !== undefined && asRef.process && asRef.process !== process)) return;
  throw misuse(
    "This key looks like a ref. Add from: 'ref'. If it really is a key, give its scope, or scope: false.",
  );
}

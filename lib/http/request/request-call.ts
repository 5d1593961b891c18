import type { Call } from '../../core/engine/call.js';
import { HEADER_PROCESS, keyText, storeKeyOf, withoutRepeats } from '../../core/identity/keys.js';
import { acceptKey, pickTenant, select, type HandlerRules } from '../../core/identity/selectors.js';
import { andThen, type MaybeAsync } from '../../core/maybe-async.js';
import { identifyCaller, type Caller } from './caller.js';
import { fingerprintRequest } from './fingerprint.js';
import { parseHeaderKey } from './header-key.js';
import { userOf, type HttpRequest } from './request.js';
import { targetOf, type Routing } from './target.js';

/** Whether a request may have a key, or must. Any other passes through untouched. */
export function needsProtection({ settings, header }: HandlerRules, request: HttpRequest): boolean {
  if (!settings.enabled || !settings.methods.includes(request.method)) return false;
  const hasHeader = header !== undefined && request.headers[header] !== undefined;
  return hasHeader || settings.key !== undefined || settings.required;
}

/** The checked key from the header. It throws for one that is not usable. */
export function headerKeyOf(rules: HandlerRules, request: HttpRequest): string | undefined {
  const sent = rules.header && parseHeaderKey(request.headers[rules.header]);
  return sent === undefined ? undefined : keyText(sent, rules.settings, rules.doubts);
}

/** What selectors are given. */
type Inputs = readonly [request: HttpRequest, context: unknown];

/** Reduces a request to a call, or to nothing if it has no key. */
export function callOfRequest(
  rules: HandlerRules,
  inputs: Inputs,
  headerKey: string | undefined,
  routing?: () => Routing,
): MaybeAsync<Call | undefined> {
  const { settings, origin } = rules;
  const [request, context] = inputs;
  const isHeaderKey = headerKey !== undefined;
  const process = isHeaderKey ? HEADER_PROCESS : origin.process;
  const callWith = (key: string, tenant: string | undefined, caller: Caller): MaybeAsync<Call> => {
    const storeKey = storeKeyOf({ tenant, scope: caller.scope }, process, key);
    const hasScope = caller.scope !== undefined;
    const target = targetOf(request, routing?.());
    return andThen(
      fingerprintRequest(rules, inputs, target, caller, isHeaderKey),
      (fingerprint) => ({ key, storeKey, fingerprint, policy: settings, origin, hasScope }),
    );
  };

  return andThen(headerKey ?? pickKey(rules, inputs), (key) => {
    if (key === undefined) return undefined;
    const signed = { headers: request.headers, user: userOf(request) };
    return andThen(pickTenant(rules, context), (tenant) =>
      andThen(identifyCaller(rules, signed, inputs), (caller) => callWith(key, tenant, caller)),
    );
  });
}

function pickKey(rules: HandlerRules, inputs: Inputs): MaybeAsync<string | undefined> {
  const selector = rules.settings.key;
  // A proxy may repeat any header that carries a key.
  const isHeader = typeof selector === 'string' && selector.startsWith('headers.');
  return andThen(selector && select(rules, 'key', inputs), (key) =>
    acceptKey(rules, isHeader && typeof key === 'string' ? withoutRepeats(key) : key),
  );
}

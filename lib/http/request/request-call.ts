import type { Call } from '../../core/engine/call.js';
import { HEADER_PROCESS, keyText, storeKeyOf, withoutRepeats } from '../../core/identity/keys.js';
import { acceptKey, select, type HandlerRules } from '../../core/identity/selectors.js';
import type { Selector } from '../../core/options/options.js';
import { identifyCaller } from './caller.js';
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

/** Reduces a request to a call, or to nothing if it has no key. Selectors are given `inputs`. */
export function callOfRequest(
  rules: HandlerRules,
  inputs: readonly [request: HttpRequest, context?: unknown],
  headerKey: string | undefined,
  routing?: () => Routing,
): Call | Promise<Call> | undefined {
  const { settings, origin } = rules;
  const [request] = inputs;
  const key = headerKey ?? acceptKey(rules, settings.key && pickKey(settings.key, inputs));
  if (key === undefined) return undefined;

  const isHeaderKey = headerKey !== undefined;
  const caller = identifyCaller(rules, { headers: request.headers, user: userOf(request) }, inputs);
  const storeKey = storeKeyOf(caller.scope, isHeaderKey ? HEADER_PROCESS : origin.process, key);
  const callWith = (fingerprint: string): Call => ({
    key,
    storeKey,
    fingerprint,
    policy: settings,
    origin,
  });
  const target = targetOf(request, routing?.());
  const fingerprint = fingerprintRequest(rules, inputs, target, caller, isHeaderKey);
  return typeof fingerprint === 'string' ? callWith(fingerprint) : fingerprint.then(callWith);
}

/** A proxy may repeat any header that carries a key. */
function pickKey(selector: string | Selector, inputs: readonly unknown[]): unknown {
  const key = select(selector, inputs);
  const isHeader = typeof selector === 'string' && selector.startsWith('headers.');
  return isHeader && typeof key === 'string' ? withoutRepeats(key) : key;
}

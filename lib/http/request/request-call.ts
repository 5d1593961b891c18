import type { Call } from '../../core/engine/call.js';
import { HEADER_PROCESS, keyText, storeKeyOf, withoutRepeats } from '../../core/identity/keys.js';
import { acceptKey, pickTenant, select, type HandlerRules } from '../../core/identity/selectors.js';
import { andThen, isPromise, type MaybeAsync } from '../../core/maybe-async.js';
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

/** What selectors are given. */
type Inputs = readonly [request: HttpRequest, context: unknown];

export interface CallSpec {
  readonly headerKey: string | undefined;
  readonly routing?: () => Routing;
  /** What to wait for once the app's selectors have been read. */
  readonly pause?: () => Promise<void>;
}

/** Reduces a request to a call, or to nothing if it has no key. */
export async function callOfRequest(
  rules: HandlerRules,
  inputs: Inputs,
  { headerKey, routing, pause }: CallSpec,
): Promise<Call | undefined> {
  const { settings, origin } = rules;
  const [request, context] = inputs;
  // Only a promise is awaited. While this request waits, the next one's guards may change what a selector reads.
  let key = headerKey ?? pickKey(rules, inputs);
  if (isPromise(key)) key = await key;
  if (key === undefined) return undefined;
  const signed = { headers: request.headers, user: userOf(request) };
  let tenant = pickTenant(rules, context);
  if (isPromise(tenant)) tenant = await tenant;
  let caller = identifyCaller(rules, signed, inputs);
  if (isPromise(caller)) caller = await caller;

  // The query and the body are the request's own, so they can wait. What a selector picks may be shared.
  const isOwnContent = settings.fingerprint === true;
  if (isOwnContent) await pause?.();
  const isHeaderKey = headerKey !== undefined;
  const target = targetOf(request, routing?.());
  let fingerprint = fingerprintRequest(rules, inputs, target, caller, isHeaderKey);
  if (isPromise(fingerprint)) fingerprint = await fingerprint;
  if (!isOwnContent) await pause?.();

  const { scope } = caller;
  const storeKey = storeKeyOf(
    { tenant, scope },
    isHeaderKey ? HEADER_PROCESS : origin.process,
    key,
  );
  return { key, storeKey, fingerprint, policy: settings, origin, hasScope: scope !== undefined };
}

function pickKey(rules: HandlerRules, inputs: Inputs): MaybeAsync<string | undefined> {
  const selector = rules.settings.key;
  // A proxy may repeat any header that carries a key.
  const isHeader = typeof selector === 'string' && selector.startsWith('headers.');
  return andThen(selector && select(rules, 'key', inputs), (key) =>
    acceptKey(rules, isHeader && typeof key === 'string' ? withoutRepeats(key) : key),
  );
}

import type { Call } from '../../engine/call.js';
import { HEADER_PROCESS, storeKeyOf } from '../../identity/store-key.js';
import { withoutRepeats, type Key } from '../../identity/keys.js';
import {
  acceptKey,
  pickTenant,
  select,
  storeKeysOf,
  type HandlerRules,
} from '../../identity/selectors.js';
import { andThen, isPromise, type MaybeAsync } from '../../maybe-async.js';
import { comparisonOf, identifyCaller } from './caller.js';
import { keyOfDelivery } from './request-key.js';
import { comparedParts } from './fingerprint.js';
import { splitUrl, targetOf, userOf, type HttpRequest, type Routing } from './request.js';

/** What selectors are given. */
type Inputs = readonly [request: HttpRequest, context: unknown];

export interface CallSpec {
  readonly headerKey: Key | undefined;
  readonly routing?: () => Routing;
  /** What to wait for once the app's selectors have been read. */
  readonly pause?: () => Promise<void>;
}

/** Reduces a request to a call, or to nothing if it has no key. */
export async function buildRequestCall(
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
  let parts = comparedParts(rules, inputs, target, isHeaderKey);
  if (isPromise(parts)) parts = await parts;
  const routes = (): string[] =>
    [`${request.method} ${splitUrl(request).path}`, origin.route ?? []].flat();
  const comparison = comparisonOf(rules, { key, tenant, caller, parts, request, routes });
  if (!isOwnContent) await pause?.();

  const owner = { tenant, scope: caller.scope };
  const keys = isHeaderKey
    ? { storeKey: storeKeyOf(owner, HEADER_PROCESS, key.text) }
    : storeKeysOf(rules, owner, key);
  return { key: key.text, ...keys, ...comparison, policy: settings, origin };
}

function pickKey(rules: HandlerRules, inputs: Inputs): MaybeAsync<Key | undefined> {
  if (rules.webhook?.sender) return keyOfDelivery(rules, ...inputs);
  const selector = rules.settings.key;
  // A proxy may repeat any header that carries a key.
  const isHeader = typeof selector === 'string' && selector.startsWith('headers.');
  return andThen(selector && select(rules, 'key', inputs), (key) =>
    acceptKey(rules, isHeader && typeof key === 'string' ? withoutRepeats(key) : key),
  );
}

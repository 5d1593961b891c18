// The call of an HTTP request, with or without Nest.
import { isThenable } from '../../callbacks.js';
import type { Call } from '../../engine/call.js';
import { buildCall, type Address, type Identity, type Part } from '../../identity/build-call.js';
import type { Key } from '../../identity/keys.js';
import {
  refuseIfNothing,
  select,
  tenantPart,
  type HandlerRules,
} from '../../identity/selectors.js';
import { buildStoreKey, fingerprintOfRoute, HEADER_PROCESS } from '../../identity/store-key.js';
import { callerEntries, callerPart } from './caller.js';
import { readQueryAndBody } from './content.js';
import { fingerprintRequest, writeContent, type RequestContent } from './fingerprint.js';
import { acceptSelectedKey, previewWebhook, selectKey } from './request-key.js';
import { hasBody, splitUrl, userOf, type HttpRequest } from './request.js';

/** What selectors are given. */
type Inputs = readonly [request: HttpRequest, context: unknown];

/** What routes a request besides its method and path, where the app uses these. */
export interface Routing {
  readonly host?: string;
  readonly version?: string | string[];
}

export interface RequestCallOptions {
  /** From `readHeaderKey`. It comes before the `key` option. */
  readonly headerKey: Key | undefined;
  readonly routing?: () => Routing;
  /** What to wait for once the app's selectors have run. */
  readonly pause?: () => Promise<void>;
}

/** Reduces a request to a call, or to nothing if it has no key. */
export async function buildRequestCall(
  rules: HandlerRules,
  inputs: Inputs,
  { headerKey, routing, pause }: RequestCallOptions,
): Promise<Call | undefined> {
  const { settings, origin } = rules;
  const [request, context] = inputs;
  let key = headerKey;
  if (!key) {
    // Only a promise is awaited, for the reason that `buildCall` gives.
    const preview = previewWebhook(rules, request);
    const selected = selectKey(rules, preview ? await preview : request, context);
    key = acceptSelectedKey(rules, isThenable(selected) ? await selected : selected);
  }
  if (!key) return undefined;

  const target = (): string => describeTarget(request, routing?.());
  const comparesWhole = settings.fingerprint === true;
  // The query and the body are the request's own, so unlike what a selector picks, they can be read after the pause.
  const readWhole = async (): Promise<RequestContent> => {
    await pause?.();
    return writeContent([target(), ...(await readQueryAndBody(request, settings.maxRequestSize))]);
  };
  const isImported = (stored: string): boolean =>
    [`${request.method} ${splitUrl(request).path}`, origin.route].some(
      (route) => route !== undefined && stored === fingerprintOfRoute(route),
    );

  const call = await buildCall<RequestContent | undefined>(rules, {
    key,
    tenant: tenantPart(rules, context),
    caller: callerPart(rules, request.headers, userOf(request), inputs),
    // All keys from headers share one process, so for them the route always counts.
    content: comparesWhole
      ? { read: () => undefined }
      : selectedContentPart(rules, inputs, headerKey && target),
    locate: (identity) =>
      headerKey
        ? { storeKey: buildStoreKey(identity, HEADER_PROCESS) }
        : locateByProcess(rules, identity),
    compare: async (identity, selected) => {
      const content = selected ?? (await readWhole());
      const { fingerprint, accepts, entries } = fingerprintRequest(
        rules,
        identity,
        content,
        request,
      );
      return {
        fingerprint,
        accepts: (stored) => accepts(stored) || isImported(stored),
        entries: [...callerEntries(rules, identity, request), ...entries],
      };
    },
  });
  if (!comparesWhole) await pause?.();
  return call;
}

/** What the `fingerprint` option selects, which is nothing if it is `false`. */
function selectedContentPart(
  rules: HandlerRules,
  inputs: Inputs,
  target: (() => string) | undefined,
): Part<RequestContent> {
  const write = (selected: unknown): RequestContent =>
    writeContent(['picked', target?.(), selected]);
  if (rules.settings.fingerprint === false) return { read: () => write(undefined) };
  const [request] = inputs;
  return {
    select: () => select(rules, 'fingerprint', inputs),
    read: (selected) => {
      // A request with no body and no query has nothing that the selector could have missed.
      if (hasBody(request) || splitUrl(request).search.length > 1) refuseIfNothing(rules, selected);
      return write(selected);
    },
  };
}

/** The key under the handler's process, and under its former default process if it has one. */
function locateByProcess({ origin, formerProcess }: HandlerRules, identity: Identity): Address {
  return {
    storeKey: buildStoreKey(identity, origin.process),
    formerKeys: formerProcess ? [buildStoreKey(identity, formerProcess)] : undefined,
  };
}

/** What a request is routed by, as it goes into the fingerprint. */
function describeTarget(request: HttpRequest, { host = '', version }: Routing = {}): string {
  const target = `${request.method} ${host.toLowerCase()}${splitUrl(request).path}`;
  return version ? `${target} ${String(version)}` : target;
}

import type { Call } from '../../engine/call.js';
import {
  contextOf,
  credentialFact,
  hostFacts,
  otherHeadersFact,
  shapeFacts,
  tenantFacts,
  userIdFacts,
  type Fact,
} from '../../identity/context.js';
import { namesNobody, type Id, type Key } from '../../identity/keys.js';
import { fingerprintOfRoute } from '../../identity/route-name.js';
import { looksForTenant, type HandlerRules } from '../../identity/selectors.js';
import { withoutPreview } from './body-preview.js';
import type { Caller } from './caller.js';
import { fingerprintExactly } from './exact-integers.js';
import { userOf, type HttpRequest } from './request.js';

/** What is known of a request, or of a mutation in one, once its selectors have run. */
export interface Known {
  readonly key: Key;
  readonly tenant: Id | undefined;
  readonly caller: Caller;
  /** What the fingerprint is made of, besides the caller. */
  readonly parts: readonly unknown[];
  /** Missing for a mutation over a WebSocket. */
  readonly request?: HttpRequest;
  /** Where the app's sign-in leaves the user and the tenant, besides the request. */
  readonly holder?: object;
  /** The names by which `resolve` may know its route. */
  readonly routes?: () => string[];
}

/** What a request is compared by with the one that its key was first used for. */
export function comparisonOf(
  rules: HandlerRules,
  known: Known,
): Pick<Call, 'fingerprint' | 'accepts' | 'context' | 'hasScope'> {
  const { tenant, caller, parts, request, routes } = known;
  const hash = (credentials: unknown): ReturnType<typeof fingerprintExactly> =>
    fingerprintExactly(rules, [...parts, credentials], request);
  const { fingerprint, facts } = hash(caller.credentials);
  const former = caller.formerCredentials && hash(caller.formerCredentials).fingerprint;
  return {
    fingerprint,
    accepts: (stored) =>
      [fingerprint, former, ...(routes?.() ?? []).map(fingerprintOfRoute)].includes(stored),
    context: contextOf([
      ...callerFacts(rules, known),
      ...facts,
      ...shapeFacts(tenant, caller.scope),
    ]),
    hasScope: caller.scope !== undefined,
  };
}

function callerFacts(rules: HandlerRules, { key, tenant, caller, request, holder }: Known): Fact[] {
  if (rules.webhook) return [];
  if (!request) return looksForTenant(rules, tenant) ? tenantFacts(key, [], holder) : [];
  const { scope } = rules.settings;
  const headers = Object.entries(request.headers);
  const user = userOf(request);
  const isNameless = scope !== false && namesNobody(caller.scope);
  // A sign-in that runs after the claim is skipped on a replay, and any header may be what it read.
  const signedIn = (): unknown => userOf(request) ?? request.auth;
  const wasSignedIn = Boolean(signedIn());
  const isSignedInLate = (): boolean => isNameless && !wasSignedIn && Boolean(signedIn());
  const comparesAll = (): boolean => !key.isRandom || isSignedInLate();
  const facts: Fact[] = [];
  if (looksForTenant(rules, tenant)) {
    const host = request.hostname ?? request.headers.host ?? request.headers[':authority'];
    facts.push(
      ...tenantFacts(key, headers, withoutPreview(request), { user }, holder),
      ...hostFacts(host?.toString(), comparesAll),
    );
  }
  if (isNameless) {
    facts.push(
      credentialFact(headers),
      otherHeadersFact(request.headers, rules.header, comparesAll),
    );
  } else if (scope === undefined) {
    facts.push(...userIdFacts(headers));
  }
  return facts;
}

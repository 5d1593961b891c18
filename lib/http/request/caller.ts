import { misuse } from '../../errors.js';
import {
  contextOf,
  credentialFact,
  hasChangingCookie,
  hostFacts,
  lastingCookies,
  otherHeadersFact,
  shapeFacts,
  tenantFacts,
  userIdFacts,
  type Fact,
} from '../../identity/context.js';
import { canonical } from '../../identity/fingerprint.js';
import { namesNobody, readScope, type Id, type Key } from '../../identity/keys.js';
import {
  looksForTenant,
  refuseIfStrict,
  select,
  type HandlerRules,
} from '../../identity/selectors.js';
import { andThen, type MaybeAsync } from '../../maybe-async.js';
import { userOf, type HttpRequest } from './request.js';
import type { Call } from '../../engine/call.js';
import { fingerprintOfRoute } from '../../identity/store-key.js';
import { withoutPreview } from './unread-body.js';
import { fingerprintExactly } from './exact-integers.js';

const USER_ID_FIELDS = ['id', 'sub', 'userId', '_id'];
const SET_SCOPE = 'Set scope to what identifies the caller, or to false.';

/** Who is calling: a scope if one resolves, and otherwise the credentials, for the fingerprint. */
export interface Caller {
  readonly scope?: Id;
  readonly credentials?: readonly unknown[];
  /** Stored fingerprints may have these instead, with the cookies of load balancers and analytics. */
  readonly formerCredentials?: readonly unknown[];
}

type Signed = Pick<HttpRequest, 'headers' | 'user'>;

export function identifyCaller(
  rules: HandlerRules,
  request: Signed,
  inputs: readonly unknown[],
): MaybeAsync<Caller> {
  const { scope } = rules.settings;
  if (scope === false) return {};
  if (scope === undefined) return callerOf(rules, request, userIdOf(request.user));
  return andThen(select(rules, 'scope', inputs), (id) => callerOf(rules, request, readScope(id)));
}

function callerOf(rules: HandlerRules, { headers, user }: Signed, scope: Id | undefined): Caller {
  if (scope) return { scope };
  refuseIfStrict(rules, 'scope');
  const { authorization, 'x-api-key': apiKey, cookie } = headers;
  // The user counts too, since many may come with one gateway's token or with the same cookies.
  const text = user ? userText(rules, user) : undefined;
  if (authorization || apiKey || user) {
    rules.log.warnOnce(
      `No scope resolved for a caller of ${rules.name}, so its keys are tied to its credentials, and a retry ` +
        `with a refreshed token is refused. ${SET_SCOPE}`,
    );
  }
  if (authorization || apiKey) return { credentials: ['token', authorization, apiKey, text] };
  const withCookie = (sent: string | undefined): unknown[] | undefined =>
    sent || user ? ['cookie', sent, text] : undefined;
  if (!hasChangingCookie(cookie)) return { credentials: withCookie(cookie) };
  return {
    credentials: withCookie(lastingCookies(cookie).join('; ') || undefined),
    formerCredentials: withCookie(cookie),
  };
}

function userText({ name }: HandlerRules, user: unknown): string {
  try {
    return canonical(user);
  } catch {
    throw misuse(
      `No scope resolved for a caller of ${name}, and its request.user has hidden state or is not plain data. ${SET_SCOPE}`,
    );
  }
}

function userIdOf(user: unknown): Id | undefined {
  if (typeof user !== 'object' || user === null) return undefined;
  for (const field of USER_ID_FIELDS) {
    const id = readScope(Reflect.get(user, field));
    if (id) return id;
  }
  return undefined;
}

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

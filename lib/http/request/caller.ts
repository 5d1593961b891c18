import { misuse } from '../../errors.js';
import { hasChangingCookie, lastingCookies } from '../../identity/context.js';
import { canonical } from '../../identity/fingerprint.js';
import { readScope, type Id } from '../../identity/keys.js';
import { refuseIfStrict, select, type HandlerRules } from '../../identity/selectors.js';
import { andThen, type MaybeAsync } from '../../maybe-async.js';
import type { HttpRequest } from './request.js';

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

import { misuse } from '../../core/errors.js';
import { canonical, type Doubts } from '../../core/identity/fingerprint.js';
import type { HiddenState } from '../../core/identity/hidden-state.js';
import { scopeText } from '../../core/identity/keys.js';
import { select, type HandlerRules } from '../../core/identity/selectors.js';
import { andThen, type MaybeAsync } from '../../core/maybe-async.js';
import type { HttpRequest } from './request.js';

const USER_ID_FIELDS = ['id', 'sub', 'userId', '_id'];
const SET_SCOPE = 'Set scope to what identifies the caller, or to false.';

/** Who is calling: a scope if one resolves, and otherwise the credentials, for the fingerprint. */
export interface Caller {
  readonly scope?: string;
  readonly credentials?: readonly unknown[];
}

type Signed = Pick<HttpRequest, 'headers' | 'user'>;

/** So that a busy route does not build its warning for every request. */
const warnedOfCredentials = new WeakSet<HandlerRules>();
const warnedOfAnonymous = new WeakSet<HandlerRules>();

export function identifyCaller(
  rules: HandlerRules,
  request: Signed,
  inputs: readonly unknown[],
): MaybeAsync<Caller> {
  const { settings, doubts } = rules;
  if (settings.scope === false) return {};
  if (settings.scope === undefined) return callerOf(rules, request, userIdOf(request.user, doubts));
  return andThen(select(rules, 'scope', inputs), (scope) =>
    callerOf(rules, request, scopeText(scope, doubts)),
  );
}

function callerOf(rules: HandlerRules, request: Signed, scope: string | undefined): Caller {
  if (scope !== undefined) return { scope };
  if (rules.settings.strict) {
    rules.warnOrRefuse(`No scope resolved for a caller of ${rules.name}. ${SET_SCOPE}`);
  }

  const credentials = credentialsOf(rules, request);
  const warned = credentials ? warnedOfCredentials : warnedOfAnonymous;
  if (!warned.has(rules)) {
    warned.add(rules);
    warnOfNoScope(rules, credentials !== undefined);
  }
  return { credentials };
}

function warnOfNoScope({ name, warnOnce, settings }: HandlerRules, hasCredentials: boolean): void {
  if (hasCredentials) {
    warnOnce(
      `No scope resolved for a caller of ${name}, so its keys are tied to its credentials, and a retry ` +
        `with a refreshed token is refused. ${SET_SCOPE}`,
    );
  } else if (settings.scope !== undefined) {
    warnOnce(
      `The scope option of ${name} yielded nothing for a caller with no credentials. Such callers share one namespace.`,
    );
  } else if (process.env.NODE_ENV === 'production') {
    warnOnce(
      `A caller of ${name} has no request.user and no known credentials. Such callers share one ` +
        `namespace, so one who sends another's key and request gets that response. ${SET_SCOPE}`,
    );
  }
}

/** The user counts too, since many may come with one gateway's token or with the same cookies. */
function credentialsOf(rules: HandlerRules, { headers, user }: Signed): unknown[] | undefined {
  const { authorization, 'x-api-key': apiKey, cookie } = headers;
  const text = user ? userText(rules, user, Boolean(authorization || apiKey || cookie)) : undefined;
  if (authorization || apiKey) return ['token', authorization, apiKey, text];
  return cookie || user ? ['cookie', cookie, text] : undefined;
}

function userText({ name, doubts }: HandlerRules, user: unknown, hasHeaders: boolean): string {
  const hidden: HiddenState[] = [];
  let text: string;
  try {
    text = canonical(user, { hiddenState: (found) => hidden.push(found) });
  } catch {
    throw misuse(
      `No scope resolved for a caller of ${name}, and its request.user is not plain data. ${SET_SCOPE}`,
    );
  }
  // A token or a cookie usually tells callers apart, whatever the user hides.
  for (const found of hidden) {
    doubts.hiddenState(hasHeaders ? { ...found, isOpaque: false } : found);
  }
  return text;
}

function userIdOf(user: unknown, doubts: Doubts): string | undefined {
  if (typeof user !== 'object' || user === null) return undefined;
  for (const field of USER_ID_FIELDS) {
    const id = scopeText(Reflect.get(user, field), doubts);
    if (id !== undefined) return id;
  }
  return undefined;
}

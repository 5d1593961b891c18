// Who sent a request: its scope or its credentials, and the context that tells it from another sender.
import type { IncomingHttpHeaders } from 'node:http';
import { misuse } from '../../errors.js';
import type { CallerId, Identity, Part } from '../../identity/build-call.js';
import {
  credentialsEntry,
  hasChangingCookie,
  hostEntries,
  lastingCookies,
  otherHeadersEntry,
  tenantEntries,
  userIdEntry,
  type ContextEntry,
} from '../../identity/context.js';
import { canonical } from '../../identity/fingerprint.js';
import { namesNobody, readScope, type Id } from '../../identity/keys.js';
import {
  detectsTenant,
  refuseIfStrict,
  select,
  type HandlerRules,
} from '../../identity/selectors.js';
import { userOf, type HttpRequest } from './request.js';
import { withoutPreview } from './unread-body.js';

const USER_ID_FIELDS = ['id', 'sub', 'userId', '_id'];
const SET_SCOPE =
  'Set scope to what identifies the caller, or to false if all callers may share their keys.';

/** The scope is what the `scope` option selects, or by default the user's id. A caller with none is known by its credentials. */
export function callerPart(
  rules: HandlerRules,
  headers: IncomingHttpHeaders,
  user: unknown,
  inputs: readonly unknown[],
): Part<CallerId> {
  const identify = (scope: Id | undefined): CallerId =>
    scope ? { scope } : readCredentials(rules, headers, user);
  const { scope } = rules.settings;
  if (scope === false) return { read: () => ({}) };
  if (scope === undefined) return { read: () => identify(readUserId(user)) };
  return { select: () => select(rules, 'scope', inputs), read: (id) => identify(readScope(id)) };
}

function readUserId(user: unknown): Id | undefined {
  if (typeof user !== 'object' || user === null) return undefined;
  for (const field of USER_ID_FIELDS) {
    const id = readScope(Reflect.get(user, field));
    if (id) return id;
  }
  return undefined;
}

function readCredentials(
  rules: HandlerRules,
  { authorization, 'x-api-key': apiKey, cookie }: IncomingHttpHeaders,
  user: unknown,
): CallerId {
  refuseIfStrict(rules, 'scope');
  // The user counts too, since many may come with one gateway's token or with the same cookies.
  const userText = user ? writeUser(rules, user) : undefined;
  if (authorization || apiKey || user) {
    rules.log.warnOnce(
      `No id was found for a caller of ${rules.name}, so its keys are tied to its credentials, and a retry ` +
        `with a refreshed token is refused. ${SET_SCOPE}`,
    );
  }
  if (authorization || apiKey) return { credentials: ['token', authorization, apiKey, userText] };
  const withCookie = (sent: string | undefined): unknown[] | undefined =>
    sent || user ? ['cookie', sent, userText] : undefined;
  if (!hasChangingCookie(cookie)) return { credentials: withCookie(cookie) };
  return {
    credentials: withCookie(lastingCookies(cookie).join('; ') || undefined),
    formerCredentials: withCookie(cookie),
  };
}

function writeUser({ name }: HandlerRules, user: unknown): string {
  try {
    return canonical(user);
  } catch {
    throw misuse(
      `No id was found for a caller of ${name}, and its request.user cannot be compared instead, ` +
        `since it has hidden state or is not plain data. ${SET_SCOPE}`,
    );
  }
}

/**
 * The context of a request, or of a mutation. A mutation's sign-in may have left the tenant in its
 * `graphqlContext`, and one over a WebSocket has no `request`.
 */
export function callerEntries(
  rules: HandlerRules,
  { key, tenant, scope }: Identity,
  request: HttpRequest | undefined,
  graphqlContext?: object,
): ContextEntry[] {
  if (rules.webhook) return [];
  if (!request) return detectsTenant(rules, tenant) ? tenantEntries(key, [], [graphqlContext]) : [];
  const headers = Object.entries(request.headers);
  const lacksScope = rules.settings.scope !== false && namesNobody(scope);

  // Two callers never send one random key by accident, so its retry may have another host and other headers. But a
  // sign-in that runs after the claim is skipped on a replay, and any header may be what it would have checked.
  const isSignedIn = (): boolean => Boolean(userOf(request) ?? request.auth);
  const wasSignedIn = isSignedIn();
  const comparesAll = (): boolean => !key.isRandom || (lacksScope && !wasSignedIn && isSignedIn());

  const entries: ContextEntry[] = [];
  if (detectsTenant(rules, tenant)) {
    const holders = [withoutPreview(request), { user: userOf(request) }, graphqlContext];
    const host = request.hostname ?? request.headers.host ?? request.headers[':authority'];
    entries.push(
      ...tenantEntries(key, headers, holders),
      ...hostEntries(host?.toString(), comparesAll),
    );
  }
  if (lacksScope) {
    entries.push(credentialsEntry(headers), otherHeadersEntry(headers, rules.header, comparesAll));
  } else if (rules.settings.scope === undefined) {
    entries.push(userIdEntry(headers));
  }
  return entries;
}

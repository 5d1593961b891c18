import { scopeText } from '../engine/keys.js';
import { select, type Handler } from '../handlers/handler.js';
import type { HttpRequest } from './request.js';

const USER_ID_FIELDS = ['id', 'sub', 'userId', '_id'];

/** Who is calling: a scope if one resolves, and otherwise the credentials, for the fingerprint. */
export interface Caller {
  readonly scope?: string;
  readonly credentials?: readonly unknown[];
}

type Signed = Pick<HttpRequest, 'headers' | 'user'>;

const ANYONE: Caller = {};

export function identifyCaller(
  handler: Handler,
  request: Signed,
  inputs: readonly unknown[],
): Caller {
  const option = handler.settings.scope;
  if (option === false) return ANYONE;
  const scope = option === undefined ? userIdOf(request.user) : scopeText(select(option, inputs));
  if (scope !== undefined) return { scope };

  const { authorization, 'x-api-key': apiKey, cookie } = request.headers;
  if (!authorization && !apiKey && !cookie && !request.user) return ANYONE;
  handler.runtime.log.warnOnce(
    `No scope resolved for a caller of ${handler.name}, so its keys are tied to its credentials, and a retry ` +
      'with a refreshed token is refused. Set scope to what identifies the caller, or to false.',
  );
  return { credentials: credentialsOf(request) };
}

function credentialsOf({ headers, user }: Signed): unknown[] {
  const { authorization, 'x-api-key': apiKey, cookie } = headers;
  if (authorization || apiKey) return ['token', authorization, apiKey];
  // A user with no id may have signed in by other means, and have the same cookies as everyone.
  return ['cookie', cookie, user];
}

function userIdOf(user: unknown): string | undefined {
  if (typeof user !== 'object' || user === null) return undefined;
  for (const field of USER_ID_FIELDS) {
    const id = scopeText(Reflect.get(user, field));
    if (id !== undefined) return id;
  }
  return undefined;
}

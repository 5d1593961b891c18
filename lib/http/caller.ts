import { misuse } from '../engine/errors.js';
import { canonical } from '../engine/fingerprint.js';
import { scopeText } from '../engine/keys.js';
import { select, type Handler } from '../handlers/handler.js';
import type { HttpRequest } from './request.js';

const USER_ID_FIELDS = ['id', 'sub', 'userId', '_id'];
const SET_SCOPE = 'Set scope to what identifies the caller, or to false.';

/** Who is calling: a scope if one resolves, and otherwise the credentials, for the fingerprint. */
export interface Caller {
  readonly scope?: string;
  readonly credentials?: readonly unknown[];
}

type Signed = Pick<HttpRequest, 'headers' | 'user'>;

export function identifyCaller(
  handler: Handler,
  request: Signed,
  inputs: readonly unknown[],
): Caller {
  const { name, runtime, settings } = handler;
  const option = settings.scope;
  if (option === false) return {};
  const scope = option === undefined ? userIdOf(request.user) : scopeText(select(option, inputs));
  if (scope !== undefined) return { scope };

  const credentials = credentialsOf(handler, request);
  if (credentials) {
    runtime.log.warnOnce(
      `No scope resolved for a caller of ${name}, so its keys are tied to its credentials, and a retry ` +
        `with a refreshed token is refused. ${SET_SCOPE}`,
    );
  } else if (option !== undefined) {
    runtime.log.warnOnce(
      `The scope option of ${name} yielded nothing for a caller with no credentials. Such callers share one namespace.`,
    );
  }
  return { credentials };
}

/** The user counts too, since many may come with one gateway's token or with the same cookies. */
function credentialsOf({ name }: Handler, { headers, user }: Signed): unknown[] | undefined {
  const { authorization, 'x-api-key': apiKey, cookie } = headers;
  if (authorization || apiKey) return ['token', authorization, apiKey, userText(name, user)];
  return cookie || user ? ['cookie', cookie, userText(name, user)] : undefined;
}

function userText(handlerName: string, user: unknown): string | undefined {
  try {
    return user ? canonical(user) : undefined;
  } catch {
    throw misuse(
      `No scope resolved for a caller of ${handlerName}, and its request.user is not plain data. ${SET_SCOPE}`,
    );
  }
}

function userIdOf(user: unknown): string | undefined {
  if (typeof user !== 'object' || user === null) return undefined;
  for (const field of USER_ID_FIELDS) {
    const id = scopeText(Reflect.get(user, field));
    if (id !== undefined) return id;
  }
  return undefined;
}

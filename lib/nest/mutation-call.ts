import type { ExecutionContext } from '@nestjs/common';
import type { Call } from '../engine/call.js';
import { misuse } from '../errors.js';
import { readScope } from '../identity/keys.js';
import { subKeyOf } from '../identity/store-key.js';
import {
  acceptKey,
  pickFingerprint,
  pickTenant,
  select,
  storeKeysOf,
  type HandlerRules,
} from '../identity/selectors.js';
import { comparisonOf, identifyCaller, type Caller } from '../http/request/caller.js';
import { parseHeaderKey } from '../http/request/request-key.js';
import { userOf, type HttpRequest } from '../http/request/request.js';

interface Path {
  readonly prev?: Path;
  readonly key: string | number;
}

/** Apollo's context has `req`, and Mercurius's `reply`. Apps that make their own often use `request`. */
interface GraphqlContext {
  readonly req?: HttpRequest;
  readonly request?: HttpRequest;
  readonly reply?: { readonly request?: HttpRequest };
  readonly user?: unknown;
}

/** Reduces a mutation's field to a call, or to nothing if it has no key. */
export async function buildMutationCall(
  rules: HandlerRules,
  context: ExecutionContext,
): Promise<Call | undefined> {
  const { settings, origin, header } = rules;
  // Not `getArgs()`, which means something else on the GqlExecutionContext that a guard may have.
  const args = context.getArgByIndex<Record<string, unknown>>(1);
  const graphqlContext = context.getArgByIndex<GraphqlContext>(2);
  const { path, fieldName } = context.getArgByIndex<{ path: Path; fieldName: string }>(3);
  const { req, request: ownRequest, reply } = graphqlContext;
  // Over a WebSocket, `req` is something else.
  const request = [req, ownRequest, reply?.request].find((candidate) => candidate?.headers);
  const inputs = [args, context];
  const { idempotencyKey, ...otherArgs } = args;

  const argumentKey =
    settings.key === undefined ? idempotencyKey : await select(rules, 'key', inputs);
  const key = acceptKey(rules, argumentKey ?? (header && parseHeaderKey(request?.headers[header])));
  if (key === undefined) return undefined;

  const tenant = await pickTenant(rules, context);
  const user = (request && userOf(request)) ?? graphqlContext.user;
  // The module's scope is the routes' too, so it is written for a request.
  const scopeInputs = request && rules.hasModuleScope ? [request, context] : inputs;
  const caller = await (request
    ? identifyCaller(rules, { headers: request.headers, user }, scopeInputs)
    : callerWithoutRequest(rules, inputs));

  const { fingerprint: picker } = settings;
  const picked =
    typeof picker === 'boolean' ? picker && otherArgs : await pickFingerprint(rules, inputs);
  const { storeKey, formerKeys } = storeKeysOf(rules, { tenant, scope: caller.scope }, key);
  // One header serves every field of a request, so only the alias tells two of them apart.
  const field = argumentKey === undefined || argumentKey === null ? pathText(path) : fieldName;
  const [own, former] = [
    subKeyOf(storeKey, 'field', field),
    subKeyOf(formerKeys?.[0] ?? storeKey, 'field', pathText(path)),
  ];
  return {
    key: key.text,
    storeKey: own,
    formerKeys: former === own ? undefined : [former],
    ...comparisonOf(rules, {
      key,
      tenant,
      caller,
      parts: [picked],
      request,
      holder: graphqlContext,
    }),
    policy: settings,
    origin,
  };
}

async function callerWithoutRequest(rules: HandlerRules, inputs: unknown[]): Promise<Caller> {
  const { settings, name } = rules;
  if (settings.scope === false) return {};
  const scope = settings.scope && readScope(await select(rules, 'scope', inputs));
  if (scope) return { scope };
  throw misuse(
    `The GraphQL context of ${name} has no request to tell callers apart. Put req in the context, or set scope.`,
  );
}

function pathText({ prev, key }: Path): string {
  return prev ? `${pathText(prev)}.${key}` : String(key);
}

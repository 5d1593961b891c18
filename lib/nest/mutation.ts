import type { ExecutionContext } from '@nestjs/common';
import type { Observable, ObservableInput } from 'rxjs';
import type { Call } from '../core/engine/call.js';
import { isRefusal, misuse } from '../core/errors.js';
import { scopeText, storeKeyOf, subKeyOf } from '../core/identity/keys.js';
import {
  acceptKey,
  hasModuleScope,
  pickFingerprint,
  select,
  type Handler,
} from '../core/identity/selectors.js';
import { identifyCaller, type Caller } from '../http/request/caller.js';
import { fingerprintExactly } from '../http/request/exact-integers.js';
import { parseHeaderKey } from '../http/request/header-key.js';
import { userOf, type HttpRequest } from '../http/request/request.js';
import { refusals } from './internals/call-state.js';
import { runEmissions } from './message.js';
import { toGraphqlError } from './graphql-refusal.js';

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

type ResolverArguments = [
  root: unknown,
  args: Record<string, unknown>,
  context: GraphqlContext,
  info: { path: Path },
];

export async function handleMutation(
  handler: Handler,
  context: ExecutionContext,
  result: Observable<unknown>,
): Promise<ObservableInput<unknown>> {
  try {
    const call = callOfMutation(handler, context);
    return call ? (await runEmissions(handler, call, context, result)).value : result;
  } catch (error) {
    if (!isRefusal(error)) throw error;
    const exception = toGraphqlError(error);
    refusals.set(context, exception);
    throw exception;
  }
}

function callOfMutation(handler: Handler, context: ExecutionContext): Call | undefined {
  const { settings, origin, header } = handler;
  const [, args, graphqlContext, info] = context.getArgs<ResolverArguments>();
  const { req, request: ownRequest, reply } = graphqlContext;
  // Over a WebSocket, `req` is something else.
  const request = [req, ownRequest, reply?.request].find((candidate) => candidate?.headers);
  const inputs = [args, context];
  const { idempotencyKey, ...otherArgs } = args;

  const argumentKey = settings.key === undefined ? idempotencyKey : select(settings.key, inputs);
  const key = acceptKey(
    handler,
    argumentKey ?? (header && parseHeaderKey(request?.headers[header])),
  );
  if (key === undefined) return undefined;

  const user = (request && userOf(request)) ?? graphqlContext.user;
  // The module's scope is the routes' too, so it is written for a request.
  const scopeInputs = request && hasModuleScope(handler) ? [request, context] : inputs;
  const { scope, credentials } = request
    ? identifyCaller(handler, { headers: request.headers, user }, scopeInputs)
    : callerWithoutRequest(handler, inputs);
  const { fingerprint: picker } = settings;
  const picked =
    typeof picker === 'boolean' ? picker && otherArgs : pickFingerprint(handler, picker, inputs);
  return {
    key,
    storeKey: subKeyOf(storeKeyOf(scope, origin.process, key), 'field', pathText(info.path)),
    fingerprint: fingerprintExactly([picked, credentials], request, handler.doubts),
    policy: settings,
    origin,
  };
}

function callerWithoutRequest({ settings, name, doubts }: Handler, inputs: unknown[]): Caller {
  if (settings.scope === false) return {};
  const scope = settings.scope && scopeText(select(settings.scope, inputs), doubts);
  if (scope !== undefined) return { scope };
  throw misuse(
    `The GraphQL context of ${name} has no request to tell callers apart. Put req in the context, or set scope.`,
  );
}

function pathText({ prev, key }: Path): string {
  return prev ? `${pathText(prev)}.${key}` : String(key);
}

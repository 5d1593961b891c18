import type { ExecutionContext } from '@nestjs/common';
import type { ObservableInput } from 'rxjs';
import type { Call } from '../core/engine/call.js';
import type { Executor } from '../core/engine/executor.js';
import { emissionsWork } from '../core/engine/work.js';
import { isRefusal, misuse } from '../core/errors.js';
import { scopeText, storeKeyOf, subKeyOf } from '../core/identity/keys.js';
import {
  acceptKey,
  pickFingerprint,
  select,
  type HandlerRules,
} from '../core/identity/selectors.js';
import { identifyCaller, type Caller } from '../http/request/caller.js';
import { fingerprintExactly } from '../http/request/exact-integers.js';
import { parseHeaderKey } from '../http/request/header-key.js';
import { userOf, type HttpRequest } from '../http/request/request.js';
import { emissionsOf, withAttempt } from './emissions.js';
import type { StartHandler } from './handler-entry.js';
import { toGraphqlError } from './graphql-refusal.js';
import { stateOf } from './internals/call-state.js';
import { refusals } from './refusals.js';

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
  executor: Executor,
  rules: HandlerRules,
  context: ExecutionContext,
  start: StartHandler,
): Promise<ObservableInput<unknown>> {
  try {
    const { settings } = rules;
    const call = settings.enabled ? callOfMutation(rules, context) : undefined;
    const state = stateOf(context) ?? {};
    const run = withAttempt(start, state);
    const work = emissionsWork(executor.values, emissionsOf(run), { ...settings, context });
    if (!call) return run(executor.unprotectedAttempt(work));
    const { value, replayed } = await executor.perform(call, work);
    state.isReplay = replayed;
    return value;
  } catch (error) {
    if (!isRefusal(error)) throw error;
    const exception = toGraphqlError(error);
    refusals.set(context, exception);
    throw exception;
  }
}

function callOfMutation(rules: HandlerRules, context: ExecutionContext): Call | undefined {
  const { settings, origin, header } = rules;
  const [, args, graphqlContext, info] = context.getArgs<ResolverArguments>();
  const { req, request: ownRequest, reply } = graphqlContext;
  // Over a WebSocket, `req` is something else.
  const request = [req, ownRequest, reply?.request].find((candidate) => candidate?.headers);
  const inputs = [args, context];
  const { idempotencyKey, ...otherArgs } = args;

  const argumentKey = settings.key === undefined ? idempotencyKey : select(settings.key, inputs);
  const key = acceptKey(rules, argumentKey ?? (header && parseHeaderKey(request?.headers[header])));
  if (key === undefined) return undefined;

  const user = (request && userOf(request)) ?? graphqlContext.user;
  // The module's scope is the routes' too, so it is written for a request.
  const scopeInputs = request && rules.hasModuleScope ? [request, context] : inputs;
  const { scope, credentials } = request
    ? identifyCaller(rules, { headers: request.headers, user }, scopeInputs)
    : callerWithoutRequest(rules, inputs);
  const { fingerprint: picker } = settings;
  const picked =
    typeof picker === 'boolean' ? picker && otherArgs : pickFingerprint(rules, picker, inputs);
  return {
    key,
    storeKey: subKeyOf(storeKeyOf(scope, origin.process, key), 'field', pathText(info.path)),
    fingerprint: fingerprintExactly([picked, credentials], request, rules.doubts),
    policy: settings,
    origin,
  };
}

function callerWithoutRequest({ settings, name, doubts }: HandlerRules, inputs: unknown[]): Caller {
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

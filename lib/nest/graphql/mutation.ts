// One field of a GraphQL mutation: its call, and how it is run.
import type { ExecutionContext } from '@nestjs/common';
import { defer, mergeAll, type Observable, type ObservableInput } from 'rxjs';
import { isThenable } from '../../callbacks.js';
import type { Call } from '../../engine/call.js';
import type { Operation } from '../../engine/operation.js';
import { isRefusal, misuse } from '../../errors.js';
import { buildKeylessCall } from '../../follow-ups/keyless.js';
import { callerEntries, callerPart } from '../../http/request/caller.js';
import {
  fingerprintRequest,
  writeContent,
  type RequestContent,
} from '../../http/request/fingerprint.js';
import { userOf, type HttpRequest } from '../../http/request/request.js';
import { parseHeaderKey } from '../../http/request/request-key.js';
import {
  buildCall,
  type Address,
  type CallerId,
  type Identity,
  type Part,
} from '../../identity/build-call.js';
import { readScope } from '../../identity/keys.js';
import {
  acceptKey,
  refuseIfNothing,
  select,
  tenantPart,
  type HandlerRules,
} from '../../identity/selectors.js';
import { buildStoreKey, subKeyOf } from '../../identity/store-key.js';
import { toGraphqlError } from '../exceptions.js';
import type { Invocation } from '../invocation.js';
import { collectResults, type StartHandler } from '../method-entry.js';
import { dropAnswer, withAnswer } from './answer.js';

/** Where a field is in the answer. Its `key` is the alias, if it has one. */
interface FieldPath {
  readonly prev?: FieldPath;
  readonly key: string | number;
}

/** Apollo's context has `req`, and Mercurius's `reply`. Apps that make their own often use `request`. */
interface GraphqlContext {
  readonly req?: HttpRequest;
  readonly request?: HttpRequest;
  readonly reply?: { readonly request?: HttpRequest };
  readonly user?: unknown;
}

/** Runs the resolver once per key, and gives its result. */
export function handleMutation(
  invocation: Invocation,
  context: ExecutionContext,
  start: StartHandler,
): Observable<unknown> {
  return defer(() => runMutation(invocation, context, start)).pipe(mergeAll());
}

async function runMutation(
  invocation: Invocation,
  context: ExecutionContext,
  start: StartHandler,
): Promise<ObservableInput<unknown>> {
  const { handler } = invocation;
  const { name, settings, runtime } = handler;
  const operation: Operation = {
    name,
    settings,
    context,
    run: (execution) => collectResults(start(execution)),
  };
  let call: Call | undefined;
  try {
    const built = settings.enabled ? await buildMutationCall(handler, context) : undefined;
    call = invocation.applyReplayCheck(built) ?? (await buildKeylessCall(handler, context));
    if (!call) return start(runtime.engine.beginUnprotected(operation));
    // What `onReplay` returns must reach the client, so no recorded answer may take its place.
    const answered =
      settings.onReplay || call.isKeyless ? operation : withAnswer(operation, invocation, context);
    const { value, replayed } = await runtime.engine.runOnce(call, answered);
    invocation.noteReplay(replayed);
    return value;
  } catch (error) {
    dropAnswer(context);
    if (!isRefusal(error)) throw error;
    runtime.hub.refused(error, handler.origin, call);
    const exception = toGraphqlError(error);
    invocation.noteRefusal(exception);
    throw exception;
  }
}

/** Reduces a mutation's field to a call, or to nothing if it has no key. */
export async function buildMutationCall(
  rules: HandlerRules,
  context: ExecutionContext,
): Promise<Call | undefined> {
  const { settings, header } = rules;
  // Not `getArgs()`, which means something else on the GqlExecutionContext that a guard may have.
  const args = context.getArgByIndex<Record<string, unknown>>(1);
  const graphqlContext = context.getArgByIndex<GraphqlContext>(2);
  const { path, fieldName } = context.getArgByIndex<{ path: FieldPath; fieldName: string }>(3);
  const { req, request: ownRequest, reply } = graphqlContext;
  // Over a WebSocket, `req` is something else.
  const request = [req, ownRequest, reply?.request].find((candidate) => candidate?.headers);
  const inputs = [args, context];
  const { idempotencyKey, ...otherArgs } = args;

  let argumentKey = idempotencyKey;
  if (settings.key !== undefined) {
    const selected = select(rules, 'key', inputs);
    argumentKey = isThenable(selected) ? await selected : selected;
  }
  const key = acceptKey(rules, argumentKey ?? (header && parseHeaderKey(request?.headers[header])));
  if (!key) return undefined;

  const user = (request && userOf(request)) ?? graphqlContext.user;
  const alias = pathText(path);
  // One header serves every field of a request, so only the alias tells two of them apart.
  const field = argumentKey === undefined || argumentKey === null ? alias : fieldName;
  return await buildCall(rules, {
    key,
    tenant: tenantPart(rules, context),
    // The module's scope is the routes' too, so it is written for a request.
    caller: request
      ? callerPart(rules, request.headers, user, rules.hasModuleScope ? [request, context] : inputs)
      : callerPartWithoutRequest(rules, inputs),
    content: argumentsPart(rules, inputs, otherArgs),
    locate: (identity) => locateField(rules, identity, field, alias),
    compare: (identity, content) => {
      const { fingerprint, accepts, entries } = fingerprintRequest(
        rules,
        identity,
        content,
        request,
      );
      const ofCaller = callerEntries(rules, identity, request, graphqlContext);
      return { fingerprint, accepts, entries: [...ofCaller, ...entries] };
    },
  });
}

/** With no request there are no credentials to fall back on, so the scope must yield an id. */
function callerPartWithoutRequest(rules: HandlerRules, inputs: unknown[]): Part<CallerId> {
  const { settings, name } = rules;
  if (settings.scope === false) return { read: () => ({}) };
  return {
    select: () => settings.scope && select(rules, 'scope', inputs),
    read: (selected) => {
      const scope = readScope(selected);
      if (scope) return { scope };
      throw misuse(
        `The GraphQL context of ${name} has no request to tell callers apart. Put req in the context, or set scope.`,
      );
    },
  };
}

function argumentsPart(rules: HandlerRules, inputs: unknown[], args: object): Part<RequestContent> {
  const { fingerprint } = rules.settings;
  if (typeof fingerprint === 'boolean') return { read: () => writeContent([fingerprint && args]) };
  return {
    select: () => select(rules, 'fingerprint', inputs),
    read: (selected) => {
      refuseIfNothing(rules, selected);
      return writeContent([selected]);
    },
  };
}

/** A stored record may have the handler's former process, and the alias where this call has the field's name. */
function locateField(
  { origin, formerProcess }: HandlerRules,
  identity: Identity,
  field: string,
  alias: string,
): Address {
  const storeKey = subKeyOf(buildStoreKey(identity, origin.process), 'field', field);
  const former = subKeyOf(buildStoreKey(identity, formerProcess || origin.process), 'field', alias);
  return { storeKey, formerKeys: former === storeKey ? undefined : [former] };
}

function pathText({ prev, key }: FieldPath): string {
  return prev ? `${pathText(prev)}.${key}` : String(key);
}

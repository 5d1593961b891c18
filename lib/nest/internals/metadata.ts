// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
//
// Reads and writes the metadata that Nest's decorators put on classes and methods.
import { RequestMethod } from '@nestjs/common';
import type { HandlerStyle } from '../../http/outcome.js';

/** Metadata keys that Nest 10 to 12 share. Half of them belong to packages that are optional. */
export const NEST = {
  host: 'host',
  fastifyConstraints: '__fastify_route_constraints__',
  path: 'path',
  method: 'method',
  sse: '__sse__',
  interceptors: '__interceptors__',
  parameters: '__routeArguments__',
  passthrough: '__responsePassthrough__',
  pattern: 'microservices:pattern',
  patternKind: 'microservices:handler_type',
  version: '__version__',
  modulePath: '__module_path__',
  resolverName: 'graphql:resolver_name',
  resolverType: 'graphql:resolver_type',
  resolveField: 'graphql:resolve_property',
  gatewayMessage: 'websockets:message_mapping',
} as const;

const PARAMETER = { request: 0, response: 1, next: 2, payload: 3 } as const;
const EVENT_PATTERN = 2;
const GRPC_STREAM_CALL = 'pt_stream';

export type Method = (this: object, ...args: unknown[]) => unknown;
type ParameterMetadata = Record<string, { index: number }>;

/** What calls a method. Nothing in Nest calls a plain `method`. */
export type Role = 'http' | 'message' | 'graphql' | 'query' | 'gateway' | 'method';

export function metadata(key: string | symbol, target: object, property?: string): unknown {
  return property === undefined
    ? Reflect.getMetadata(key, target)
    : Reflect.getMetadata(key, target, property);
}

/** All that decorators have put on a method, and on its class, since that is where CQRS marks a handler. */
export function allMetadataOf(
  host: object,
  owner: object,
  name: string,
): [key: unknown, value: unknown][] {
  const method = Reflect.get(owner, name) as Method;
  const entries = (keys: unknown[], target: object, property?: string): [unknown, unknown][] =>
    keys.map((key) => [key, metadata(key as symbol, target, property)]);
  return [
    ...entries(Reflect.getMetadataKeys(method), method),
    ...entries(Reflect.getOwnMetadataKeys(owner, name), owner, name),
    ...entries(Reflect.getMetadataKeys(host), host),
  ];
}

export function roleOf(method: Method, isController: boolean): Role {
  if (isController && metadata(NEST.method, method) !== undefined) return 'http';
  if (isController && isMessageHandler(method)) return 'message';
  if (metadata(NEST.gatewayMessage, method)) return 'gateway';
  const resolverType = metadata(NEST.resolverType, method);
  if (resolverType === 'Mutation') return 'graphql';
  return resolverType !== undefined || metadata(NEST.resolveField, method) ? 'query' : 'method';
}

export function isMessageHandler(method: Method): boolean {
  return metadata(NEST.pattern, method) !== undefined;
}

export function isEventHandler(method: Method): boolean {
  return metadata(NEST.patternKind, method) === EVENT_PATTERN;
}

export function isGrpcStreamCall(method: Method): boolean {
  const patterns = [metadata(NEST.pattern, method)].flat() as (
    { streaming?: unknown } | undefined
  )[];
  return patterns.some((pattern) => pattern?.streaming === GRPC_STREAM_CALL);
}

export function httpMethodOf(method: Method): string {
  return RequestMethod[metadata(NEST.method, method) as RequestMethod];
}

/** `POST /orders/:id`, without the global prefix and the version. */
export function routePatternOf(controller: object, method: Method, modulePath = ''): string {
  const parts = [controller, method].map(
    (target) => [metadata(NEST.path, target)].flat()[0] as string | undefined,
  );
  const segments = [modulePath, ...parts].flatMap((part = '') => part.split('/')).filter(Boolean);
  return `${httpMethodOf(method)} /${segments.join('/')}`;
}

/** What tells a route from another with the same pattern: its version and its host, if it declares them. */
export function routeVariantOf(controller: object, method: Method): string[] {
  const declared = metadata(NEST.version, method) ?? metadata(NEST.version, controller);
  const [version] = [declared].flat();
  const [host] = [hostOf(controller, method) ?? []].flat() as (string | RegExp)[];
  return [typeof version === 'string' ? `v${version}` : [], host?.toString() ?? []].flat();
}

export function fieldNameOf(method: Method): string | undefined {
  return metadata(NEST.resolverName, method) as string | undefined;
}

export function patternsOf(method: Method): unknown {
  return metadata(NEST.pattern, method);
}

export function hostOf(controller: object, method: Method): unknown {
  const constraints = metadata(NEST.fastifyConstraints, method) as { host?: unknown } | undefined;
  return metadata(NEST.host, controller) ?? constraints?.host;
}

function parametersOf(host: object, name: string): ParameterMetadata {
  return (metadata(NEST.parameters, host, name) ?? {}) as ParameterMetadata;
}

export function takesOnlyPayload(host: object, name: string): boolean {
  return Object.keys(parametersOf(host, name)).every((key) =>
    key.startsWith(`${PARAMETER.payload}:`),
  );
}

export function styleOf(host: object, name: string): HandlerStyle {
  const kinds = Object.keys(parametersOf(host, name)).map((key) => Number(key.split(':')[0]));
  if (!kinds.includes(PARAMETER.response) && !kinds.includes(PARAMETER.next)) return 'returns';
  return metadata(NEST.passthrough, host, name) ? 'passthrough' : 'manualResponse';
}

/** Undefined if the app is built without decorator metadata. */
export function returnTypeOf(owner: object, name: string): string | undefined {
  return (metadata('design:returntype', owner, name) as { name: string } | undefined)?.name;
}

export function isEventStream(method: Method): boolean {
  return Boolean(metadata(NEST.sse, method));
}

/** Makes `wrapper` look like `original` to Nest, Swagger and stack traces. */
export function copyMethodMetadata(wrapper: Method, original: Method): Method {
  for (const key of Reflect.getOwnMetadataKeys(original)) {
    Reflect.defineMetadata(key, Reflect.getOwnMetadata(key, original), wrapper);
  }
  return Object.defineProperties(wrapper, {
    name: { value: original.name },
    length: { value: original.length },
  });
}

/** Nest runs a class's interceptors and then a method's, each in the order of its list. */
export function interceptorsOf(target: object): unknown[] {
  return (metadata(NEST.interceptors, target) ?? []) as unknown[];
}

export function setInterceptors(target: object, interceptors: unknown[]): void {
  Reflect.defineMetadata(NEST.interceptors, interceptors, target);
}

/** Far past any real parameter, so that no call by the app itself is taken for Nest's. */
const HIDDEN_INDEX = 31;
const HIDDEN_KEY = `${PARAMETER.request}:${HIDDEN_INDEX}`;

/**
 * Has Nest pass the request to a route as one more parameter, which the method's wrapper takes off. Pipes run
 * inside the innermost interceptor, so only that wrapper knows that the handler has started. This tells it
 * for which request, without the cost of an AsyncLocalStorage.
 */
export function addHiddenParameter(host: object, name: string): void {
  const hidden = { [HIDDEN_KEY]: { index: HIDDEN_INDEX, pipes: [] } };
  Reflect.defineMetadata(NEST.parameters, { ...parametersOf(host, name), ...hidden }, host, name);
}

/** A subclass that overrides the method inherits the parameter. */
export function hasHiddenParameter(host: object, name: string): boolean {
  return HIDDEN_KEY in parametersOf(host, name);
}

/** The request, if this is Nest calling a route. */
export function readHiddenRequest(args: readonly unknown[]): object | undefined {
  return args.length === HIDDEN_INDEX + 1 ? (args[HIDDEN_INDEX] as object) : undefined;
}

export function declaredParameterCount(host: object, name: string): number {
  const indexes = Object.values(parametersOf(host, name)).map(({ index }) => index);
  return Math.max(-1, ...indexes.filter((index) => index !== HIDDEN_INDEX)) + 1;
}

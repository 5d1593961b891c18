import type { INestApplication } from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';
import { SwaggerModule, type OpenAPIObject } from '@nestjs/swagger';
import { durationInWords } from '../core/options/duration.js';
import type { Class } from '../core/engine/values.js';
import { membersOf, methodOf, type Member } from './discovery/declarations.js';
import type { Handler } from '../core/identity/selectors.js';
import { metadata, NEST, roleOf } from './internals/metadata.js';
import { HandlerRegistry } from './discovery/registry.js';
import { REFUSAL_STATUS } from '../http/response/problem.js';
import { isCacheable } from '../http/outcome.js';

type Operation = NonNullable<OpenAPIObject['paths'][string]['post']>;
type Response = Exclude<Operation['responses'][string], { $ref: string } | undefined>;

const OPERATION_METADATA = 'swagger/apiOperation';
const PROBLEM_MEDIA_TYPE = 'application/problem+json';
const PROBLEM = 'IdempotencyProblem';
/** All that decides where a route appears in a document, if it does. */
const ROUTING_METADATA = [
  NEST.path,
  NEST.method,
  '__version__',
  'swagger/apiExcludeController',
  'swagger/apiExcludeEndpoint',
  'swagger/apiWebhook',
];

/** One place in a document where a controller's method appears. */
interface Route {
  readonly path: string;
  readonly method: string;
  /** Its own, or Swagger's default. */
  readonly operationId: string | undefined;
  /** Undefined if the route is not protected. */
  readonly handler: Handler | undefined;
}

/** Adds the key header, the retention time, the replay header and the refusals to each protected operation. */
export function documentIdempotency(app: INestApplication, document: OpenAPIObject): OpenAPIObject {
  const routes = routesOf(app, document);
  for (const [path, item] of Object.entries(document.paths)) {
    for (const [method, operation] of Object.entries(item) as [string, Operation][]) {
      // Hosts, header versions and `include` let routes share a path. Swagger shows the last.
      const here = routes.filter((route) => route.path === path && route.method === method);
      const shown = here.filter(({ operationId }) => operationId === operation.operationId);
      const handler = (shown.at(-1) ?? here.at(-1))?.handler;
      if (handler?.settings.methods.includes(method.toUpperCase())) describe(operation, handler);
    }
  }

  const text = { type: 'string' };
  const code = { type: 'string', enum: Object.keys(REFUSAL_STATUS) };
  const properties = { type: text, title: text, status: { type: 'integer' }, detail: text, code };
  ((document.components ??= {}).schemas ??= {})[PROBLEM] = {
    type: 'object',
    required: Object.keys(properties),
    properties,
  };
  return document;
}

/**
 * A document does not say which handler is behind an operation, and prefixes, versions and custom
 * ids rule out a guess. So Swagger is asked where it puts each route, with the prefix and without.
 */
function routesOf(app: INestApplication, { openapi, info }: OpenAPIObject): Route[] {
  const handlers = app.get(HandlerRegistry).handlers.filter(({ settings }) => settings.enabled);
  const modules = app.get(ModulesContainer);
  const members = [...modules.values()].flatMap((module) =>
    [...module.controllers.values()]
      .flatMap(({ metatype }) => membersOf(metatype as Class))
      .filter((member) => roleOf(methodOf(member), true) === 'http')
      .map((member) => ({ module, member })),
  );

  return [true, false].flatMap((ignoreGlobalPrefix) =>
    members.flatMap(({ module, member }) => {
      const handler = handlers.find(
        (other) => other.member.host === member.host && other.member.name === member.name,
      );
      const alone = withOneController(app, modules, module, standInFor(member));
      const { paths } = SwaggerModule.createDocument(
        alone,
        { openapi, info },
        { ignoreGlobalPrefix },
      );
      return Object.entries(paths).flatMap(([path, item]) =>
        (Object.entries(item) as [string, Operation][]).map(([method, { operationId }]) => ({
          path,
          method,
          operationId,
          handler,
        })),
      );
    }),
  );
}

/**
 * A controller with the same route and nothing else. The real one has schemas, which may convert
 * only under the options that the app gave to `createDocument`, and we do not have those.
 */
function standInFor(member: Member): Class {
  const method = methodOf(member);
  const standInMethod = Object.defineProperty(() => undefined, 'name', { value: method.name });
  const standIn = Object.defineProperty(class {}, 'name', { value: member.host.name });
  Object.defineProperty(standIn.prototype, member.name, { value: standInMethod });
  for (const key of ROUTING_METADATA) {
    Reflect.defineMetadata(key, metadata(key, member.host), standIn);
    Reflect.defineMetadata(key, metadata(key, method), standInMethod);
  }
  const { operationId } = (metadata(OPERATION_METADATA, method) ?? {}) as Partial<Operation>;
  if (operationId) Reflect.defineMetadata(OPERATION_METADATA, { operationId }, standInMethod);
  return standIn;
}

/** A view of the app in which Swagger finds one module, and in it one controller. */
function withOneController(
  app: INestApplication,
  { applicationId }: ModulesContainer,
  module: object,
  metatype: Class,
): INestApplication {
  const wrapper = { metatype, instance: Object.create(metatype.prototype as object) as object };
  const only = overlay(module, { controllers: new Map([[metatype, wrapper]]) });
  const modules = Object.assign(new Map([['', only]]), { applicationId });
  const container = Reflect.get(app, 'container') as object;
  return overlay(app, { container: overlay(container, { getModules: () => modules }) });
}

/** Reads as `base` with `fields` replaced, and leaves `base` as it is. */
function overlay<T extends object>(base: T, fields: object): T {
  return Object.create(base, Object.getOwnPropertyDescriptors(fields)) as T;
}

function describe(operation: Operation, handler: Handler): void {
  const { header, required, key, keyMaxLength, ttl } = handler.settings;
  const retention = `A retry within ${durationInWords(ttl)} gets the first response, and has no further effect.`;
  if (header === false) {
    if (!operation.description?.includes(retention)) {
      operation.description = [operation.description, retention].filter(Boolean).join('\n\n');
    }
  } else {
    const isOther = (parameter: object): boolean =>
      !(
        'in' in parameter &&
        parameter.in === 'header' &&
        'name' in parameter &&
        String(parameter.name).toLowerCase() === handler.header
      );
    operation.parameters = [
      ...(operation.parameters ?? []).filter(isOther),
      // No example, since API tools would send the same one every time.
      {
        name: header,
        in: 'header',
        required: required && key === undefined,
        description: `A new, unique value for each operation, such as a UUID, repeated on its retries. ${retention}`,
        schema: {
          type: 'string',
          minLength: 1,
          ...(keyMaxLength > 0 && { maxLength: keyMaxLength }),
        },
      },
    ];
  }

  // Copied, since other operations may share these objects.
  const responses = (operation.responses = { ...operation.responses });
  for (const [status, response] of Object.entries(responses)) {
    if (!response || '$ref' in response || !isReplayed(handler, status, response)) continue;
    const replayed = {
      description: 'Present on a replay.',
      schema: { type: 'string', enum: ['true'] },
    };
    const headers = { ...response.headers, [handler.snapshot.replayHeader]: replayed };
    responses[status] = { ...response, headers };
  }
  for (const [status, description] of refusalsOf(handler)) {
    const response = responses[status] ?? {};
    if (!('$ref' in response)) responses[status] = withRefusal(response, status, description);
  }
}

/** `status` is a number, a range such as `2XX`, or `default`, which `cacheable` cannot judge. */
function isReplayed(handler: Handler, status: string, { content = {} }: Response): boolean {
  const code = Number(status.replace(/X/g, '0'));
  const isRefusal = Object.keys(content).join() === PROBLEM_MEDIA_TYPE;
  return !isRefusal && !Number.isNaN(code) && isCacheable(handler, code);
}

function refusalsOf({ settings }: Handler): [status: number, description: string][] {
  return [
    [400, `The idempotency key is ${settings.required ? 'missing or ' : ''}not valid.`],
    [409, 'The first request with this idempotency key is still running.'],
    [410, 'The idempotency key was used, but the result is not available.'],
    [413, 'The request is too large to be compared with its retries.'],
    [422, 'The idempotency key was used for a different request.'],
    [500, 'The record under the idempotency key cannot be read.'],
    [503, 'The idempotency store is unavailable. Nothing was done.'],
  ];
}

function withRefusal(response: Partial<Response>, status: number, refusal: string): Response {
  const own = response.description ?? '';
  const problem = { schema: { $ref: `#/components/schemas/${PROBLEM}` } };
  const wait = { description: 'Seconds to wait before a retry.', schema: { type: 'integer' } };
  return {
    ...response,
    description: own.includes(refusal) ? own : `${own}\n\n${refusal}`.trim(),
    content: { [PROBLEM_MEDIA_TYPE]: problem, ...response.content },
    ...((status === 409 || status === 503) && {
      headers: { 'Retry-After': wait, ...response.headers },
    }),
  };
}

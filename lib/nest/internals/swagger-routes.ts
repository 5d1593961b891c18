// Checked against @nestjs/swagger 12.1 on Nest 12.7.
import type { INestApplication } from '@nestjs/common';
import { ModulesContainer } from '@nestjs/core';
import { SwaggerModule, type OpenAPIObject } from '@nestjs/swagger';
import type { Class } from '../../codecs/codec.js';
import { listMembers, methodOf, type Member } from '../discovery/declarations.js';
import { metadata, NEST, roleOf } from './metadata.js';

export type ApiOperation = NonNullable<OpenAPIObject['paths'][string]['post']>;

const OPERATION_METADATA = 'swagger/apiOperation';
/** All that decides where a route appears in a document, if it does. */
const ROUTING_METADATA = [
  NEST.path,
  NEST.method,
  NEST.version,
  'swagger/apiExcludeController',
  'swagger/apiExcludeEndpoint',
  'swagger/apiWebhook',
];

/** One place in a document where a controller's method appears. */
interface DocumentedRoute {
  readonly path: string;
  readonly method: string;
  /** Its own, or Swagger's default. */
  readonly operationId: string | undefined;
  readonly member: Member;
}

/**
 * A document does not say which handler is behind an operation, and prefixes, versions and custom
 * ids rule out a guess. So Swagger is asked where it puts each route, with the prefix and without.
 */
export function locateRoutes(
  app: INestApplication,
  { openapi, info }: OpenAPIObject,
): DocumentedRoute[] {
  const modules = app.get(ModulesContainer);
  const members = [...modules.values()].flatMap((module) =>
    [...module.controllers.values()]
      .flatMap(({ metatype }) => listMembers(metatype as Class))
      .filter((member) => roleOf(methodOf(member), true) === 'http')
      .map((member) => ({ module, member })),
  );

  return [true, false].flatMap((ignoreGlobalPrefix) =>
    members.flatMap(({ module, member }) => {
      const alone = withOneController(app, modules, module, createStandIn(member));
      const { paths } = SwaggerModule.createDocument(
        alone,
        { openapi, info },
        { ignoreGlobalPrefix },
      );
      return Object.entries(paths).flatMap(([path, item]) =>
        (Object.entries(item) as [string, ApiOperation][]).map(([method, { operationId }]) => ({
          path,
          method,
          operationId,
          member,
        })),
      );
    }),
  );
}

/**
 * A controller with the same route and nothing else. The real one has schemas, which may convert
 * only under the options that the app gave to `createDocument`, and we do not have those.
 */
function createStandIn(member: Member): Class {
  const method = methodOf(member);
  const standInMethod = Object.defineProperty(() => undefined, 'name', { value: method.name });
  const standIn = Object.defineProperty(class {}, 'name', { value: member.host.name });
  Object.defineProperty(standIn.prototype, member.name, { value: standInMethod });
  for (const key of ROUTING_METADATA) {
    Reflect.defineMetadata(key, metadata(key, member.host), standIn);
    Reflect.defineMetadata(key, metadata(key, method), standInMethod);
  }
  const { operationId } = (metadata(OPERATION_METADATA, method) ?? {}) as Partial<ApiOperation>;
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

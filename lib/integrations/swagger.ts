import type { INestApplication } from '@nestjs/common';
import { SwaggerModule, type OpenAPIObject } from '@nestjs/swagger';
import { durationInWords } from '../config/duration.js';
import { methodOf } from '../handlers/declarations.js';
import type { Handler } from '../handlers/handler.js';
import { HandlerRegistry } from '../handlers/registry.js';
import { REFUSAL_STATUS } from '../http/problem.js';

type Operation = NonNullable<OpenAPIObject['paths'][string]['post']>;
type Response = Exclude<Operation['responses'][string], { $ref: string } | undefined>;

const OPERATION_METADATA = 'swagger/apiOperation';
const PROBLEM_MEDIA_TYPE = 'application/problem+json';
const PROBLEM = 'IdempotencyProblem';

/** Adds the key header, the retention time, the replay header and the refusals to each protected operation. */
export function documentIdempotency(app: INestApplication, document: OpenAPIObject): OpenAPIObject {
  const routes = app
    .get(HandlerRegistry)
    .handlers.filter(({ origin, settings }) => origin.source === 'http' && settings.enabled);
  const markers = markedPaths(app, document, routes);

  for (const [path, item] of Object.entries(document.paths)) {
    for (const [method, operation] of Object.entries(item) as [string, Operation][]) {
      const marker = (markers[path] as Record<string, Operation | undefined> | undefined)?.[method];
      const handler = routes.find(
        ({ name }, index) =>
          marker?.operationId?.startsWith(name) && marker.summary?.split(' ').includes(`#${index}`),
      );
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
 * ids rule out a guess. So Swagger builds a second one, in which each protected method is marked.
 */
function markedPaths(
  app: INestApplication,
  document: OpenAPIObject,
  routes: Handler[],
): OpenAPIObject['paths'] {
  const methods = routes.map(({ member }) => methodOf(member));
  const originals = methods.map((method): unknown =>
    Reflect.getOwnMetadata(OPERATION_METADATA, method),
  );
  for (const method of methods) {
    // Subclasses share an inherited method, and the operation's id tells them apart.
    const summary = methods
      .flatMap((other, index) => (other === method ? `#${index}` : []))
      .join(' ');
    Reflect.defineMetadata(OPERATION_METADATA, { summary }, method);
  }
  try {
    const build = (ignoreGlobalPrefix: boolean): OpenAPIObject['paths'] =>
      SwaggerModule.createDocument(
        app,
        { openapi: document.openapi, info: document.info },
        {
          ignoreGlobalPrefix,
          operationIdFactory: (controller, method) => `${controller}.${method}`,
        },
      ).paths;
    return { ...build(true), ...build(false) };
  } finally {
    methods.forEach((method, index) =>
      Reflect.defineMetadata(OPERATION_METADATA, originals[index], method),
    );
  }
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

  for (const [status, response] of Object.entries(operation.responses)) {
    if (
      !response ||
      '$ref' in response ||
      !handler.settings.cacheable(parseInt(status.replace(/X/g, '0')))
    ) {
      continue;
    }
    if (Object.keys(response.content ?? {}).join() === PROBLEM_MEDIA_TYPE) continue;
    const replayed = {
      description: 'Present on a replay.',
      schema: { type: 'string', enum: ['true'] },
    };
    response.headers = { ...response.headers, [handler.snapshot.replayHeader]: replayed };
  }
  for (const [status, description] of refusalsOf(handler)) {
    const response = (operation.responses[status] ??= { description });
    if (!('$ref' in response)) addRefusal(response, status, description);
  }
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

function addRefusal(response: Response, status: number, description: string): void {
  if (!response.description.includes(description)) {
    response.description = `${response.description}\n\n${description}`.trim();
  }
  response.content = {
    [PROBLEM_MEDIA_TYPE]: { schema: { $ref: `#/components/schemas/${PROBLEM}` } },
    ...response.content,
  };
  if (status !== 409 && status !== 503) return;
  response.headers = {
    'Retry-After': { description: 'Seconds to wait before a retry.', schema: { type: 'integer' } },
    ...response.headers,
  };
}

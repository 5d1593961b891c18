import type { INestApplication } from '@nestjs/common';
import { type OpenAPIObject } from '@nestjs/swagger';
import { CODE_HEADER, REFUSAL_STATUS } from '../http/response/problem.js';
import { isPlainObject } from '../identity/fingerprint.js';
import { checkFields, is, rule } from '../options/check.js';
import { durationInWords } from '../options/duration.js';
import type { Handler } from './discovery/handler.js';
import { HandlerRegistry } from './discovery/registry.js';
import { locateRoutes, type ApiOperation } from './internals/swagger-routes.js';

type Response = Exclude<ApiOperation['responses'][string], { $ref: string } | undefined>;

const PROBLEM_MEDIA_TYPE = 'application/problem+json';
const PROBLEM = 'IdempotencyProblem';

const RULES = {
  errorSchema: rule(isPlainObject, 'Write a schema, such as { $ref: getSchemaPath(ApiError) }.'),
  errorMediaType: is.matching(/^\S+\/\S/, "Write a media type, such as 'application/json'."),
};

/** Options of `documentIdempotency`, for an app whose exception filter gives refusals a shape of its own. */
export interface DocumentOptions {
  /**
   * The schema of the app's errors, such as `{ $ref: getSchemaPath(ApiError) }`.
   * @default the schema of an RFC 9457 problem
   */
  errorSchema?: NonNullable<NonNullable<OpenAPIObject['components']>['schemas']>[string];
  /**
   * The content type of the app's errors.
   * @default 'application/json' with an `errorSchema`, and otherwise 'application/problem+json'
   */
  errorMediaType?: string;
}

/** How a refusal is sent, as the `content` of a response. */
type Content = NonNullable<Response['content']>;

/**
 * Adds the key header, the retention time, the replay header and the refusals to each protected operation.
 * If two handlers share a path and a method, and the document has its own `operationIdFactory`, the
 * handler that was registered last is described.
 *
 * @example
 * ```ts
 * const document = SwaggerModule.createDocument(app, config);
 * SwaggerModule.setup('docs', app, documentIdempotency(app, document));
 * ```
 */
export function documentIdempotency(
  app: INestApplication,
  document: OpenAPIObject,
  options: DocumentOptions = {},
): OpenAPIObject {
  checkFields(RULES, options, { parent: 'documentIdempotency' });
  const { errorSchema, errorMediaType } = options;
  const refusal: Content = {
    [errorMediaType ?? (errorSchema ? 'application/json' : PROBLEM_MEDIA_TYPE)]: {
      schema: errorSchema ?? addProblemSchema(document),
    },
  };
  const routes = locateRoutes(app, document);
  const handlers = app.get(HandlerRegistry).handlers.filter(({ settings }) => settings.enabled);
  for (const [path, item] of Object.entries(document.paths)) {
    for (const [method, operation] of Object.entries(item) as [string, ApiOperation][]) {
      // Hosts, header versions and `include` let routes share a path. Swagger shows the last.
      const here = routes.filter((route) => route.path === path && route.method === method);
      const shown = here.filter(({ operationId }) => operationId === operation.operationId);
      const { host, name } = (shown.at(-1) ?? here.at(-1))?.member ?? {};
      const handler = handlers.find(({ member }) => member.host === host && member.name === name);
      if (handler?.settings.methods.includes(method.toUpperCase())) {
        documentOperation(operation, handler, refusal);
      }
    }
  }
  return document;
}

function addProblemSchema(document: OpenAPIObject): { $ref: string } {
  const text = { type: 'string' };
  const code = { type: 'string', enum: Object.keys(REFUSAL_STATUS) };
  const properties = {
    type: text,
    title: text,
    status: { type: 'integer' },
    detail: text,
    code,
    retryable: { type: 'boolean' },
  };
  ((document.components ??= {}).schemas ??= {})[PROBLEM] = {
    type: 'object',
    required: Object.keys(properties),
    properties,
  };
  return { $ref: `#/components/schemas/${PROBLEM}` };
}

function documentOperation(operation: ApiOperation, handler: Handler, refusal: Content): void {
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
  if (handler.webhook) responses[200] ??= { description: 'The event has been handled before.' };
  for (const [status, response] of Object.entries(responses)) {
    if (!response || '$ref' in response || !isReplayed(handler, status, response)) continue;
    const replayed = {
      description: 'Present on a replay.',
      schema: { type: 'string', enum: ['true'] },
    };
    const headers = { ...response.headers, [handler.snapshot.replayHeader]: replayed };
    responses[status] = { ...response, headers };
  }
  for (const [status, description] of listRefusals(handler)) {
    const response = responses[status] ?? {};
    if (!('$ref' in response)) {
      responses[status] = withRefusal(response, status, description, refusal);
    }
  }
}

/** `status` is a number, a range such as `2XX`, or `default`, which `cacheable` cannot judge. */
function isReplayed(handler: Handler, status: string, { description }: Response): boolean {
  const code = Number(status.replace(/X/g, '0'));
  // An earlier call may have added it.
  const isRefusal = listRefusals(handler).some(([, refusal]) => refusal === description);
  return !isRefusal && !Number.isNaN(code) && handler.route?.cacheable(code) === true;
}

function listRefusals({
  settings,
  webhook,
  route,
}: Handler): [status: number, description: string][] {
  const statuses = route?.refusalStatuses ?? REFUSAL_STATUS;
  return [
    [
      statuses.IDEMPOTENCY_KEY_INVALID,
      `The idempotency key is ${settings.required ? 'missing or ' : ''}not valid.`,
    ],
    [
      statuses.IDEMPOTENCY_KEY_IN_USE,
      'The first request with this idempotency key is still running.',
    ],
    [
      statuses.IDEMPOTENCY_OUTCOME_UNKNOWN,
      webhook
        ? 'An earlier delivery may or may not have taken effect.'
        : 'The idempotency key was used, but the result is not available.',
    ],
    [
      statuses.IDEMPOTENCY_REQUEST_TOO_LARGE,
      'The request is too large to be compared with its retries.',
    ],
    [statuses.IDEMPOTENCY_KEY_REUSED, 'The idempotency key was used for a different request.'],
    [
      statuses.IDEMPOTENCY_RECORD_UNREADABLE,
      'The record under the idempotency key cannot be read.',
    ],
    [
      statuses.IDEMPOTENCY_STORE_UNAVAILABLE,
      'The idempotency store is unavailable. Retry with the same key.',
    ],
  ];
}

function withRefusal(
  response: Partial<Response>,
  status: number,
  refusal: string,
  content: Content,
): Response {
  const own = response.description ?? '';
  const wait = { description: 'Seconds to wait before a retry.', schema: { type: 'integer' } };
  const code = {
    description: 'Present if the request was refused over its idempotency key. Says why.',
    schema: { type: 'string' },
  };
  return {
    ...response,
    description: own.includes(refusal) ? own : `${own}\n\n${refusal}`.trim(),
    content: { ...content, ...response.content },
    headers: {
      [CODE_HEADER]: code,
      ...((status === 409 || status === 503) && { 'Retry-After': wait }),
      ...response.headers,
    },
  };
}

import { expect, it } from '@jest/globals';
import { Body, Controller, Get, Module, Post, Version, VersioningType } from '@nestjs/common';
import { RouterModule } from '@nestjs/core';
import {
  ApiExcludeController,
  ApiExcludeEndpoint,
  ApiOperation,
  ApiProperty,
  ApiResponse,
  DocumentBuilder,
  SwaggerModule,
} from '@nestjs/swagger';
import { Idempotent } from 'nestjs-idempotency';
import { documentIdempotency } from 'nestjs-idempotency/swagger';
import { z } from 'zod';
import { ApiError, publishWithOwnErrors } from '../../docs/snippets/http.js';
import { ADAPTERS, startApp } from '../support/apps.js';

class Base {
  @Post()
  @ApiOperation({ operationId: 'custom', summary: 'Creates' })
  @ApiResponse({ status: 201 })
  @ApiResponse({ status: 409, description: 'Sold out.' })
  create() {}
  @Get() list() {}
}

@Controller('orders')
@Idempotent({ required: true, ttl: '90m' })
class Orders extends Base {
  @Post('hook') @Idempotent({ header: false, key: 'body.id' }) hook() {}
}

@Controller('admin/orders')
class Unprotected extends Base {}

it.each([false, true])(
  'documents each protected operation and no other (ignoreGlobalPrefix: %s)',
  async (ignoreGlobalPrefix) => {
    const { app } = await startApp('Express', {
      controllers: [Orders, Unprotected],
      setUp: (nest) => nest.setGlobalPrefix('api'),
    });
    const create = () =>
      SwaggerModule.createDocument(app, new DocumentBuilder().build(), {
        ignoreGlobalPrefix,
        operationIdFactory: (_, method) => method,
      });
    const before = create();
    const document = documentIdempotency(app, create());
    const prefix = ignoreGlobalPrefix ? '' : '/api';
    const { post, get } = document.paths[`${prefix}/orders`];

    expect(post?.parameters).toEqual([
      {
        name: 'Idempotency-Key',
        in: 'header',
        required: true,
        description: expect.stringContaining('1 hour 30 minutes'),
        schema: { type: 'string', minLength: 1, maxLength: 255 },
      },
    ]);
    expect(Object.keys(post!.responses)).toEqual([
      '201',
      '400',
      '409',
      '410',
      '413',
      '422',
      '500',
      '503',
    ]);
    expect(post?.responses).toMatchObject({
      201: { headers: { 'Idempotency-Replayed': {} } },
      409: {
        description: expect.stringMatching(/^Sold out\.\n\n.*still running/),
        headers: { 'Retry-After': {}, 'Idempotency-Error-Code': {} },
        content: { 'application/problem+json': {} },
      },
    });
    expect(document.paths[`${prefix}/orders/hook`].post).toMatchObject({
      parameters: [],
      description: expect.stringContaining('1 hour 30 minutes'),
    });
    expect(JSON.stringify(document)).not.toMatch(/"(example|examples|default)"/);

    expect({ get, adminPath: document.paths[`${prefix}/admin/orders`] }).toEqual({
      get: before.paths[`${prefix}/orders`].get,
      adminPath: before.paths[`${prefix}/admin/orders`],
    });
    expect(create()).toEqual(before);
    expect(documentIdempotency(app, JSON.parse(JSON.stringify(document)))).toEqual(document);
  },
);

/** The operations that name the key header, as `method path`. */
function documented(document) {
  return Object.entries<object>(document.paths).flatMap(([path, item]) =>
    Object.entries(item)
      .filter(([, { parameters }]) => parameters?.some(({ name }) => name === 'Idempotency-Key'))
      .map(([method]) => `${method} ${path}`),
  );
}

async function documentOf(spec, options = {}, config = new DocumentBuilder()) {
  const { app } = await startApp(spec.adapter ?? 'Express', spec);
  return { app, document: SwaggerModule.createDocument(app, config.build(), options) };
}

function moduleOf(...controllers) {
  @Module({ controllers })
  class Feature {}
  return Feature;
}

@Controller('payments')
class Payments {
  @Post() @Idempotent() pay() {}
}

it.each(ADAPTERS)('documents a Zod date that the app converts itself, on %s', async (adapter) => {
  const booking = z.object({ at: z.date() });
  @Controller('bookings')
  class Bookings {
    @Post()
    @Idempotent()
    @ApiResponse({ status: 201, standardSchema: booking })
    book(@Body({ schema: booking }) body) {
      return body;
    }
  }
  const standardSchemaConverter = (schema) => ({
    schema: z.toJSONSchema(schema, { target: 'openapi-3.0', unrepresentable: 'any' }),
  });
  const { app, document } = await documentOf(
    { adapter, controllers: [Bookings] },
    { standardSchemaConverter },
  );
  expect(documented(documentIdempotency(app, document))).toEqual(['post /bookings']);
  expect(document.paths['/bookings'].post?.requestBody).toMatchObject({
    content: { 'application/json': { schema: { required: ['at'] } } },
  });
});

it('does not read the models of a module that the document leaves out', async () => {
  class Circular {
    @ApiProperty({ type: () => undefined as never }) parent;
  }
  @Controller('internal')
  class Internal {
    @Post() @Idempotent() @ApiResponse({ status: 201, type: Circular }) create() {}
  }
  const included = moduleOf(Payments);
  const { app, document } = await documentOf(
    { imports: [included, moduleOf(Internal)] },
    { include: [included] },
  );
  expect(() => SwaggerModule.createDocument(app, new DocumentBuilder().build())).toThrow();
  expect(documented(documentIdempotency(app, document))).toEqual(['post /payments']);
});

it('describes the handler that the document shows, where two share a path', async () => {
  @Controller({ path: 'payments', host: 'admin.example.com' })
  class AdminPayments {
    @Post() pay() {}
  }
  const imports = [moduleOf(Payments), moduleOf(AdminPayments)];
  const { app } = await startApp('Express', { imports });
  const [shop, admin, both] = [[imports[0]], [imports[1]], imports].map((include) => {
    const document = SwaggerModule.createDocument(app, new DocumentBuilder().build(), { include });
    return documented(documentIdempotency(app, document));
  });
  expect({ shop, admin, both }).toEqual({ shop: ['post /payments'], admin: [], both: [] });
});

it('follows module paths, versions and exclusions, before the app has started', async () => {
  @Controller({ path: 'refunds', version: '1' })
  class Refunds {
    @Post() @Idempotent() create() {}
    @Post() @ApiExcludeEndpoint() hidden() {}
    @Post(['a', ':id']) @Version('2') @Idempotent() amend() {}
  }
  @Controller({ path: 'refunds', version: '1' })
  @ApiExcludeController()
  class Hidden {
    @Post() create() {}
  }
  const module = moduleOf(Refunds, Hidden);
  let document;
  await startApp('Express', {
    imports: [module, RouterModule.register([{ path: 'shop', module }])],
    setUp(app) {
      app.enableVersioning({ type: VersioningType.URI });
      const options = { deepScanRoutes: true, operationIdFactory: (_, method) => method };
      document = SwaggerModule.createDocument(app, new DocumentBuilder().build(), options);
      documentIdempotency(app, document);
    },
  });
  expect(documented(document)).toEqual([
    'post /v1/shop/refunds',
    'post /v2/shop/refunds/a',
    'post /v2/shop/refunds/{id}',
  ]);
});

it.each([undefined, ''])('fills in a global response whose description is %p', async (text) => {
  const config = new DocumentBuilder().addGlobalResponse({ status: 500 });
  const { app, document } = await documentOf({ controllers: [Payments] }, {}, config);
  Object.assign(document.paths['/payments'].post!.responses[500]!, { description: text });
  expect(documentIdempotency(app, document).paths['/payments'].post?.responses[500]).toMatchObject({
    description: 'The record under the idempotency key cannot be read.',
  });
});

it('changes no response that a protected operation shares with another', async () => {
  const { app, document } = await documentOf({ controllers: [Payments, Unprotected] });
  const responses = { 201: { description: 'Done.' }, 500: { description: 'Failed.' } };
  const before = JSON.stringify(responses);
  for (const { post } of Object.values(document.paths)) post!.responses = responses;
  const { paths } = documentIdempotency(app, document);
  expect(JSON.stringify(paths['/admin/orders'].post?.responses)).toBe(before);
  expect(paths['/payments'].post?.responses[201]).toHaveProperty('headers');
});

it("accepts a path's own fields, and an operation with no responses", async () => {
  const { app, document } = await documentOf({ controllers: [Payments] });
  const own = { summary: 'Payments', parameters: [{ name: 'X-Tenant', in: 'header' as const }] };
  document.paths['/payments'] = { ...own, post: {} as never };
  expect(documentIdempotency(app, document).paths['/payments']).toEqual({
    ...own,
    post: { parameters: [expect.anything()], responses: expect.anything() },
  });
});

it('lets the default decide where cacheable throws, as a request does', async () => {
  const cacheable = (status) => {
    throw new Error(`No rule for ${status}.`);
  };
  const config = new DocumentBuilder().addGlobalResponse({ status: 'default' }, { status: 502 });
  const spec = { controllers: [Payments], module: { cacheable } };
  const { app, document } = await documentOf(spec, {}, config);
  document.paths['/payments'].post!.responses['2XX'] = { description: 'Paid.' };
  const { responses } = documentIdempotency(app, document).paths['/payments'].post!;
  const replayed = Object.keys(responses).filter((status) =>
    JSON.stringify(responses[status]).includes('Idempotency-Replayed'),
  );
  expect(replayed.filter((status) => status !== '201')).toEqual(['2XX']);
});

it("describes refusals with the app's own error schema", async () => {
  const { app } = await startApp('Express', { controllers: [Orders] });
  const document = publishWithOwnErrors(app, new DocumentBuilder().build());
  expect({
    refusal: document.paths['/orders'].post?.responses[422],
    schemas: Object.keys(document.components?.schemas ?? {}),
  }).toEqual({
    refusal: {
      description: expect.stringContaining('different request'),
      headers: { 'Idempotency-Error-Code': expect.anything() },
      content: { 'application/json': { schema: { $ref: '#/components/schemas/ApiError' } } },
    },
    schemas: ['ApiError'],
  });
  expect(() => documentIdempotency(app, document, { errorSchema: ApiError as never })).toThrow(
    'getSchemaPath',
  );
});

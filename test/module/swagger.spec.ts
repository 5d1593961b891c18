import { expect, it } from '@jest/globals';
import { Controller, Get, Post } from '@nestjs/common';
import { ApiOperation, ApiResponse, DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { Idempotent } from 'nestjs-idempotency';
import { documentIdempotency } from 'nestjs-idempotency/swagger';
import { startApp } from '../support/apps.js';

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
        headers: { 'Retry-After': {} },
        content: { 'application/problem+json': {} },
      },
    });
    expect(document.paths[`${prefix}/orders/hook`].post).toMatchObject({
      parameters: [],
      description: expect.stringContaining('1 hour 30 minutes'),
    });
    expect(JSON.stringify(document)).not.toMatch(/"(example|examples|default)"/);

    expect([get, document.paths[`${prefix}/admin/orders`]]).toEqual([
      before.paths[`${prefix}/orders`].get,
      before.paths[`${prefix}/admin/orders`],
    ]);
    expect(create()).toEqual(before);
    expect(documentIdempotency(app, JSON.parse(JSON.stringify(document)))).toEqual(document);
  },
);

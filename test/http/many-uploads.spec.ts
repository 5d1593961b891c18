import multipart from '@fastify/multipart';
import { expect, it } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import * as express from '@nestjs/platform-express';
import * as fastify from '@nestjs/platform-fastify/multipart';
import { expectRefusal, startRoute, type RouteSpec } from '../support/apps.js';
import { files } from '../support/forms.js';

const limits = { parts: Infinity, files: Infinity };
const bodyLimit = 10_000_000;

it.each<[string, 'Express' | 'Fastify', RouteSpec]>([
  ['that nothing has parsed', 'Express', { options: { maxRequestSize: bodyLimit } }],
  [
    'from Multer',
    'Express',
    { decorators: [UseInterceptors(express.AnyFilesInterceptor({ limits }))] },
  ],
  [
    "from Nest's interceptor for Fastify",
    'Fastify',
    { decorators: [UseInterceptors(fastify.AnyFilesInterceptor({ limits }))] },
  ],
  [
    'attached to the body',
    'Fastify',
    { onFastify: (app) => app.register(multipart, { attachFieldsToBody: true, limits }) },
  ],
])('a form %s is refused if it has more than 5,000 files', async (_name, adapter, spec) => {
  const app = await startRoute(adapter, () => 'ran', spec);
  const refused = await app.send(files(5001));
  expectRefusal(refused, 413, 'REQUEST_TOO_LARGE');
  const { text } = await app.send(files(5000));
  expect({ detail: refused.json.detail, text, runs: app.runs }).toEqual({
    detail: 'The request has a form with more than 5000 parts.',
    text: 'ran',
    runs: 1,
  });
});

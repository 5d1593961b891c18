import multipart from '@fastify/multipart';
import { beforeAll, describe, expect, it } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import * as express from '@nestjs/platform-express';
import * as fastify from '@nestjs/platform-fastify/multipart';
import { expectRefusal, expectReplay, startRoute, type RouteSpec } from '../support/apps.js';
import { send } from '../support/client.js';
import { formOf, type Part } from '../support/forms.js';
import { freePort, scratchFolder, startServer } from '../support/servers/process.js';

const files = (length: number, last = 'last') =>
  formOf(Array.from({ length }, (_, at): Part => ['f', at === length - 1 ? last : `${at}`, 'a']));

describe('an app with 64 file descriptors to spare', () => {
  let port: number;

  beforeAll(async () => {
    port = await freePort();
    const script = 'ulimit -n 1024 && exec "$0" build/test/programs/uploads.js';
    const env = { PORT: String(port), FOLDER: scratchFolder(), SPARE_FILES: '64' };
    await startServer('sh', port, ['-c', script, process.execPath], { env });
  });

  it('compares a request with 1,500 files on disk', async () => {
    const first = await send(port, files(1500));
    expect(first.json).toEqual({ run: 1 });
    expectReplay(first, await send(port, files(1500)));
    expectRefusal(await send(port, files(1500, 'other')), 422, 'KEY_REUSED');
  });

  it('compares the files of 30 requests at once', async () => {
    const answers = await Promise.all(
      Array.from({ length: 30 }, (_, at) => send(port, { ...files(40), key: `many-${at}` })),
    );
    expect(answers.filter(({ status }) => status !== 201).length).toBe(0);
  });
});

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

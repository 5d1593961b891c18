import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';
import multipart from '@fastify/multipart';
import { expect, it } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import * as express from '@nestjs/platform-express';
import * as fastify from '@nestjs/platform-fastify/multipart';
import multer from 'multer';
import { expectRefusal, expectReplay } from '../support/apps.js';
import { typed } from '../support/client.js';
import { scratchFolder, until } from '../support/servers/process.js';
import { eachServer, eachStack } from '../support/stacks.js';

const numbered = ({ run }) => ({ run });

/** Each one has a new boundary. */
async function form({ name = 'a.txt', content = 'content', note = 'note' } = {}) {
  const data = new FormData();
  data.set('note', note);
  data.set('file', new Blob([content]), name);
  const encoded = new Response(data);
  return typed(encoded.headers.get('content-type'), Buffer.from(await encoded.arrayBuffer()));
}

async function expectCompared(app) {
  expectReplay(await app.send(await form()), await app.send(await form()));
  for (const other of [{ content: 'CONTENT' }, { name: 'b.txt' }, { note: 'other' }]) {
    expectRefusal(await app.send(await form(other)), 422, 'KEY_REUSED');
  }
  expect(app.runs).toBe(1);
}

eachServer(({ isFastify, route }) => {
  it('compares an upload that nothing has parsed by field, name and content', async () =>
    expectCompared(await route(numbered, { onFastify: (app) => app.register(multipart) })));

  if (isFastify) {
    it('compares an upload attached to the body by field, name and content', async () => {
      const onFastify = (app) => app.register(multipart, { attachFieldsToBody: true });
      await expectCompared(await route(numbered, { onFastify }));
    });
  }
});

eachStack(({ adapter, route }) => {
  const { FileInterceptor, AnyFilesInterceptor } = adapter === 'Express' ? express : fastify;
  const uploads = {
    'in memory': () => ({ decorators: [UseInterceptors(FileInterceptor('file'))] }),
    'as a list': () => ({ decorators: [UseInterceptors(AnyFilesInterceptor())] }),
    'on disk': () => ({
      decorators: [UseInterceptors(FileInterceptor('file', { dest: scratchFolder() }))],
    }),
    ...(adapter === 'Fastify' && {
      'as a stream': () => ({
        decorators: [UseInterceptors(fastify.FileStreamInterceptor('file'))],
      }),
    }),
  };
  it.each(Object.keys(uploads))('compares an upload %s by field, name and content', async (kind) =>
    expectCompared(await route(numbered, uploads[kind]())),
  );

  it('leaves no file on disk for a replay or a refusal', async () => {
    const dest = scratchFolder();
    const app = await route(({ req }) => req.file.filename, {
      decorators: [UseInterceptors(FileInterceptor('file', { dest }))],
    });
    const first = await app.send(await form());
    await app.send(await form());
    await app.send(await form({ content: 'other' }));
    await until('the copies to go', () => readdirSync(dest).length === 1);
    expect(readdirSync(dest)).toEqual([first.text]);
  });

  it("never deletes a file that may be the first request's", async () => {
    const [destination, name] = [scratchFolder(), 'f'.repeat(32)];
    const diskStorage = adapter === 'Express' ? multer.diskStorage : fastify.diskStorage;
    const storage = diskStorage({
      destination,
      filename: (_request, _file, done) => done(null, name),
    });
    const app = await route(numbered, {
      decorators: [UseInterceptors(FileInterceptor('file', { storage }))],
    });
    await app.send(await form());
    await until(
      'the file to age',
      () => Date.now() - statSync(join(destination, name)).birthtimeMs > 30,
    );
    await app.send(await form());
    await app.send({ key: null });
    expect(readdirSync(destination)).toEqual([name]);
  });
});

// The app's other middleware and hooks, which run again around a replay.
import { AsyncLocalStorage } from 'node:async_hooks';
import { Readable } from 'node:stream';
import { gunzipSync } from 'node:zlib';
import fastifyCompress from '@fastify/compress';
import { expect, it } from '@jest/globals';
import { StreamableFile } from '@nestjs/common';
import compression from 'compression';
import session from 'express-session';
import { expectReplay } from '../support/apps.js';
import { eachServer } from '../support/stacks.js';
import { logged } from '../support/tools.js';

eachServer(({ isFastify, route }) => {
  const large = 'compressible '.repeat(1000);
  it.each([
    ['a value', () => ({ large })],
    [
      'a stream',
      () => new StreamableFile(Readable.from([Buffer.from(large)]), { type: 'text/plain' }),
    ],
  ])('negotiates the compression of %s again', async (_name, handle) => {
    const app = await route(handle, {
      middleware: isFastify ? [] : [compression()],
      onFastify: (fastify) => fastify.register(fastifyCompress),
    });
    const gzip = { headers: { 'accept-encoding': 'gzip' } };
    const [first, plain, zipped] = [await app.send(gzip), await app.send(), await app.send(gzip)];
    expect([first, plain, zipped].map(({ headers }) => headers['content-encoding'])).toEqual([
      'gzip',
      undefined,
      'gzip',
    ]);
    const text = gunzipSync(first.bytes).toString();
    expect({ plain: plain.text, zipped: gunzipSync(zipped.bytes).toString() }).toEqual({
      plain: text,
      zipped: text,
    });
    expect({ runs: app.runs, errors: logged('error') }).toEqual({ runs: 1, errors: [] });
  });

  it('keeps a header that middleware sets fresh', async () => {
    let id = 0;
    const app = await route(() => ({}), {
      middleware: [(_req, res, next) => (res.setHeader('x-request-id', ++id), next())],
    });
    await app.send();
    const { headers, replayed } = await app.send();
    expect({ id: headers['x-request-id'], replayed }).toEqual({ id: '2', replayed: true });
  });

  if (!isFastify) {
    it("does not hand one client another's session", async () => {
      const app = await route(({ req }) => ((req.session.cart = 1), { id: Math.random() }), {
        middleware: [session({ secret: 'test', resave: false, saveUninitialized: false })],
      });
      const [first, second] = [await app.send(), await app.send()];
      expect(first.headers['set-cookie']).toHaveLength(1);
      expect(second.headers['set-cookie']).toBeUndefined();
      expect(second.text).toBe(first.text);
    });
  }

  if (isFastify) {
    it("gives the app's onSend hooks a replay in the form that they saw first", async () => {
      const envelope = async (_request, _reply, payload) =>
        typeof payload === 'string' ? `{"data":${payload}}` : payload;
      const app = await route(({ run }) => ({ run }), {
        onFastify: (fastify) => fastify.addHook('onSend', envelope),
      });
      const first = await app.send();
      expectReplay(first, await app.send());
      expect(first.json).toEqual({ data: { run: 1 } });
    });
  }

  it('keeps the AsyncLocalStorage that middleware enters', async () => {
    const storage = new AsyncLocalStorage();
    const app = await route(() => storage.getStore(), {
      middleware: [(req, _res, next) => storage.run(req.headers['idempotency-key'], next)],
    });
    const answers = await Promise.all(['a', 'b', 'c'].map((key) => app.send({ key })));
    expect(answers.map(({ text }) => text)).toEqual(['a', 'b', 'c']);
  });
});

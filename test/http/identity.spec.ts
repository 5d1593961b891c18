import { text } from 'node:stream/consumers';
import { inspect } from 'node:util';
import { gzipSync } from 'node:zlib';
import { expect, it } from '@jest/globals';
import { Controller, HostParam, Post, Version, VersioningType } from '@nestjs/common';
import { RouteConstraints } from '@nestjs/platform-fastify';
import { Idempotent } from 'nestjs-idempotency';
import { expectRefusal, expectReplay } from '../support/apps.js';
import { typed, type Sent } from '../support/client.js';
import { eachServer, eachStack } from '../support/stacks.js';
import { logged } from '../support/tools.js';

const numbered = ({ run }) => ({ run });
const leaveUnparsed = (fastify) =>
  fastify.addContentTypeParser('*', (_req, _body, done) => done(null));

function signIn(request) {
  request.user = JSON.parse(request.headers['x-user'] ?? 'null');
  return true;
}
const as = (user, headers = {}) => ({ headers: { 'x-user': JSON.stringify(user), ...headers } });

eachServer(({ isFastify, handlerName, route }) => {
  it('takes a request as clients really send it for the same request', async () => {
    const app = await route(numbered);
    const body = { amount: 10, to: { name: 'Zoë', tags: [1, 2] } };
    const json = JSON.stringify(body);
    const path = '/things?a=1&b=x%20y&b=%C3%A9';
    const first = await app.send({ path, body });
    const variants: Sent[] = [
      { body: { to: { tags: [1, 2], name: 'Zoë' }, amount: 10 } },
      typed(
        'application/json; charset=UTF-8',
        JSON.stringify(body, null, '\t').replaceAll('\n', '\r\n'),
      ),
      typed('application/json', json.replace('ë', '\\u00eb').replace('10', '1.0e1')),
      typed('application/json', json, { 'transfer-encoding': 'chunked' }),
      { body, key: null, headers: { 'IDEMPOTENCY-key': '  key-1 ' } },
      { body, key: '"key-1"' },
      { body, key: ['key-1', '"key-1"'] },
      { body, path: '/things?b=x+y&b=%c3%a9&a=1' },
      ...(isFastify
        ? []
        : [typed('application/json', gzipSync(json), { 'content-encoding': 'gzip' })]),
    ];
    for (const variant of variants) expectReplay(first, await app.send({ path, ...variant }));
    expect(app.runs).toBe(1);
  });

  it('takes every kind of empty body for the same request', async () => {
    const app = await route(numbered, { onFastify: leaveUnparsed });
    const first = await app.send();
    const empties = [
      { body: {} },
      typed('text/plain', ''),
      typed('application/octet-stream', '', { 'transfer-encoding': 'chunked' }),
      { path: '/things?' },
    ];
    for (const empty of empties) expectReplay(first, await app.send(empty));
  });

  it('refuses the key for any other request, and leaves its record whole', async () => {
    const app = await route(numbered);
    const original = { path: '/things/1?a=1&a=2&b=%FF', body: { list: [1, 2], amount: 1 } };
    const first = await app.send(original);
    const others = [
      { method: 'PUT' },
      { path: '/things/2?a=1&a=2&b=%FF' },
      { path: '/things/1?a=2&a=1&b=%FF' },
      { path: '/things/1?a=1&a=2&b=%FE' },
      { body: { list: [2, 1], amount: 1 } },
      { body: { list: [1, 2], amount: '1' } },
      { body: { ...original.body, more: null } },
      { body: { ...original.body, toJSON: 1 } },
    ];
    for (const other of others) {
      expectRefusal(await app.send({ ...original, ...other }), 422, 'KEY_REUSED');
    }
    expectReplay(first, await app.send(original));
  });

  it('refuses a body that is nested deeper than 200', async () => {
    const app = await route(numbered);
    const nested = (depth) => typed('application/json', '['.repeat(depth) + ']'.repeat(depth));
    for (const depth of [201, 20_000]) {
      expectRefusal(await app.send(nested(depth)), 413, 'REQUEST_TOO_LARGE');
    }
    expect((await app.send(nested(200))).json).toEqual({ run: 1 });
  });

  it('compares a body that nothing parsed by its bytes, and leaves it for the handler', async () => {
    const app = await route(({ req }) => text(req.raw ?? req), {
      onFastify: leaveUnparsed,
      options: { maxRequestSize: 300_000 },
    });
    const body = 'x'.repeat(300_000);
    const chunked = { 'transfer-encoding': 'chunked' };
    const first = await app.send(typed('application/xml', body));
    expect(first.text).toBe(body);
    expectReplay(first, await app.send(typed('application/xml', body, chunked)));
    expectRefusal(await app.send(typed('application/xml', 'y')), 422, 'KEY_REUSED');
    const keepAlive = { connection: 'keep-alive' };
    for (const headers of [keepAlive, { ...keepAlive, ...chunked }]) {
      expectRefusal(
        await app.send({ ...typed('application/xml', `${body}x`, headers), key: 'big' }),
        413,
        'REQUEST_TOO_LARGE',
      );
    }
    expect(app.runs).toBe(1);
  });

  if (!isFastify) {
    it('reads a body that middleware decodes, and does not feed it twice to middleware that listens', async () => {
      const sent = typed('application/xml', '<é/>');
      const decoding = await route(({ req }) => text(req), {
        middleware: [(req, _, next) => (req.setEncoding('utf8'), next())],
      });
      expect((await decoding.send(sent)).text).toBe('<é/>');
      const listening = await route(numbered, {
        middleware: [(req, _, next) => (req.on('data', String), next())],
      });
      expect((await listening.send(sent)).status).toBe(500);
      expect(logged('error')).toEqual([expect.stringContaining('Set fingerprint')]);
    });
  }

  it.each(['id', 'sub', 'userId', '_id'])(
    'keeps users apart by their %s, whatever their token',
    async (field) => {
      const app = await route(numbered, { guard: signIn });
      const first = await app.send(as({ [field]: 0 }, { authorization: 'old' }));
      expect((await app.send(as({ [field]: 1 }))).json).toEqual({ run: 2 });
      expect((await app.send()).json).toEqual({ run: 3 });
      expectReplay(first, await app.send(as({ [field]: '0' }, { authorization: 'new' })));
    },
  );

  it.each(['authorization', 'x-api-key', 'cookie'])(
    'ties a key to the %s header where no scope resolves',
    async (name) => {
      const app = await route(numbered, { options: { fingerprint: false } });
      const first = await app.send({ headers: { [name]: 'secret-a' } });
      expectRefusal(await app.send({ headers: { [name]: 'secret-b' } }), 422, 'KEY_REUSED');
      expectRefusal(await app.send(), 422, 'KEY_REUSED');
      expectReplay(first, await app.send({ headers: { [name]: 'secret-a' }, body: { any: 1 } }));
      const warning = expect.stringMatching(`${handlerName}.*Set scope`);
      expect(logged('warn')).toEqual(name === 'cookie' ? [] : [warning]);
    },
  );

  it('does not mix up users who have no id, or half of a scope', async () => {
    const scope = ({ user }) => [user.tenant, user.id];
    const app = await route(numbered, { guard: signIn, options: { scope } });
    await app.send(as({ tenant: 't', email: 'a' }, { cookie: 'lang=en' }));
    expectRefusal(
      await app.send(as({ tenant: 't', email: 'b' }, { cookie: 'lang=en' })),
      422,
      'KEY_REUSED',
    );
    expect((await app.send(as({ tenant: 't', id: 1 }))).json).toEqual({ run: 2 });
    expect((await app.send(as({ tenant: 'u', id: 1 }))).json).toEqual({ run: 3 });
  });

  it('does not mix up users who have no id and come through one gateway', async () => {
    const app = await route(numbered, { guard: signIn });
    const gateway = { 'x-api-key': 'shared' };
    const first = await app.send(as({ email: 'a' }, gateway));
    expectRefusal(await app.send(as({ email: 'b' }, gateway)), 422, 'KEY_REUSED');
    expectReplay(first, await app.send(as({ email: 'a' }, gateway)));
  });

  it('asks for a scope when a user has no id and cannot be compared', async () => {
    const app = await route(numbered, {
      middleware: [
        (req, _, next) => {
          req.user = { team: {} };
          req.user.team.owner = req.user;
          next();
        },
      ],
    });
    const { status } = await app.send();
    expect({ status, runs: app.runs }).toEqual({ status: 500, runs: 0 });
    expect(logged('error')).toEqual([expect.stringMatching(/request\.user.*Set scope/)]);
  });

  it('keeps users apart whom middleware has signed in', async () => {
    const app = await route(numbered, {
      middleware: [(req, _, next) => ((req.user = JSON.parse(req.headers['x-user'])), next())],
    });
    const first = await app.send(as({ id: 1 }));
    expect((await app.send(as({ id: 2 }))).json).toEqual({ run: 2 });
    expectReplay(first, await app.send(as({ id: 1 })));
  });

  it('reads a header in a path in any letter case', async () => {
    const app = await route(numbered, { options: { scope: 'headers.X-Tenant-Id' } });
    for (const run of [1, 2]) {
      expect((await app.send({ headers: { 'x-tenant-id': `t${run}` } })).json).toEqual({ run });
    }
  });

  it('refuses a request in which the fingerprint option finds nothing, and says why in the log', async () => {
    const app = await route(numbered, { options: { fingerprint: 'body.misspelt' } });
    expectRefusal(await app.send({ body: { amount: 1 } }), 400, 'KEY_INVALID');
    expect({ runs: app.runs, warnings: logged('warn') }).toEqual({
      runs: 0,
      warnings: [
        expect.stringMatching(`The fingerprint option of ${handlerName} returned nothing`),
      ],
    });
  });

  it('lets a request that has no content pass such an option', async () => {
    const app = await route(numbered, { options: { fingerprint: 'body.amount' } });
    expectReplay(await app.send({ method: 'DELETE' }), await app.send({ method: 'DELETE' }));
  });

  it('serves a webhook: key from the body, no header, no scope, no fingerprint', async () => {
    const app = await route(numbered, {
      options: { key: 'body.id', header: false, scope: false, fingerprint: false },
    });
    const first = await app.send({
      body: { id: 'évènement 1', delivery: 1 },
      headers: { authorization: 'a' },
    });
    expectReplay(
      first,
      await app.send({
        body: { id: 'évènement 1', delivery: 2 },
        key: 'other',
        headers: { authorization: 'b' },
      }),
    );
    expectRefusal(await app.send({ body: { id: { $ne: 1 } } }), 400, 'KEY_INVALID');
    expectRefusal(await app.send({ body: {} }), 400, 'KEY_REQUIRED');
    expect(logged('warn')).toEqual([expect.stringContaining('returned nothing')]);
  });

  it('prefers the header to the key option, and keeps their keys apart', async () => {
    const key = (request) => request.body.id;
    const app = await route(numbered, { options: { key } });
    const body = { id: 'key-1' };
    expect([(await app.send({ body })).json, (await app.send({ body, key: null })).json]).toEqual([
      { run: 1 },
      { run: 2 },
    ]);
  });

  it('compares what a fingerprint function picks, and always the route', async () => {
    const fingerprint = (request) => request.body.amount;
    const app = await route(numbered, { options: { fingerprint } });
    const first = await app.send({ body: { amount: 1, sentAt: 1 } });
    expectReplay(first, await app.send({ body: { amount: 1, sentAt: 2 } }));
    expectRefusal(await app.send({ body: { amount: 2 } }), 422, 'KEY_REUSED');
    expectRefusal(await app.send({ body: { amount: 1 }, path: '/things/2' }), 422, 'KEY_REUSED');
  });

  it('is not misled by a handler that changes the request', async () => {
    const app = await route(({ req }) => ((req.user = { id: 'late' }), (req.body.amount += 1)));
    expectReplay(await app.send({ body: { amount: 1 } }), await app.send({ body: { amount: 1 } }));
  });
});

eachStack(({ adapter, app: start, route }) => {
  it('adds none of the body to a log of the request', async () => {
    const app = await route(({ req }) => {
      const { body: _scrubbed, socket: _socket, client: _client, ...rest } = req.raw ?? req;
      return inspect(rest, { depth: 2 });
    });
    const { text } = await app.send({ body: { password: 'secret' } });
    expect(text).toContain('rawHeaders');
    expect(text).not.toContain('7b 22 70 61 73 73');
  });

  it('leaves rawBody for a signature check', async () => {
    const app = await route(({ req }) => req.rawBody.toString(), { nest: { rawBody: true } });
    const sent = typed('application/json', '{ "a" : 1 }');
    const first = await app.send(sent);
    expectReplay(first, await app.send(sent));
    expect(first.text).toBe('{ "a" : 1 }');
  });

  it.each([
    ['a header', { type: VersioningType.HEADER, header: 'X-Version' }, 'x-version', ''],
    ['the media type', { type: VersioningType.MEDIA_TYPE, key: 'v=' }, 'accept', 'text/plain;v='],
    [
      'an extractor',
      { type: VersioningType.CUSTOM, extractor: ({ headers }) => headers['x-own'] },
      'x-own',
      '',
    ],
  ])('refuses the key for another version, named by %s', async (_, versioning, name, prefix) => {
    const app = await route(numbered, {
      decorators: [Version(['1', '2'])],
      setUp: (nest) => nest.enableVersioning(versioning),
    });
    const version = (number) => ({ headers: { [name]: prefix + number } });
    const first = await app.send(version(1));
    expectRefusal(await app.send(version(2)), 422, 'KEY_REUSED');
    expectReplay(first, await app.send(version(1)));
  });

  it('compares the host of a random key only where the controller is bound to one', async () => {
    @Controller({ host: /^(?<tenant>\w+)\.shop\.test$/ })
    class Tenants {
      @Post('things') @Idempotent() create(@HostParam('tenant') tenant) {
        return tenant;
      }
    }
    const key = crypto.randomUUID();
    const at = (host) => ({ key, headers: { host } });
    const bound = await start({ controllers: [Tenants] });
    const first = await bound.send(at('a.shop.test'));
    expectRefusal(await bound.send(at('b.shop.test')), 422, 'KEY_REUSED');
    expectReplay(first, await bound.send(at('a.shop.test')));

    const free = await route(numbered);
    expectReplay(await free.send(at('a.shop.test')), await free.send(at('b.shop.test')));
  });

  if (adapter === 'Fastify') {
    it('compares the host where a route constraint binds it', async () => {
      const app = await route(numbered, {
        decorators: [RouteConstraints({ host: /\.shop\.test$/ })],
      });
      const at = (host) => ({ headers: { host } });
      const first = await app.send(at('a.shop.test'));
      expectRefusal(await app.send(at('b.shop.test')), 422, 'KEY_REUSED');
      expectReplay(first, await app.send(at('a.shop.test')));
    });
  }
});

// One test for each rule that draft-ietf-httpapi-idempotency-key-header sets a server, under its section's name.
import { describe, expect, it } from '@jest/globals';
import { HttpException } from '@nestjs/common';
import { DocumentBuilder, SwaggerModule } from '@nestjs/swagger';
import { documentIdempotency } from 'nestjs-idempotency/swagger';
import { ADAPTERS, expectReplay, startRoute } from '../support/apps.js';
import { until } from '../support/servers/process.js';
import { eachServer } from '../support/stacks.js';
import { gate } from '../support/tools.js';

const documentationUrl = 'https://api.example/docs/idempotency';
const key = '"8e03978e-40d5-43e8-bc93-6894a57f9324"';

function expectDocumented({ status, json, headers }, expected) {
  expect({ status, type: json.type, link: headers.link }).toEqual({
    status: expected,
    type: documentationUrl,
    link: `<${documentationUrl}>; rel="describedby"`,
  });
  expect(headers['content-type']).toContain('application/problem+json');
}

eachServer(({ route }) => {
  const start = (spec = {}, handle = (given): unknown => ({ run: given.run })) =>
    route(handle, { module: { documentationUrl }, ...spec });

  it('Syntax: the value is a structured string, with its escapes', async () => {
    const app = await start({}, ({ attempt }) => ({ key: attempt.key }));
    expect((await app.send({ key: '"a \\"b\\", \\\\c"' })).json).toEqual({ key: 'a "b", \\c' });
    expect((await app.send({ key: '"a";parameter=1' })).json).toEqual({ key: 'a' });
  });

  it('Syntax: a request has one key, not two', async () => {
    const app = await start();
    const { status } = await app.send({ key: ['"a"', '"b"'] });
    expect({ status, runs: app.runs }).toEqual({ status: 400, runs: 0 });
  });

  it('Uniqueness: another key is another operation, whatever its payload', async () => {
    const app = await start();
    expect([(await app.send({ key: '"a"' })).json, (await app.send({ key: '"b"' })).json]).toEqual([
      { run: 1 },
      { run: 2 },
    ]);
  });

  it('Validity and expiry: a key may be used again once it has expired', async () => {
    const app = await start({ options: { ttl: '50ms' } });
    await app.send({ key });
    await until(
      'the expiry',
      async () => (await app.send({ key, body: { other: 1 } })).status === 200,
    );
    expect(app.runs).toBe(2);
  });

  it('Fingerprint: it may cover selected elements of the payload', async () => {
    const app = await start({ options: { fingerprint: 'body.amount' } });
    expectReplay(
      await app.send({ key, body: { amount: 1, trace: 1 } }),
      await app.send({ key, body: { amount: 1, trace: 2 } }),
    );
  });

  it('Enforcement: a first request is processed normally', async () => {
    expect(await (await start()).send({ key })).toMatchObject({ status: 200, replayed: false });
  });

  it('Enforcement: a retry gets the earlier result, success or error', async () => {
    const app = await start({}, ({ run }) =>
      run === 1 ? run : Promise.reject(new HttpException('declined', 402)),
    );
    for (const each of ['"success"', '"error"']) {
      expectReplay(await app.send({ key: each }), await app.send({ key: each }));
    }
  });

  it('Enforcement and errors: a concurrent request gets a documented 409, and needs no correction', async () => {
    const work = gate();
    const app = await start({}, work.pass);
    const first = app.send({ key });
    await work.reached;
    expectDocumented(await app.send({ key }), 409);
    work.open();
    expectReplay(await first, await app.send({ key }));
  });

  it('Errors: a missing key gets a documented 400 where one is required', async () => {
    expectDocumented(await (await start({ options: { required: true } })).send({ key: null }), 400);
  });

  it('Errors: a key with another payload gets a documented 422, until the client corrects it', async () => {
    const app = await start();
    const first = await app.send({ key, body: { amount: 1 } });
    for (const _again of [1, 2]) {
      expectDocumented(await app.send({ key, body: { amount: 2 } }), 422);
    }
    expectReplay(first, await app.send({ key, body: { amount: 1 } }));
  });

  it('Security: a key is validated before anything is looked up', async () => {
    const app = await start({ options: { keyMaxLength: 8 } });
    const { status } = await app.send({ key });
    expect({ status, events: app.events }).toEqual({
      status: 400,
      events: [
        expect.objectContaining({ type: 'rejected', code: 'IDEMPOTENCY_KEY_INVALID', key: '' }),
      ],
    });
  });

  it('Security: a lookup comes after authorization, and is by client as well as by key', async () => {
    const guard = (request) => {
      request.user = { id: request.headers['x-user'] };
      return !request.headers['x-revoked'];
    };
    const app = await start({ guard });
    await app.send({ key, headers: { 'x-user': 'a' } });
    expect((await app.send({ key, headers: { 'x-user': 'a', 'x-revoked': 'yes' } })).status).toBe(
      403,
    );
    expect((await app.send({ key, headers: { 'x-user': 'b' } })).json).toEqual({ run: 2 });
  });
});

describe.each(ADAPTERS)('with Nest on %s', (adapter) => {
  it('Responsibilities: the server publishes its rules, with the expiry', async () => {
    const { app } = await startRoute(adapter, () => undefined, { options: { ttl: '7d' } });
    const document = documentIdempotency(
      app,
      SwaggerModule.createDocument(app, new DocumentBuilder().build()),
    );
    expect(document.paths['/things'].post?.parameters).toMatchObject([
      { name: 'Idempotency-Key', description: expect.stringContaining('7 days') },
    ]);
  });
});

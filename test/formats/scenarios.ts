import { inspect } from 'node:util';
import { Controller, HttpException, Post, UseInterceptors, VersioningType } from '@nestjs/common';
import { ClientProxyFactory, MessagePattern, Transport } from '@nestjs/microservices';
import { FileInterceptor } from '@nestjs/platform-express';
import { Idempotent, jsonCodec, v8Codec } from 'nestjs-idempotency';
import { concatMap, NEVER, from, lastValueFrom, mergeAll, toArray, timeout } from 'rxjs';
import { startApp, startContext, startRoute } from '../support/apps.js';
import { freePort, LOOPBACK } from '../support/servers/process.js';
import { afterTest, failureOf } from '../support/tools.js';
import type { Run, Scenario } from './golden.js';

class Money {
  constructor(readonly cents: bigint) {}
}

const show = (value) => inspect(value, { depth: null, breakLength: Infinity });

const route =
  (adapter, handle, sent, spec = {}, sends = 1): Run =>
  async (store, once) => {
    const app = await startRoute(adapter, (given) => once(() => handle(given)), {
      ...spec,
      module: { store },
    });
    for (let count = 1; count < sends; count++) await app.send(sent);
    const { status, headers, bytes } = await app.send(sent);
    return {
      status,
      type: headers['content-type'] ?? null,
      location: headers.location ?? null,
      body: bytes.toString('latin1'),
    };
  };

const call =
  (key, work, options = {}, module = {}): Run =>
  async (store, once) => {
    const { service } = await startContext({ module: { store, ...module } });
    return show(
      await service.execute(key, (attempt) => once(() => work(attempt)), {
        process: 'default',
        ...options,
      }),
    );
  };

const FORM =
  '--b\r\nContent-Disposition: form-data; name="note"\r\n\r\nhi\r\n--b\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\ntext\r\n--b--\r\n';
const form = { body: FORM, headers: { 'content-type': 'multipart/form-data; boundary=b' } };
const RICH = {
  at: new Date(0),
  big: 1n,
  bytes: Buffer.of(1),
  map: new Map([[1, new Set([NaN])]]),
  none: undefined,
  $: 'tag',
};
let failures = 0;
const timesOutOnce = UseInterceptors({
  intercept: (_, next) =>
    next.handle().pipe(concatMap((value) => (failures++ === 0 ? NEVER.pipe(timeout(1)) : [value]))),
});

export const SCENARIOS: Record<string, Scenario> = {
  'a JSON response to a scoped request with a query': {
    run: route(
      'Express',
      ({ res }) => (res.status(201).header('location', '/1'), { id: 1 }),
      { path: '/things/1?b=%C3%A9&a=1', body: { z: [1.5, null], a: 'é' } },
      { options: { scope: () => 'user-1' } },
    ),
  },
  'a text response to a request with a token': {
    run: route('Fastify', () => 'é', { headers: { authorization: 'Bearer token' } }),
  },
  'a thrown response to a request with a cookie': {
    run: route('Fastify', () => Promise.reject(new HttpException('no', 402)), {
      headers: { cookie: 'a=b' },
    }),
  },
  'a versioned request from a user who has no id': {
    run: route(
      'Express',
      () => 1,
      { headers: { 'x-api-key': 'key', 'x-version': '2' } },
      {
        setUp: (app) =>
          app
            .enableVersioning({ type: VersioningType.HEADER, header: 'X-Version' })
            .use((req, _, next) => ((req.user = { email: 'a@example.com' }), next())),
      },
    ),
  },
  'a request to a host': {
    async run(store, once) {
      @Controller({ host: ':tenant.example.com' })
      class Tenants {
        @Post('things') @Idempotent() create() {
          return once(() => 'made');
        }
      }
      const app = await startApp('Express', { module: { store }, controllers: [Tenants] });
      return (await app.send({ headers: { host: 'a.example.com' } })).text;
    },
  },
  'a raw response to a webhook': {
    run: route(
      'Fastify',
      ({ res, raw }) => (res.hijack(), void raw.end('raw')),
      { body: { id: 'evt 1' } },
      {
        ownsResponse: true,
        options: { key: 'body.id', header: false, scope: false, fingerprint: false },
      },
    ),
  },
  'a picked fingerprint': {
    run: route(
      'Express',
      () => undefined,
      { body: { amount: 1 } },
      { options: { fingerprint: 'body.amount' } },
    ),
  },
  'an unparsed body': {
    run: route('Express', () => 1, {
      body: '<a/>',
      headers: { 'content-type': 'application/xml' },
    }),
  },
  'an unparsed form': { run: route('Express', () => 1, form) },
  'an upload': {
    run: route('Express', () => 1, form, {
      decorators: [UseInterceptors(FileInterceptor('file'))],
    }),
  },
  'a response that was not kept': {
    run: route('Express', () => 'large', {}, { options: { maxResponseSize: 1 } }, 2),
  },
  "a route's value": {
    run: (store, once) => (
      (failures = 0),
      route(
        'Express',
        ({ res }) => (res.status(202), { id: 1 }),
        {},
        { decorators: [timesOutOnce] },
        2,
      )(store, once)
    ),
  },
  'a value of every JSON kind': {
    run: call('key:é 1', () => RICH, {
      process: 'fulfil',
      scope: ['tenant', 1],
      fingerprint: RICH,
    }),
  },
  'undefined, under a long key': { run: call('k'.repeat(255), () => undefined) },
  'a class, under a hashed key': {
    run: call(
      { b: 1, a: 2 },
      () => [new Money(1n)],
      { hashKey: true },
      { codec: jsonCodec({ classes: [Money] }) },
    ),
  },
  'a type': { run: call(42, () => new Money(1n), { type: Money }) },
  // Its bytes are V8's, which later versions read but need not write.
  'a V8 value': {
    run: call('key', () => new Map([[1, new Date(0)]]), {}, { codec: v8Codec() }),
    isRandom: true,
  },
  'a sealed value': {
    run: call(
      'key',
      () => 'secret',
      { fingerprint: 1 },
      { encryption: { keys: ['00'.repeat(32)] } },
    ),
    isRandom: true,
  },
  'a step with its derived key': {
    async run(store, once) {
      const { service } = await startContext({ module: { store } });
      const operation = async (attempt) =>
        Promise.reject(
          new Error(await attempt.step('charge', () => once(() => attempt.deriveKey('charge')))),
        );
      return (
        await failureOf(service.execute('key', operation, { process: 'default', fingerprint: 1 }))
      ).message;
    },
  },
  'a stream of replies': {
    async run(store, once) {
      @Controller()
      class Payments {
        @MessagePattern('pay') @Idempotent({ fingerprint: true, process: 'Payments.pay' }) pay() {
          return from(Promise.resolve(once(() => [1, 2])) as Promise<number[]>).pipe(mergeAll());
        }
      }
      const transport = {
        transport: Transport.TCP,
        options: { host: LOOPBACK, port: await freePort() },
      } as const;
      await startApp('Express', {
        module: { store },
        controllers: [Payments],
        setUp: (app) => app.connectMicroservice(transport).listen(),
      });
      const client = ClientProxyFactory.create(transport);
      afterTest(() => client.close());
      return lastValueFrom(client.send('pay', { idempotencyKey: 'key' }).pipe(toArray()));
    },
  },
};

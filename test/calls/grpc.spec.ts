import { credentials, loadPackageDefinition, Metadata } from '@grpc/grpc-js';
import { loadSync } from '@grpc/proto-loader';
import { expect, it } from '@jest/globals';
import { Controller } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { GrpcMethod, GrpcStreamCall, Transport } from '@nestjs/microservices';
import { Idempotent } from 'nestjs-idempotency';
import { rootModule } from '../support/apps.js';
import { freePort, LOOPBACK } from '../support/servers/process.js';
import { afterTest, logged, logger } from '../support/tools.js';

const protoPath = 'test/fixtures/payments.proto';

async function start(streamOptions = {}) {
  const counter = { runs: 0 };
  @Controller()
  class Payments {
    @GrpcMethod() @Idempotent() pay() {
      return { run: ++counter.runs };
    }
    @GrpcStreamCall() @Idempotent(streamOptions) payMany(call, callback) {
      call.on('end', () => callback(null, { run: ++counter.runs })).resume();
    }
  }
  const url = `${LOOPBACK}:${await freePort()}`;
  const app = await NestFactory.createMicroservice(rootModule({ controllers: [Payments] }), {
    transport: Transport.GRPC,
    options: { package: 'test', protoPath, url },
    logger,
  });
  afterTest(() => app.close());
  await app.listen();

  const Client = loadPackageDefinition(loadSync(protoPath)).test['Payments'];
  const client = new Client(url, credentials.createInsecure(), { 'grpc.enable_http_proxy': 0 });
  afterTest(() => client.close());
  const ask = (key, send) =>
    new Promise((resolve, reject) => {
      const metadata = new Metadata();
      metadata.set('idempotency-key', key);
      send(metadata, (error, reply) => (error ? reject(error as Error) : resolve(reply)));
    });
  return Object.assign(counter, {
    pay: (key) => ask(key, (metadata, done) => client.pay({}, metadata, done)),
    payMany: (key) => ask(key, (metadata, done) => client.payMany(metadata, done).end({})),
  });
}

it('takes a key that a proxy has repeated in the metadata for the same key', async () => {
  const app = await start();
  for (const key of ['k1', 'k1,k1', 'k1, k1']) expect(await app.pay(key)).toEqual({ run: 1 });
});

it('warns at boot of a @GrpcStreamCall() handler, which still answers', async () => {
  const app = await start();
  expect(logged('warn')).toEqual([expect.stringMatching(/Payments\.payMany is not protected/)]);
  expect(await app.payMany('k1')).toEqual({ run: 1 });
});

it('claims no key for one that has a key option, since its failure would be recorded as done', async () => {
  const app = await start({ key: (call) => call.metadata.get('idempotency-key')[0] });
  for (const run of [1, 2]) expect(await app.payMany('k1')).toEqual({ run });
});

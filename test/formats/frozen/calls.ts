// The ways into the library. Each starts an app, makes one call and gives what its caller gets.
import { Controller, Injectable } from '@nestjs/common';
import { ClientProxyFactory, EventPattern, MessagePattern, Transport } from '@nestjs/microservices';
import { createIdempotency, IdempotencyError, Idempotent, type Attempt } from 'nestjs-idempotency';
import { lastValueFrom } from 'rxjs';
import { startApp, startContext, startRoute, type RouteSpec } from '../../support/apps.js';
import type { Sent } from '../../support/client.js';
import { freePort, LOOPBACK, until } from '../../support/servers/process.js';
import { afterTest, logger } from '../../support/tools.js';

export type Call = (module, handle: (attempt?: Attempt) => unknown) => Promise<unknown>;

export function startService(module) {
  const service = createIdempotency({ ...module, logger });
  afterTest(() => service.close());
  return service;
}

export const route =
  (options, sent: Sent = {}, spec: RouteSpec = {}): Call =>
  async (module, handle) => {
    const create = ({ res, attempt }) => (res.status(201).location('/1'), handle(attempt));
    const app = await startRoute('Express', create, { ...spec, module, options });
    const { status, headers, text, json } = await app.send({ body: { amount: 1 }, ...sent });
    return status < 400 ? `${status} ${headers.location} ${text}` : json.code;
  };

export const serviceCall =
  (key, options): Call =>
  (module, handle) =>
    startService(module)
      .execute(key, handle, options)
      .catch((error: Error) =>
        error instanceof IdempotencyError ? error.code : Promise.reject(error),
      );

export const method =
  (options): Call =>
  async (module, handle) => {
    @Injectable()
    class Payments {
      @Idempotent({ key: 'id', ...options }) async pay(_order) {
        return handle();
      }
    }
    const { app } = await startContext({ module, providers: [Payments] });
    return app.get(Payments).pay({ id: 'order-1' });
  };

async function startConsumer(module, decorators: MethodDecorator[], handle: () => unknown) {
  const [listen, protect] = decorators;
  @Controller()
  class Orders {
    @listen @protect receive() {
      return handle();
    }
  }
  const transport = {
    transport: Transport.TCP,
    options: { host: LOOPBACK, port: await freePort() },
  } as const;
  const { events } = await startApp('Express', {
    module,
    controllers: [Orders],
    setUp: (app) => app.connectMicroservice(transport).listen(),
  });
  const client = ClientProxyFactory.create(transport);
  afterTest(() => client.close());
  return { client, events };
}

export const message =
  (options, payload): Call =>
  async (module, handle) => {
    const decorators = [MessagePattern('pay'), Idempotent(options)];
    const { client } = await startConsumer(module, decorators, handle);
    return lastValueFrom(client.send('pay', payload));
  };

/** Nobody waits for an event, so this gives the type of the library's event that ends it. */
export const event =
  (options, payload): Call =>
  async (module, handle) => {
    const decorators = [EventPattern(['placed', 'paid']), Idempotent(options)];
    const { client, events } = await startConsumer(module, decorators, handle);
    client.emit('paid', payload);
    const isEnd = ({ type }) => ['hit', 'complete', 'rejected'].includes(type);
    return (await until('the event to be handled', () => events.find(isEnd))).type;
  };

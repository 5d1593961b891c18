import { Controller, type NestInterceptor } from '@nestjs/common';
import { ClientProxyFactory, MessagePattern, Payload, Transport } from '@nestjs/microservices';
import { lastValueFrom } from 'rxjs';
import { startApp, startContext } from './apps.js';
import { freePort, LOOPBACK } from './servers/process.js';
import { things, type CallSpec } from './things.js';
import { IS_ECOSYSTEM_TIER } from './tier.js';
import { afterTest } from './tools.js';

export type { CallSpec };

export async function startMethod(handle: (given) => unknown, spec: CallSpec = {}) {
  const { counter, Things } = things(handle, spec, []);
  const started = await startContext({ ...spec, providers: [Things, ...(spec.providers ?? [])] });
  const call = (input: object = { id: 'key-1' }) => started.app.get(Things).create(input);
  return Object.assign(counter, started, { call, Things });
}

/** Over TCP, in a hybrid app that does not share its global interceptors. */
export async function startMessage(
  handle: (given) => unknown,
  {
    microserviceInterceptor,
    ...spec
  }: CallSpec & { microserviceInterceptor?: NestInterceptor } = {},
) {
  const { counter, Things } = things(handle, spec, [MessagePattern('create')]);
  Payload()(Things.prototype, 'create', 0);
  Controller()(Things);
  const transport = {
    transport: Transport.TCP,
    options: { host: LOOPBACK, port: await freePort() },
  } as const;
  const started = await startApp('Express', {
    ...spec,
    controllers: [Things],
    setUp(app) {
      const deferInitialization = Boolean(microserviceInterceptor);
      const microservice = app.connectMicroservice(transport, { deferInitialization });
      if (microserviceInterceptor) microservice.useGlobalInterceptors(microserviceInterceptor);
      return app.startAllMicroservices();
    },
  });
  const client = ClientProxyFactory.create(transport);
  afterTest(() => client.close());
  const call = (input: object = { id: 'key-1' }) => lastValueFrom(client.send('create', input));
  return Object.assign(counter, started, { call, client });
}

/** Empty in the other tiers, since GraphQL is not in the root install. */
export const MUTATIONS = IS_ECOSYSTEM_TIER
  ? [
      {
        kind: 'a mutation',
        start: (await import('../ecosystem/graphql/mutation.js')).startMutation,
      },
    ]
  : [];

/** The decorated entry points besides routes. Each `call` takes `{ id, data }`. */
export const CALLS = [
  { kind: 'a method', start: startMethod },
  { kind: 'a message handler', start: startMessage },
  ...MUTATIONS,
];

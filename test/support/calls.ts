import { ApolloDriver } from '@nestjs/apollo';
import { Controller } from '@nestjs/common';
import { Args, GraphQLModule, Mutation, Resolver } from '@nestjs/graphql';
import { ClientProxyFactory, MessagePattern, Payload, Transport } from '@nestjs/microservices';
import { CurrentAttempt, Idempotent, type IdempotentOptions } from 'nestjs-idempotency';
import { lastValueFrom } from 'rxjs';
import { decorateMethod, startApp, startContext, type AppSpec } from './apps.js';
import { freePort, LOOPBACK } from './servers/process.js';
import { afterTest } from './tools.js';

export interface CallSpec extends AppSpec {
  options?: IdempotentOptions;
  /** Written above `@Idempotent()`. */
  decorators?: MethodDecorator[];
  /** Written below it. */
  innerDecorators?: MethodDecorator[];
  classDecorators?: ClassDecorator[];
  /** Given the instance, in its constructor. */
  construct?: (instance) => void;
}

/** A class whose `create` is protected by the `id` of its input, and counts its runs. */
function things(handle, spec: CallSpec, kind: MethodDecorator[]) {
  const counter = { runs: 0 };
  class Things {
    constructor() {
      spec.construct?.(this);
    }
    async create(input, @CurrentAttempt() attempt?) {
      return handle({ input, attempt, run: ++counter.runs });
    }
  }
  decorateMethod(Things, 'create', [
    ...kind,
    ...(spec.decorators ?? []),
    Idempotent({ key: 'id', ...spec.options }),
    ...(spec.innerDecorators ?? []),
  ]);
  Reflect.decorate(spec.classDecorators ?? [], Things);
  return { counter, Things };
}

export async function startMethod(handle: (given) => unknown, spec: CallSpec = {}) {
  const { counter, Things } = things(handle, spec, []);
  const started = await startContext({ ...spec, providers: [Things, ...(spec.providers ?? [])] });
  const call = (input: object = { id: 'key-1' }) => started.app.get(Things).create(input);
  return Object.assign(counter, started, { call });
}

/** Over TCP, in a hybrid app that does not share its global interceptors. */
export async function startMessage(handle: (given) => unknown, spec: CallSpec = {}) {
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
    setUp: (app) => (app.connectMicroservice(transport), app.startAllMicroservices()),
  });
  const client = ClientProxyFactory.create(transport);
  afterTest(() => client.close());
  const call = (input: object = { id: 'key-1' }) => lastValueFrom(client.send('create', input));
  return Object.assign(counter, started, { call });
}

const typeDefs = `
  scalar Any
  type Query { unused: Int }
  type Mutation { create(id: Any, data: Any): Any }`;

export const MUTATION = 'mutation ($id: Any, $data: Any) { create(id: $id, data: $data) }';

export async function startMutation(handle: (given) => unknown, spec: CallSpec = {}) {
  const { counter, Things } = things(handle, spec, [Mutation('create')]);
  Args()(Things.prototype, 'create', 0);
  Resolver()(Things);
  const started = await startApp('Express', {
    ...spec,
    imports: [GraphQLModule.forRoot({ driver: ApolloDriver, typeDefs }), ...(spec.imports ?? [])],
    providers: [Things, ...(spec.providers ?? [])],
  });
  const call = async (variables: object = { id: 'key-1' }) => {
    const body = { query: MUTATION, variables };
    const { data, errors } = JSON.parse((await started.send({ path: '/graphql', body })).text);
    if (errors) throw Object.assign(new Error(errors[0].message), errors[0].extensions);
    return data.create;
  };
  return Object.assign(counter, started, { call });
}

/** The decorated entry points besides routes. Each `call` takes `{ id, data }`. */
export const CALLS = [
  { kind: 'a method', start: startMethod },
  { kind: 'a message handler', start: startMessage },
  { kind: 'a mutation', start: startMutation },
];

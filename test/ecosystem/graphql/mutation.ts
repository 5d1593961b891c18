import { ApolloDriver } from '@nestjs/apollo';
import { Args, GraphQLModule, Mutation, Resolver } from '@nestjs/graphql';
import { startApp } from '../../support/apps.js';
import { things, type CallSpec } from '../../support/things.js';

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

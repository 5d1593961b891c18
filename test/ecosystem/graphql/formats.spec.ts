// What released versions have stored for a mutation. The other formats are tested in test/formats.
import { ApolloDriver } from '@nestjs/apollo';
import { GraphQLModule, Mutation, Resolver } from '@nestjs/graphql';
import { Idempotent } from 'nestjs-idempotency';
import { describeGolden } from '../../formats/golden.js';
import { startApp } from '../../support/apps.js';

describeGolden({
  'a mutation': {
    async run(store, once) {
      @Resolver()
      class Payments {
        @Mutation('pay') @Idempotent() pay() {
          return once(() => 7);
        }
      }
      const typeDefs = 'type Query { none: Int } type Mutation { pay(amount: Int): Int }';
      const app = await startApp('Express', {
        module: { store },
        imports: [GraphQLModule.forRoot({ driver: ApolloDriver, typeDefs })],
        providers: [Payments],
      });
      return (
        await app.send({ path: '/graphql', body: { query: 'mutation { alias: pay(amount: 1) }' } })
      ).json;
    },
  },
});

import { describe, expect, it } from '@jest/globals';
import { ApolloDriver } from '@nestjs/apollo';
import { UseGuards } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import {
  GqlExecutionContext,
  GraphQLModule,
  GraphQLSchemaHost,
  Mutation,
  Query,
  Resolver,
} from '@nestjs/graphql';
import { CurrentAttempt, Idempotent } from 'nestjs-idempotency';
import { catchError, of } from 'rxjs';
import { AT, collect } from '../../on-call/support.js';
import { ADAPTERS, startApp, startContext } from '../../support/apps.js';
import { typed } from '../../support/client.js';
import { numbered } from '../../support/entry-points.js';
import { failureOf, gate, logged } from '../../support/tools.js';
import { MUTATION, startMutation } from './mutation.js';

const typeDefs = `
  type Query { runs: Int }
  type Receipt { run: Int, key: String }
  type Mutation { pay(amount: Int, idempotencyKey: String): Receipt, slow: Int }`;

const signIn = {
  canActivate(context) {
    const { req } = context.getArgByIndex(2);
    req.user = req.headers['x-user'] && { id: req.headers['x-user'] };
    return true;
  },
};

describe.each(ADAPTERS)('a mutation on %s', (adapter) => {
  async function start(options = {}, module = {}) {
    let runs = 0;
    const work = gate();
    @Resolver()
    @UseGuards(signIn)
    @Idempotent(options)
    class Payments {
      @Query('runs') runs() {
        return runs;
      }
      @Mutation('pay') pay(@CurrentAttempt() attempt) {
        return { run: ++runs, key: attempt.key };
      }
      @Mutation('slow') slow() {
        return work.pass().then(() => 1);
      }
    }
    const app = await startApp(adapter, {
      imports: [GraphQLModule.forRoot({ driver: ApolloDriver, typeDefs })],
      providers: [Payments],
      module,
    });
    const ask = async (query, sent = {}) =>
      (await app.send({ path: '/graphql', body: { query }, ...sent })).json;
    return { ...app, ask, work };
  }

  it('takes its key from the argument, or else the header, and replays into any selection', async () => {
    const { ask } = await start();
    expect(await ask('mutation { pay(idempotencyKey: "arg") { run } }')).toEqual({
      data: { pay: { run: 1 } },
    });
    expect(
      await ask('mutation { pay(idempotencyKey: "arg") { run key } }', { key: 'other' }),
    ).toEqual({ data: { pay: { run: 1, key: 'arg' } } });
    for (const _again of [1, 2]) {
      expect(await ask('mutation { pay { run key } }')).toEqual({
        data: { pay: { run: 2, key: 'key-1' } },
      });
    }
    expect(await ask('mutation { pay { run } }', { key: null })).toEqual({
      data: { pay: { run: 3 } },
    });
    expect(await ask('{ runs }')).toEqual({ data: { runs: 3 } });
  });

  it('has a record for each field', async () => {
    const { ask, service } = await start();
    const twice = 'mutation { a: pay(amount: 1) { run } b: pay(amount: 2) { run } }';
    for (const _again of [1, 2]) {
      expect(await ask(twice)).toEqual({ data: { a: { run: 1 }, b: { run: 2 } } });
    }
    await service.forget('key-1', { process: 'pay', field: 'b' });
    expect(await ask(twice)).toEqual({ data: { a: { run: 1 }, b: { run: 3 } } });
  });

  it('takes the argument as its whole key, under any alias', async () => {
    const { ask, service } = await start();
    const pay = (alias) => `${alias}: pay(idempotencyKey: "arg") { run }`;
    expect([
      await ask(`mutation { ${pay('a')} }`),
      await ask(`mutation { ${pay('b')} ${pay('c')} }`),
    ]).toEqual([{ data: { a: { run: 1 } } }, { data: { b: { run: 1 }, c: { run: 1 } } }]);
    expect(await collect(service.list())).toMatchObject([{ process: 'pay', field: 'pay' }]);
  });

  it('stays under the name of its method and its alias, if its key is stored there', async () => {
    const { ask, service } = await start({ fingerprint: false });
    const lookup = { process: 'Payments.pay', field: 'a' };
    await service.resolve('arg', { value: { run: 0 } }, lookup);
    expect(await ask('mutation { a: pay(idempotencyKey: "arg") { run } }')).toEqual({
      data: { a: { run: 0 } },
    });
  });

  it.each([
    ['x-channel-id', { 'x-user': 'ann' }],
    ['vendure-token', {}],
  ])('keeps apart the callers of two channels: %s', async (name, signedIn) => {
    const { ask } = await start();
    const pay = (channel) =>
      ask('mutation { pay { run } }', { headers: { ...signedIn, [name]: channel } });
    expect([await pay('a'), await pay('b'), await pay('a')]).toMatchObject([
      { data: { pay: { run: 1 } } },
      { errors: [{ extensions: { code: 'IDEMPOTENCY_KEY_REUSED' } }] },
      { data: { pay: { run: 1 } } },
    ]);
  });

  it('keeps users apart, and credentials where there is no user', async () => {
    const { ask } = await start();
    const pay = (headers) => ask('mutation { pay { run } }', { headers });
    const answers = [
      await pay({ 'x-user': 'a' }),
      await pay({ 'x-user': 'b' }),
      await pay({ 'x-user': 'a' }),
      await pay({ authorization: 'a' }),
    ];
    expect(answers).toEqual([1, 2, 1, 3].map((run) => ({ data: { pay: { run } } })));
    expect(await pay({ authorization: 'b' })).toMatchObject({
      errors: [{ extensions: { code: 'IDEMPOTENCY_KEY_REUSED' } }],
    });
  });

  it("gives the module's scope the request, and ignores its fingerprint function", async () => {
    const { ask } = await start(
      {},
      { scope: 'headers.x-tenant', fingerprint: (request) => request.body },
    );
    const pay = (tenant, amount) =>
      ask(`mutation { pay(amount: ${amount}) { run } }`, { headers: { 'x-tenant': tenant } });
    expect([await pay('a', 1), await pay('b', 1)]).toEqual(
      [1, 2].map((run) => ({ data: { pay: { run } } })),
    );
    expect(await pay('a', 999)).toMatchObject({
      errors: [{ extensions: { code: 'IDEMPOTENCY_KEY_REUSED' } }],
    });
  });

  it("puts refusals in the error's extensions", async () => {
    const { ask, work } = await start({ required: true });
    const refusal = (extensions) => ({ errors: [{ extensions }] });
    const first = ask('mutation { slow }');
    await work.reached;
    expect(await ask('mutation { slow }')).toMatchObject(
      refusal({ code: 'IDEMPOTENCY_KEY_IN_USE', status: 409, retryable: true, retryAfter: 1 }),
    );
    work.open();
    await first;
    await ask('mutation { pay(amount: 1) { run } }');
    expect(await ask('mutation { pay(amount: 2) { run } }')).toMatchObject(
      refusal({ code: 'IDEMPOTENCY_KEY_REUSED', retryable: false }),
    );
    expect(await ask('mutation { slow }', { key: null })).toMatchObject(
      refusal({ code: 'IDEMPOTENCY_KEY_REQUIRED' }),
    );
    expect(logged('error')).toEqual([]);
  });
});

it('stops the boot on a query', async () => {
  @Resolver()
  class Reads {
    @Query('runs') @Idempotent() runs() {}
  }
  expect((await failureOf(startContext({ providers: [Reads] }))).message).toContain(
    'only mutations',
  );
});

it('a global interceptor cannot turn the refusal of a mutation into a value', async () => {
  const intercept = (_context, next) => next.handle().pipe(catchError(() => of({ queued: true })));
  const app = await startMutation(numbered, {
    providers: [{ provide: APP_INTERCEPTOR, useValue: { intercept } }],
  });
  await app.call({ id: 1, data: 'a' });
  expect((await failureOf(app.call({ id: 1, data: 'b' }))).code).toBe('IDEMPOTENCY_KEY_REUSED');
});

it('records both calls of a directive that calls a resolver twice at once', async () => {
  const slow = gate();
  const app = await startMutation(({ run }) => (run === 2 ? slow.pass().then(() => run) : run), {
    // With `onReplay`, each call replays its own value, and not the field's answer.
    options: { onConflict: 'reject', onReplay: (value) => value },
  });
  const field = app.app.get(GraphQLSchemaHost).schema.getMutationType()!.getFields().create;
  const resolve = field.resolve!;
  field.resolve = (source, _args, context, info) =>
    Promise.all([
      Promise.resolve(resolve(source, { id: 'a' }, context, info)).finally(() => slow.open()),
      resolve(source, { id: 'b' }, context, info),
    ]);
  expect([await app.call(), await app.call()]).toEqual(Array(2).fill([1, 2]));
});

it("counts the digits of such an integer in a mutation's variables", async () => {
  const app = await startMutation(numbered, { nest: { rawBody: true } });
  const ask = async (data) => {
    const body = `{"query":"${MUTATION}","variables":{"id":"key-1","data":${data}}}`;
    return (await app.send({ path: '/graphql', ...typed('application/json', body) })).json;
  };
  expect(await ask('9007199254740993')).toEqual({ data: { create: { run: 1 } } });
  expect(await ask('9007199254740992')).toMatchObject({
    errors: [{ extensions: { status: 422 } }],
  });
});

it("lists a mutation's key with its field", async () => {
  const { service, call } = await startMutation(() => 'made');
  await call();
  const [listed] = await collect(service.list());
  expect({ field: listed.field, found: (await service.inspect(listed.ref, AT))?.state }).toEqual({
    field: 'create',
    found: 'completed',
  });
});

it('takes a GqlExecutionContext in willReplay, and replays though the record then goes', async () => {
  const answers: boolean[] = [];
  const canActivate = async (context) => {
    answers.push(await app.service.willReplay(GqlExecutionContext.create(context)));
    for await (const { ref } of app.service.list()) await app.service.forget(ref, AT);
    return true;
  };
  const app = await startMutation(numbered, {
    module: { scope: () => 'ada' },
    decorators: [UseGuards({ canActivate })],
  });
  await app.call();
  expect({ retry: await app.call(), answers }).toEqual({
    retry: { run: 1 },
    answers: [false, true],
  });
});

import { beforeEach, describe, expect, it, jest } from '@jest/globals';
import { Controller, Injectable, Post } from '@nestjs/common';
import { ClientProxyFactory, MessagePattern, Transport } from '@nestjs/microservices';
import { Test } from '@nestjs/testing';
import { ModuleMocker } from 'jest-mock';
import { CurrentAttempt, IdempotencyModule, Idempotent } from 'nestjs-idempotency';
import { createTestAttempt } from 'nestjs-idempotency/testing';
import { lastValueFrom } from 'rxjs';
import { runsUnderAMocker } from '../../docs/snippets/unit-test.js';
import { send } from '../support/client.js';
import { freePort, LOOPBACK } from '../support/servers/process.js';
import { afterTest, failureOf } from '../support/tools.js';

/** Answers every property with another of its kind, as the deep automock libraries do. */
const deepMock = () =>
  new Proxy(jest.fn(), {
    get: (_target, name) => (name === 'then' || typeof name === 'symbol' ? undefined : deepMock()),
    apply: deepMock,
  });

const MOCKERS = {
  'an empty object': () => ({}),
  'a deep Proxy': deepMock,
  'a stub of the class': (token) => Object.create(token.prototype),
  "Jest's automock": (token) => {
    const mocker = new ModuleMocker(globalThis);
    return new (mocker.generateFromMetadata(mocker.getMetadata(token)!))();
  },
};

let warnings: () => unknown[];
beforeEach(() => {
  const warn = jest.spyOn(console, 'warn').mockImplementation(() => undefined);
  warnings = () => warn.mock.calls.flat();
  afterTest(() => warn.mockRestore());
});

function classes() {
  const runs = { route: 0, message: 0, method: 0 };
  @Injectable()
  class Mailer {}

  @Injectable()
  class Refunds {
    constructor(readonly mailer: Mailer) {}

    @Idempotent({ key: 'id' })
    async refund(_order, @CurrentAttempt() attempt?) {
      return attempt.step('refund', () => ++runs.method);
    }
  }

  @Controller()
  class Things {
    constructor(readonly mailer: Mailer) {}

    @Post('things')
    @Idempotent()
    create(@CurrentAttempt() attempt) {
      return attempt.step('create', () => ++runs.route);
    }

    @MessagePattern('create')
    @Idempotent({ key: 'id' })
    handle() {
      return ++runs.message;
    }
  }
  return { runs, Refunds, Things };
}

/** Calls a route, a message handler and a method, twice each. */
async function callEachTwice(mocker, imports) {
  const { runs, Refunds, Things } = classes();
  const module = await Test.createTestingModule({
    imports,
    controllers: [Things],
    providers: [Refunds],
  })
    .useMocker(mocker)
    .compile();
  const app = module.createNestApplication();
  afterTest(() => app.close());
  const options = { host: LOOPBACK, port: await freePort() };
  app.connectMicroservice({ transport: Transport.TCP, options });
  await app.startAllMicroservices();
  await app.listen(0, LOOPBACK);
  const client = ClientProxyFactory.create({ transport: Transport.TCP, options });
  afterTest(() => client.close());

  for (let round = 0; round < 2; round++) {
    await send(app.getHttpServer().address().port);
    await lastValueFrom(client.send('create', { id: 'key' }));
    await module.get(Refunds).refund({ id: 'key' });
  }
  return runs;
}

it("passes the guide's test", runsUnderAMocker);

describe.each(Object.entries(MOCKERS))('a mocker that gives %s', (_name, mocker) => {
  it('runs every handler unprotected without the module, and says what to import', async () => {
    expect(await callEachTwice(mocker, [])).toEqual({ route: 2, message: 2, method: 2 });
    expect(warnings()).toEqual([expect.stringContaining('import IdempotencyModule.forRoot()')]);
  });

  it('leaves every handler protected with the module', async () => {
    const runs = await callEachTwice(mocker, [IdempotencyModule.forRoot()]);
    expect(runs).toEqual({ route: 1, message: 1, method: 1 });
    expect(warnings()).toEqual([]);
  });
});

it("gives a provider's method the attempt that the test passes", async () => {
  const { runs, Refunds } = classes();
  const module = await Test.createTestingModule({ providers: [Refunds] })
    .useMocker(() => ({}))
    .compile();
  const attempt = createTestAttempt({ steps: { refund: 'earlier' } });
  const value = await module.get(Refunds).refund({ id: 'key' }, attempt);
  expect({ value, runs: runs.method }).toEqual({ value: 'earlier', runs: 0 });
});

it.each(['controllers', 'providers'])(
  'says what to import if a mocker knows only the dependencies of the %s',
  async (kind) => {
    const { Refunds, Things } = classes();
    const builder = Test.createTestingModule({
      [kind]: [kind === 'providers' ? Refunds : Things],
    }).useMocker((token) => ((token as { name?: string }).name === 'Mailer' ? {} : undefined));
    expect((await failureOf(builder.compile())).message).toContain('IdempotencyModule.forRoot()');
  },
);

it('does not let a mocker hide a wrong option', async () => {
  const { Things } = classes();
  const imports = [IdempotencyModule.forRoot({ ttl: 'soon' })];
  const builder = Test.createTestingModule({ imports, controllers: [Things] });
  const error = await failureOf(builder.useMocker(() => ({})).compile());
  expect(error).toMatchObject({ code: 'INVALID_TTL' });
});

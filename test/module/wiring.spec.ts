import { describe, expect, it } from '@jest/globals';
import { Body, Controller, Injectable, Module, Post, Sse, UseInterceptors } from '@nestjs/common';
import { MessagePattern } from '@nestjs/microservices';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { WsAdapter } from '@nestjs/platform-ws';
import { Test } from '@nestjs/testing';
import { SubscribeMessage, WebSocketGateway } from '@nestjs/websockets';
import { once } from 'node:events';
import {
  CurrentAttempt,
  IDEMPOTENCY_STORE,
  IdempotencyInterceptor,
  IdempotencyModule,
  IdempotencyService,
  Idempotent,
  MemoryStore,
  SkipIdempotency,
} from 'nestjs-idempotency';
import { map } from 'rxjs';
import { WebSocket } from 'ws';
import { ADAPTERS, expectRefusal, expectReplay, startApp, startContext } from '../support/apps.js';
import { send } from '../support/client.js';
import { afterTest, down, failureOf, logger } from '../support/tools.js';

async function compile(builder) {
  const module = await builder.setLogger(logger).compile();
  afterTest(() => module.close());
  return module;
}

@Controller('things')
class Things {
  @Post()
  @Idempotent()
  create() {
    return Math.random();
  }
}

describe('forRootAsync', () => {
  @Injectable()
  class Factory {
    async createIdempotencyOptions() {
      return { ttl: '2h' };
    }
  }
  @Module({ providers: [Factory], exports: [Factory] })
  class Settings {}

  it.each([
    {
      imports: [Settings],
      inject: [Factory],
      useFactory: (factory) => factory.createIdempotencyOptions(),
    },
    { useClass: Factory },
    { imports: [Settings], useExisting: Factory },
  ])('takes its options from a factory, a class or an existing provider (%#)', async (options) => {
    const module = await compile(
      Test.createTestingModule({ imports: [IdempotencyModule.forRootAsync(options)] }),
    );
    expect(module.get(IdempotencyService).config.ttl).toBe(7_200_000);
  });

  it('needs exactly one of them', () => {
    expect(() => IdempotencyModule.forRootAsync({})).toThrow(
      'Write one of useFactory, useClass and useExisting',
    );
  });
});

describe('in a testing module', () => {
  const builder = () =>
    Test.createTestingModule({ imports: [IdempotencyModule.forRoot()], controllers: [Things] });
  async function serve(module, adapter?) {
    const app = module.createNestApplication(adapter ?? { logger }, { logger });
    afterTest(() => app.close());
    await app.listen(0, '127.0.0.1');
    return () => send(app.getHttpServer().address().port);
  }

  it.each(ADAPTERS)('the store can be replaced (%s)', async (name) => {
    const store = new MemoryStore();
    const post = await serve(
      await compile(builder().overrideProvider(IDEMPOTENCY_STORE).useValue(store)),
      name === 'Fastify' ? new FastifyAdapter() : undefined,
    );
    expectReplay(await post(), await post());
    expect((await store.get('::key-1'))?.state).toBe('completed');
  });

  it('the module can be replaced, so that its factory does not run', async () => {
    const real = IdempotencyModule.forRootAsync({ useFactory: down });
    const post = await serve(
      await compile(
        Test.createTestingModule({ imports: [real], controllers: [Things] })
          .overrideModule(real)
          .useModule(IdempotencyModule.forRoot()),
      ),
    );
    expectReplay(await post(), await post());
  });

  it('the interceptor can be replaced', async () => {
    const post = await serve(
      await compile(
        builder()
          .overrideProvider(IdempotencyInterceptor)
          .useValue({ intercept: (_, next) => next.handle() }),
      ),
    );
    expect((await post()).text).not.toBe((await post()).text);
  });

  it('a controller that is built by hand just runs', () => {
    expect(new Things().create()).toEqual(expect.any(Number));
  });

  it('the boot stops if the module is missing, or is there twice', async () => {
    await expect(compile(Test.createTestingModule({ controllers: [Things] }))).rejects.toThrow(
      'needs IdempotencyModule.forRoot()',
    );
    const twice = Test.createTestingModule({
      imports: [IdempotencyModule.forRoot(), IdempotencyModule.forRoot()],
    });
    await expect(compile(twice)).rejects.toThrow('more than once');
  });
});

describe.each(ADAPTERS)('on %s', (adapter) => {
  const isProtected = async (app, path) => (
    await app.send({ path, key: path }),
    (await app.send({ path, key: path })).replayed
  );
  const protectedOf = async (app, paths) =>
    (
      await Promise.all(paths.map(async (path) => ((await isProtected(app, path)) ? path : [])))
    ).flat();

  it('a decorator on a class covers its routes, inherited ones too, and no sibling class', async () => {
    class Base {
      @Post('inherited') inherited() {}
      @Post('marked') @Idempotent() marked() {}
    }
    @Controller('a')
    @Idempotent()
    class Covered extends Base {
      @Post('own') own() {}
      @Post('skipped') @SkipIdempotency() skipped() {}
    }
    @Controller('b')
    class Sibling extends Base {}
    @Controller('c')
    class Heir extends Covered {
      @Post('marked') override marked() {
        super.marked();
      }
    }
    const app = await startApp(adapter, { controllers: [Covered, Sibling, Heir] });
    const expected = ['/a/own', '/a/inherited', '/a/marked', '/b/marked', '/c/own', '/c/marked'];
    expect(
      await protectedOf(app, [...expected, '/a/skipped', '/b/inherited', '/c/skipped']),
    ).toEqual(expected);
  });

  it("routes: 'all' covers what is not skipped, in this app only", async () => {
    @Controller('a')
    class Plain {
      @Post('one') one(@Body() _body, fallback = 'default') {
        return fallback;
      }
      @Post('two') @SkipIdempotency() two() {}
    }
    @Controller('b')
    @SkipIdempotency()
    class Skipped {
      @Post('one') one() {}
      @Post('two') @Idempotent() two() {}
    }
    const [controllers, paths] = [
      [Plain, Skipped],
      ['/a/one', '/a/two', '/b/one', '/b/two'],
    ];
    const [all, decorated] = [
      await startApp(adapter, { controllers, module: { routes: 'all' } }),
      await startApp(adapter, { controllers }),
    ];
    expect({
      all: await protectedOf(all, paths),
      decorated: await protectedOf(decorated, paths),
    }).toEqual({ all: ['/a/one', '/b/two'], decorated: ['/b/two'] });
    expect((await all.send({ path: '/a/one' })).text).toBe('default');
  });

  it('decorator order does not matter, and a header key is one key on every route', async () => {
    let audits = 0;
    const audit = UseInterceptors({
      intercept: (_, next) => next.handle().pipe(map(() => ++audits)),
    });
    @Controller()
    class Ordered {
      @Idempotent() @audit @Post('a') a() {}
      @Post('b') @audit @Idempotent() b() {}
    }
    const app = await startApp(adapter, { controllers: [Ordered] });
    expect({ protectedPaths: await protectedOf(app, ['/a', '/b']), audits }).toEqual({
      protectedPaths: ['/a', '/b'],
      audits: 2,
    });
    expectRefusal(await app.send({ path: '/b', key: '/a' }), 422, 'KEY_REUSED');
  });

  it('enabled: false runs everything, and still gives an attempt', async () => {
    @Controller('things')
    class Attempts {
      @Post() @Idempotent() create(@CurrentAttempt() attempt) {
        return attempt.step('once', () => attempt.deriveKey('x'));
      }
    }
    const app = await startApp(adapter, { controllers: [Attempts], module: { enabled: false } });
    expect((await app.send()).text).not.toBe((await app.send()).text);
    expect({ status: (await app.send()).status, events: app.events }).toEqual({
      status: 201,
      events: [],
    });
  });

  it("a WebSocket gateway is unharmed by routes: 'all'", async () => {
    @WebSocketGateway()
    class Gateway {
      @SubscribeMessage('ping') ping() {
        return 'pong';
      }
    }
    const app = await startApp(adapter, {
      providers: [Gateway],
      module: { routes: 'all' },
      setUp: (nest) => nest.useWebSocketAdapter(new WsAdapter(nest)),
    });
    const socket = new WebSocket(`ws://127.0.0.1:${app.port}`, {
      headers: { 'Idempotency-Key': 'key' },
    });
    await once(socket, 'open');
    socket.send('{"event":"ping"}');
    expect(String((await once(socket, 'message'))[0])).toBe('"pong"');
    socket.terminate();
  });
});

describe('a decorator that could do nothing', () => {
  const bootError = async (spec) => (await failureOf(startContext(spec))).message;

  it('stops the boot where it cannot work', async () => {
    @Controller()
    class NoKey {
      @Post() @Idempotent({ header: false }) create() {}
    }
    @Controller()
    class Stream {
      @Sse() @Idempotent({ methods: ['get'] }) events() {}
    }
    @WebSocketGateway()
    class Gateway {
      @SubscribeMessage('pay') @Idempotent({ key: 'id' }) async pay() {}
    }
    class Keyless {
      @Idempotent() async run() {}
    }
    class Synchronous {
      @Idempotent({ key: 'id' }) run(): number {
        return 1;
      }
    }
    @Idempotent()
    class Whole {
      async run() {}
    }
    expect(await bootError({ controllers: [NoKey] })).toMatch(/NoKey\.create.*key: 'body\.id'/);
    expect(await bootError({ controllers: [Stream] })).toMatch(
      /Stream\.events.*cannot be replayed/,
    );
    expect(await bootError({ providers: [Gateway] })).toMatch(
      /Gateway\.pay.*IdempotencyService\.execute/,
    );
    expect(await bootError({ providers: [Keyless] })).toMatch(/Keyless\.run.*where its key is/);
    expect(await bootError({ providers: [Synchronous] })).toMatch(/Synchronous\.run.*async/);
    expect(await bootError({ providers: [Whole] })).toMatch(/Whole.*each method/);
  });

  it('stops the boot where a message would slip past it', async () => {
    const Logged = (_target, _name, descriptor) => {
      const method = descriptor.value;
      descriptor.value = function (...args) {
        return method.apply(this, args);
      };
    };
    @Controller()
    class Wrapped {
      @MessagePattern('pay') @Logged @Idempotent() pay() {}
    }
    @Controller()
    class Both {
      @Post() @MessagePattern('pay') @Idempotent() pay() {}
    }
    expect(await bootError({ controllers: [Wrapped] })).toMatch(
      /Wrapped\.pay.*above its other decorators/,
    );
    expect(await bootError({ controllers: [Both] })).toMatch(/Both\.pay.*a method of its own/);
  });

  it('stops the boot if two handlers get the same default process', async () => {
    const worker = (process?) => {
      class Worker {
        @Idempotent({ key: 'id', process }) async run() {}
      }
      return Worker;
    };
    expect(await bootError({ providers: [worker(), worker()] })).toMatch(
      /"process" on Worker\.run/,
    );
    expect(
      (await startContext({ providers: [worker(), worker('pinned')] })).service.handlers.map(
        ({ process }) => process,
      ),
    ).toEqual(['Worker.run', 'pinned']);
  });
});

import { describe, expect, it } from '@jest/globals';
import { Controller, Post, Scope } from '@nestjs/common';
import { EventPattern, MessagePattern } from '@nestjs/microservices';
import { Idempotent, jsonCodec } from 'nestjs-idempotency';
import { ADAPTERS, startApp, startContext, startRoute } from '../support/apps.js';
import { CALLS, startMessage, startMethod, MUTATIONS } from '../support/calls.js';
import { down, failureOf, logged } from '../support/tools.js';

const numbered = ({ run }) => ({ run });
const named = (value) => (target) => void Object.defineProperty(target, 'name', { value });
const expectWarning = (pattern: RegExp) =>
  expect(logged('warn')).toEqual([expect.stringMatching(pattern)]);

describe('a class name that looks minified', () => {
  it.each(CALLS)('is warned of on $kind, unless process is pinned', async ({ start }) => {
    await start(numbered, { classDecorators: [named('t')], options: { process: 'pay' } });
    await start(numbered, { classDecorators: [named('e')] });
    expectWarning(/ e\.create .*minified.*Set process/);
  });

  it.each([
    ['Ae', 1],
    ['t$1', 1],
    ['eKt', 1],
    ['', 1],
    ['Job', 0],
    ['SMS', 0],
  ])('%p gives %i warnings on a route with a key', async (name, count) => {
    @Controller()
    class Hooks {
      @Post('a') @Idempotent({ key: 'body.id' }) keyed() {}
      @Post('b') @Idempotent() fromHeader() {}
    }
    named(name)(Hooks);
    await startContext({ controllers: [Hooks] });
    expect(logged('warn')).toHaveLength(count);
  });

  it("is warned of among the codec's classes", async () => {
    await startContext({ module: { codec: jsonCodec({ classes: [class n {}, class Order {}] }) } });
    expectWarning(/class n under that name/);
  });
});

it.each(CALLS)('a value that a replay would change is warned of on $kind', async ({ start }) => {
  class Order {
    lines = Promise.resolve([]);
  }
  await (await start(() => new Order(), { options: { type: Order } })).call();
  expectWarning(/^(?=.*Things\.create).*result\.lines/);
});

describe('a handler that its constructor binds', () => {
  const construct = (instance) => (instance.create = instance.create.bind(instance));
  const warning = /Things\.create is not protected.*bind/;

  function bound(scope = Scope.DEFAULT) {
    @Controller({ path: 'things', scope })
    class Things {
      constructor() {
        construct(this);
      }
      @Post() @Idempotent() create(...rest) {
        return rest;
      }
    }
    return { controllers: [Things] };
  }

  it.each(ADAPTERS)('is warned of at boot on a route (%s)', async (adapter) => {
    const app = await startApp(adapter, bound());
    expectWarning(warning);
    expect((await app.send()).json).toEqual([]);
  });

  it('is warned of in a request-scoped controller: at boot if the class shows it, or else when called', async () => {
    await (await startApp('Express', bound(Scope.REQUEST))).send();
    @Controller({ scope: Scope.REQUEST })
    class Plain {
      constructor() {
        this.pay = this.pay.bind(this);
      }
      @MessagePattern('pay') @Idempotent() pay() {}
    }
    await startContext({ controllers: [Plain] });
    expect(logged('warn')).toEqual([
      expect.stringMatching(warning),
      expect.stringMatching(/Plain\.pay is not protected/),
    ]);
  });

  it('is warned of at boot on a message handler', async () => {
    await startMessage(numbered, { construct });
    expectWarning(warning);
  });

  it.each([{ kind: 'a method', start: startMethod }, ...MUTATIONS])(
    'is protected if it is $kind',
    async ({ start }) => {
      const app = await start(numbered, { construct });
      await app.call();
      expect({ value: await app.call(), warnings: logged('warn') }).toEqual({
        value: { run: 1 },
        warnings: [],
      });
    },
  );
});

describe('a decorator whose commit fails', () => {
  const FailingCommit: MethodDecorator = (_target, _name, descriptor: PropertyDescriptor) => {
    descriptor.value = new Proxy(descriptor.value, {
      apply: (method, self, args) => method.apply(self, args).then(down),
    });
  };

  it('is warned of above @Idempotent() on a method', async () => {
    await startMethod(numbered, { decorators: [FailingCommit] });
    expectWarning(/wraps Things\.create.*Write @Idempotent\(\) above/);
  });

  it('frees the key from below it', async () => {
    const app = await startMethod(numbered, { innerDecorators: [FailingCommit] });
    for (const _try of [1, 2]) await failureOf(app.call());
    expect({ runs: app.runs, warnings: logged('warn') }).toEqual({ runs: 2, warnings: [] });
  });
});

describe('an option that has no effect', () => {
  const idle = () => logged('warn').map((line) => /The (\w+) option has no effect/.exec(line)?.[1]);
  const forRoutes = { cacheable: () => true, methods: ['POST'], maxRequestSize: 1 };

  it.each(CALLS)('is warned of on $kind', async ({ start }) => {
    await start(numbered, { options: forRoutes });
    expect(idle()).toEqual(Object.keys(forRoutes));
    expect(logged('warn')[0]).toContain('Things.create');
  });

  it.each([
    ['header', startMethod, { header: 'X-Key' }],
    ['header', startMessage, { header: 'X-Key' }],
  ])('is warned of if it is %s (%#)', async (name, start, options) => {
    await start(numbered, { options });
    expect(idle()).toEqual([name]);
  });

  it('is warned of on a route', async () => {
    await startRoute('Express', numbered, {
      options: { ...forRoutes, fingerprint: false, process: 'pay', wait: { retries: 1 } },
    });
    expect(idle()).toEqual(['maxRequestSize', 'process', 'wait']);
  });

  it('is warned of on an event handler', async () => {
    @Controller()
    class Events {
      @EventPattern('paid') @Idempotent({ type: Date, maxResponseSize: 1 }) onPaid(_event) {}
    }
    await startContext({ controllers: [Events] });
    expect(idle()).toEqual(['type', 'maxResponseSize']);
  });

  it('is warned of once in a service call', async () => {
    const { service } = await startContext();
    const options = { ...forRoutes, header: 'X-Key', required: false };
    for (const key of ['a', 'b']) await service.execute(key, () => 1, options);
    expect(idle()).toEqual(Object.keys(options));
  });

  it('is not warned of on the module, or on a class where one handler uses it', async () => {
    @Controller()
    @Idempotent({ cacheable: () => true, wait: { retries: 1 } })
    class Mixed {
      @Post() create() {}
      @MessagePattern('pay') pay() {}
    }
    @Controller()
    @Idempotent({ cacheable: () => true })
    class Messages {
      @MessagePattern('ship') ship() {}
    }
    await startContext({ controllers: [Mixed, Messages], module: forRoutes });
    expectWarning(/cacheable option has no effect on Messages,/);
  });
});

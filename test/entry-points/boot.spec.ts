// What stops the boot with no option set.
import { describe, expect, it } from '@jest/globals';
import { Controller, Get, Post, Scope, Sse } from '@nestjs/common';
import { EventPattern, MessagePattern } from '@nestjs/microservices';
import { compareAndSetStore, Idempotent, MemoryStore, SkipIdempotency } from 'nestjs-idempotency';
import { ADAPTERS, startApp, startContext, startRoute } from '../support/apps.js';
import { CALLS, MUTATIONS, startMessage, startMethod } from '../support/calls.js';
import { pass, useFakeClock } from '../support/clock.js';
import { numbered } from '../support/entry-points.js';
import { startIdempotency } from '../support/plain.js';
import { until } from '../support/servers/process.js';
import { down, failureOf, gate, logged, pretendProduction, tampered } from '../support/tools.js';

/** A store that says nothing of itself counts as one that outlives the process. */
const lasting = () => ({ store: tampered(new MemoryStore(), {}) });

describe('the store', () => {
  it('is refused in production if it is the default, also for one enabled handler', async () => {
    pretendProduction();
    await expect(startContext()).rejects.toThrow('store: new MemoryStore()');
    expect(() => startIdempotency()).toThrow('default MemoryStore');
    await expect(
      startMethod(numbered, { module: { enabled: false }, options: { enabled: true } }),
    ).rejects.toThrow('default MemoryStore');
    await startContext({ module: { store: new MemoryStore() } });
    await startContext({ module: { enabled: false } });
  });

  it('refuses every call without Nest, where there is no boot, if it ignores versions', async () => {
    const values = new Map();
    const store = compareAndSetStore({
      read: async (key) => values.get(key),
      write: async (key, value) => Boolean(values.set(key, { value, version: value })),
      remove: async (key) => values.delete(key),
    });
    let runs = 0;
    const call = startIdempotency({ store }).execute('key', () => ++runs, { process: 'pay' });
    expect({ cause: (await failureOf(call)).cause.message, runs }).toEqual({
      cause: expect.stringContaining('Work can run twice'),
      runs: 0,
    });
  });

  it('does not hold up the boot if it is slow, and refuses calls once its check has failed', async () => {
    const answer = gate();
    const check = () => answer.pass().then(() => [{ message: 'It evicts.', mayRunTwice: true }]);
    const app = await startRoute('Express', numbered, {
      module: { store: tampered(new MemoryStore(), { check }), storeTimeout: 20 },
    });
    answer.open();
    await until('the error', () => logged('error').some((line) => line.includes('It evicts.')));
    expect({ status: (await app.send()).status, runs: app.runs }).toEqual({ status: 503, runs: 0 });
  });
});

describe('a store that was down at the boot', () => {
  useFakeClock();

  it('is checked when it is back, and until it is safe', async () => {
    const answers = [
      down,
      async () => [{ message: 'It evicts.', mayRunTwice: true }],
      async () => [],
    ];
    const { service } = await startContext({
      module: { store: tampered(new MemoryStore(), { check: () => answers.shift()!() }) },
    });
    await pass(10_000);
    const pay = () => service.execute('key', () => 'paid', { process: 'pay' });
    expect((await failureOf(pay())).cause.message).toContain('It evicts.');
    await pass(10_000);
    expect(await pay()).toBe('paid');
  });
});

describe('process', () => {
  it.each([
    { kind: 'a method', start: startMethod },
    { kind: 'a message handler', start: startMessage },
  ])('is needed by $kind whose store outlives the app', async ({ start }) => {
    const options = { process: undefined };
    expect(await failureOf(start(numbered, { module: lasting(), options }))).toMatchObject({
      option: 'process',
      handler: 'Things.create',
      fix: expect.stringContaining("keep them with process: 'Things.create'"),
    });
    await start(numbered, { options });
  });

  it('is always needed by a service call', async () => {
    // @ts-expect-error Its type needs one too.
    const call = startIdempotency().execute('key', () => 1);
    await expect(call).rejects.toThrow("keep them with process: 'default'");
  });

  it('must not reach two subclasses from the method that they inherit', async () => {
    class Carrier {
      @Idempotent({ key: 'id', process: 'ship' }) async ship() {}
    }
    const providers = [class Dhl extends Carrier {}, class Ups extends Carrier {}];
    await expect(startContext({ providers })).rejects.toThrow(/Ups\.ship.*Dhl\.ship has the same/);
  });

  it('may stand on a class only if that has one handler, such as one that it inherits', async () => {
    class Sender {
      @Idempotent({ key: 'id' }) async send() {}
    }
    @Idempotent({ process: 'email' })
    class Email extends Sender {}
    @Idempotent({ process: 'sms' })
    class Sms extends Sender {
      @Idempotent({ key: 'id' }) async cancel() {}
    }
    const start = (host) => startContext({ module: lasting(), providers: [host] });
    await expect(start(class Push extends Sender {})).rejects.toThrow('on the subclass');
    await expect(start(Sms)).rejects.toThrow('on each method');
    expect((await start(Email)).service.handlers).toMatchObject([{ process: 'email' }]);
  });
});

describe('a handler that cannot be protected', () => {
  @Controller()
  class OnGet {
    @Get() @Idempotent() list() {}
  }
  @Controller()
  @Idempotent()
  class Empty {}
  @Controller()
  @Idempotent({ methods: ['GET'] })
  class Stream {
    @Sse() events() {}
  }

  it.each([
    [OnGet, 'GET is not in methods'],
    [Empty, 'has none to protect'],
    [Stream, 'Mark it @SkipIdempotency()'],
  ])('%p', async (controller, reason) => {
    await expect(startContext({ controllers: [controller] })).rejects.toThrow(reason);
    await startContext({ controllers: [controller], module: { enabled: false } });
  });

  it('an override, unless it says so', async () => {
    class Base {
      @Idempotent({ key: 'id', process: 'pay' }) async pay() {}
    }
    class Silent extends Base {
      override async pay() {}
    }
    class Skipped extends Base {
      @SkipIdempotency() override async pay() {}
    }
    await expect(startContext({ providers: [Silent] })).rejects.toThrow(/Silent\.pay.*overrides/);
    await startContext({ providers: [Skipped] });
  });
});

describe('a handler that its constructor binds', () => {
  const construct = (instance) => (instance.create = instance.create.bind(instance));
  const REASON = /Things\.create.*controller replaces it/;

  function bound(scope = Scope.DEFAULT) {
    const counter = { runs: 0 };
    @Controller({ path: 'things', scope })
    class Things {
      constructor() {
        construct(this);
      }
      @Post() @Idempotent() create() {
        counter.runs++;
      }
    }
    return { controllers: [Things], counter };
  }

  it.each(ADAPTERS)('stops the boot if it is a route (%s)', async (adapter) => {
    await expect(startApp(adapter, bound())).rejects.toThrow(REASON);
  });

  it('stops the boot if it is a message handler', async () => {
    await expect(startMessage(numbered, { construct })).rejects.toThrow(REASON);
  });

  it('in a request-scoped controller stops the boot if the class shows it, or else each call', async () => {
    @Controller({ scope: Scope.REQUEST })
    class Plain {
      constructor() {
        this.pay = this.pay.bind(this);
      }
      @MessagePattern('pay') @Idempotent() pay() {}
    }
    await expect(startContext({ controllers: [Plain] })).rejects.toThrow('replaces it');

    const spec = bound(Scope.REQUEST);
    const app = await startApp('Express', spec);
    const statuses = [(await app.send()).status, (await app.send()).status];
    expect({ statuses, ...spec.counter }).toEqual({ statuses: [500, 500], runs: 0 });
  });

  it.each([{ kind: 'a method', start: startMethod }, ...MUTATIONS])(
    'is protected if it is $kind',
    async ({ start }) => {
      const app = await start(numbered, { construct });
      expect([await app.call(), await app.call()]).toEqual([{ run: 1 }, { run: 1 }]);
    },
  );
});

describe('an option that has no effect', () => {
  const forRoutes = { cacheable: () => true, methods: ['POST'], maxRequestSize: 1 };

  async function expectEachRefused(options, start: (options) => Promise<unknown>) {
    for (const [option, value] of Object.entries(options)) {
      expect(await failureOf(start({ [option]: value }))).toMatchObject({
        option,
        fix: expect.stringContaining('no effect'),
      });
    }
  }

  it.each(CALLS)('on $kind', ({ start }) =>
    expectEachRefused(forRoutes, (options) => start(numbered, { options })),
  );

  it.each([startMethod, startMessage])('a header beside a key (%#)', (start) =>
    expectEachRefused({ header: 'X-Key' }, (options) => start(numbered, { options })),
  );

  it('on a route, and on middleware', async () => {
    const idle = { wait: { retries: 1 }, recordIf: () => true };
    await expectEachRefused(idle, (options) => startRoute('Express', numbered, { options }));
    await expectEachRefused(idle, async (options) => startIdempotency().middleware(options));
  });

  it('on an event handler', () =>
    expectEachRefused({ type: Date, maxResponseSize: 1 }, (options) => {
      @Controller()
      class Events {
        @EventPattern('paid') @Idempotent(options) onPaid(_event) {}
      }
      return startContext({ controllers: [Events] });
    }));

  it('in a service call, or without Nest', async () => {
    await expectEachRefused({ ...forRoutes, header: 'X-Key', required: false }, (options) =>
      startIdempotency().execute('key', () => 1, { process: 'pay', ...options }),
    );
    await expectEachRefused({ routes: 'all' }, async (options) => startIdempotency(options));
  });

  it('passes on the module, and on a class where one handler uses it', async () => {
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
    await startContext({ controllers: [Mixed], module: forRoutes });
    await expect(startContext({ controllers: [Messages] })).rejects.toThrow('on Messages');
  });
});

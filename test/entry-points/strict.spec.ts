import { describe, expect, it } from '@jest/globals';
import { Controller, Get, Injectable, Post } from '@nestjs/common';
import {
  compareAndSetStore,
  Idempotent,
  jsonCodec,
  MemoryStore,
  SkipIdempotency,
} from 'nestjs-idempotency';
import { startApp, startContext, startRoute } from '../support/apps.js';
import { CALLS, startMethod, MUTATIONS } from '../support/calls.js';
import { ENTRY_POINTS, HANDLERS, numbered, ROUTES, VALUE_CALLS } from '../support/entry-points.js';
import { startIdempotency } from '../support/plain.js';
import { down, failureOf, logged, pretendProduction, gate, tampered } from '../support/tools.js';

const strict = { strict: true };
const sound = { process: 'pay', scope: false } as const;

/** What the caller and the log say of a call that fails. */
const reasonOf = async (call) => `${(await failureOf(call)).message} ${logged('error').join()}`;

describe('at boot', () => {
  it.each(HANDLERS)('refuses a key with no process on $kind', async ({ start }) => {
    expect(await failureOf(start(numbered, { options: strict }))).toMatchObject({
      option: 'strict',
      fix: expect.stringContaining('Set process'),
    });
  });

  it.each([
    ['an option with no effect', { cacheable: () => true }, 'has no effect'],
    ['a ttl that may be seconds', { ttl: 86400 }, 'read as milliseconds'],
  ])('refuses %s', async (_name, options, reason) => {
    const start = (more = {}) =>
      startMethod(numbered, { module: strict, options: { ...sound, ...options, ...more } });
    await expect(start()).rejects.toThrow(reason);
    await start({ strict: false });
    expect(logged('warn')).toEqual([expect.stringContaining(reason)]);
  });

  it('refuses the default store in production, also for one strict handler', async () => {
    pretendProduction();
    await expect(startContext({ module: strict })).rejects.toThrow('default MemoryStore');
    await expect(startMethod(numbered, { options: { ...sound, ...strict } })).rejects.toThrow(
      'default MemoryStore',
    );
    expect(() => startIdempotency(strict)).toThrow('default MemoryStore');
    await startContext({ module: { ...strict, store: new MemoryStore() } });
    await startContext({ module: { ...strict, enabled: false } });
  });

  it('refuses a class of the codec whose name looks minified', () => {
    const codec = jsonCodec({ classes: [class e {}] });
    expect(() => startIdempotency({ ...strict, codec })).toThrow('looks minified');
  });

  it('refuses a store that ignores versions', async () => {
    const values = new Map();
    const store = compareAndSetStore({
      read: async (key) => values.get(key),
      write: async (key, value) => Boolean(values.set(key, { value, version: value })),
      remove: async (key) => values.delete(key),
    });
    await expect(startContext({ module: { ...strict, store } })).rejects.toThrow(
      'Work can run twice',
    );
  });

  it('does not wait for a store that does not answer, and logs what its check finds later', async () => {
    const answer = gate();
    const check = () => answer.pass().then(() => [{ message: 'It evicts.', mayRunTwice: true }]);
    await startContext({
      module: { ...strict, store: tampered(new MemoryStore(), { check }), storeTimeout: 20 },
    });
    answer.open();
    await new Promise(setImmediate);
    expect(logged('warn')).toEqual(['warn: It evicts.']);
  });

  @Controller()
  class OnGet {
    @Get() @Idempotent() list() {}
  }
  @Controller()
  class Rebound {
    constructor() {
      this.create = this.create.bind(this);
    }
    @Post() @Idempotent() create() {}
  }
  @Controller()
  @Idempotent()
  class Empty {}

  it.each([
    [OnGet, 'does nothing'],
    [Rebound, 'is not protected'],
    [Empty, 'does nothing'],
  ])('refuses a decorator that protects nothing: %p', async (controller, reason) => {
    await expect(
      startApp('Express', { module: strict, controllers: [controller] }),
    ).rejects.toThrow(reason);
  });

  it('refuses an override that is not protected, unless it says so', async () => {
    @Injectable()
    class Base {
      @Idempotent({ key: 'id', process: 'pay' }) async pay() {}
    }
    class Silent extends Base {
      override async pay() {}
    }
    class Skipped extends Base {
      @SkipIdempotency() override async pay() {}
    }
    await expect(startContext({ module: strict, providers: [Silent] })).rejects.toThrow(
      'overrides',
    );
    await startContext({ module: strict, providers: [Skipped] });
  });
});

describe('before the work starts', () => {
  it.each(ENTRY_POINTS)(
    'lets a sound call through, and refuses one with no tenant, on $kind',
    async ({ start }) => {
      let tenant: string | undefined = undefined;
      const app = await start(numbered, {
        module: { ...strict, tenant: () => tenant },
        options: sound,
      });
      expect(await reasonOf(app.call())).toContain('The tenant option yielded nothing');
      tenant = 'a';
      expect({ first: await app.call(), retry: await app.call() }).toEqual({
        first: { run: 1 },
        retry: { run: 1 },
      });
    },
  );

  it.each([...ROUTES, ...MUTATIONS])(
    'refuses each caller with no scope on $kind',
    async ({ start }) => {
      const app = await start(numbered, { module: strict, options: { process: 'pay' } });
      for (const _call of [1, 2]) expect(await reasonOf(app.call())).toContain('No scope resolved');
      expect(app.runs).toBe(0);
    },
  );

  class Account {
    readonly #secret = 1;
    id = 'a';
    reveal() {
      return this.#secret;
    }
  }

  describe.each(HANDLERS)('on $kind', ({ start }) => {
    it.each([
      ['no key', { key: () => undefined }, 'key is required'],
      ['no fingerprint', { fingerprint: () => undefined }, 'yielded nothing'],
      ['a rounded id', { scope: () => 2 ** 60 }, 'past 2^53'],
      ['an id with hidden state', { scope: () => new Account() }, 'Account'],
    ])('refuses %s', async (_name, options, reason) => {
      const app = await start(numbered, {
        module: { header: false },
        options: { ...strict, ...sound, ...options },
      });
      expect({ reason: await reasonOf(app.call()), runs: app.runs }).toEqual({
        reason: expect.stringContaining(reason),
        runs: 0,
      });
    });
  });

  it.each(CALLS.slice(0, 2))(
    "refuses the module's scope where it yields nothing on $kind",
    async ({ start }) => {
      const app = await start(numbered, {
        module: { ...strict, scope: 'user.id' },
        options: { process: 'pay' },
      });
      expect(await reasonOf(app.call())).toContain('share one namespace');
    },
  );

  it('refuses a service call with no process, or with a tenant that is undefined', async () => {
    const idempotency = startIdempotency(strict);
    await expect(idempotency.execute('key', () => 1)).rejects.toThrow('Name the operation');
    await expect(
      idempotency.execute('key', () => 1, { process: 'pay', tenant: undefined }),
    ).rejects.toThrow('tenant');
  });

  it('refuses a request that middleware has claimed too', async () => {
    const app = await startRoute('Express', numbered, {
      options: { ...strict, scope: false },
      middleware: [startIdempotency().middleware()],
    });
    expect({ status: (await app.send()).status, runs: app.runs }).toEqual({ status: 500, runs: 0 });
  });
});

it.each(VALUE_CALLS)(
  'does not keep a value that would replay differently, on $kind',
  async ({ start }) => {
    class Receipt {
      total = 5;
    }
    const app = await start(() => new Receipt(), { module: strict, options: sound });
    expect({
      first: await app.call(),
      retry: (await failureOf(app.call())).code,
      runs: app.runs,
    }).toEqual({
      first: { total: 5 },
      retry: 'IDEMPOTENCY_RESULT_UNAVAILABLE',
      runs: 1,
    });
  },
);

it('keeps such a value of a step, or its attempt could never be finished', async () => {
  class Charge {
    id = 'ch_1';
  }
  const idempotency = startIdempotency(strict);
  let charges = 0;
  const pay = (after) =>
    idempotency.execute(
      'key',
      async (attempt) => after((await attempt.step('charge', () => (charges++, new Charge()))).id),
      { process: 'pay' },
    );
  await failureOf(pay(down));
  expect({ retry: await pay(String), charges, warnings: logged('warn') }).toEqual({
    retry: 'ch_1',
    charges: 1,
    warnings: [expect.stringContaining('Charge')],
  });
});

it.each(VALUE_CALLS)('fails a call whose recordIf gives no answer, on $kind', async ({ start }) => {
  const options = { ...sound, recordIf: (() => undefined) as never };
  const app = await start(numbered, { module: strict, options });
  expect({ reason: await reasonOf(app.call()), retry: await app.call() }).toEqual({
    reason: expect.stringContaining('neither true nor false'),
    retry: { run: 1 },
  });
});

import { describe, expect, it } from '@jest/globals';
import { Injectable, UseGuards, UseInterceptors } from '@nestjs/common';
import { FileInterceptor } from '@nestjs/platform-express';
import { IdempotencyService, MemoryStore, type IdempotencyOptions } from 'nestjs-idempotency';
import { ADAPTERS, expectRefusal, expectReplay, startRoute } from '../support/apps.js';
import { startMessage, MUTATIONS } from '../support/calls.js';
import { typed } from '../support/client.js';
import { numbered, ROUTES } from '../support/entry-points.js';
import { startIdempotency } from '../support/plain.js';
import { down, failureOf, gate, logged, tampered } from '../support/tools.js';

/** Guards that ask `willReplay` and then run `later`, and a store whose calls are listed. */
function watch(module: IdempotencyOptions = {}) {
  const memory = new MemoryStore();
  const seen = {
    answers: [] as boolean[],
    trips: [] as string[],
    isDown: false,
    later: (_context): unknown => undefined,
  };
  let lastKey: string;
  const trip = (name) => (key, claim) => {
    seen.trips.push(name);
    return seen.isDown ? down() : memory[name]((lastKey = key), claim);
  };
  @Injectable()
  class Asks {
    constructor(private readonly idempotency: IdempotencyService) {}
    async canActivate(context) {
      return Boolean(seen.answers.push(await this.idempotency.willReplay(context)));
    }
  }
  const later = { canActivate: async (context) => (await seen.later(context), true) };
  const store = tampered(memory, { get: trip('get'), claim: trip('claim') });
  const spec = {
    module: { store, scope: () => 'ada', ...module },
    decorators: [UseGuards(Asks, later)],
  };
  return Object.assign(seen, { spec, forget: () => memory.delete(lastKey) });
}

describe.each([
  ...ROUTES.slice(0, 2),
  { kind: 'a message handler', start: startMessage },
  ...MUTATIONS,
])('willReplay on $kind', ({ start }) => {
  it('is true for a retry alone, which costs one round trip', async () => {
    const guards = watch();
    const app = await start(numbered, {
      ...guards.spec,
      options: { fingerprint: true, process: 'create' },
    });
    await app.call();
    await failureOf(app.call({ id: 'key-1', data: 'other' }));
    guards.trips.length = 0;
    expect({ retry: await app.call(), answers: guards.answers, trips: guards.trips }).toEqual({
      retry: { run: 1 },
      answers: [false, false, true],
      trips: ['get'],
    });
    expect(app.events.filter(({ type }) => type === 'hit')).toHaveLength(1);
  });

  it.each([
    ['the record goes', (guards) => guards.forget()],
    ['the store goes down', (guards) => (guards.isDown = true)],
  ])('still replays if %s after true', async (_name, strike) => {
    const guards = watch({ onStoreError: 'proceed' });
    const app = await start(numbered, guards.spec);
    await app.call();
    guards.later = () => strike(guards);
    expect({ retry: await app.call(), runs: app.runs }).toEqual({ retry: { run: 1 }, runs: 1 });
  });

  it.each(['tenant', 'scope', 'key', 'fingerprint'])(
    'refuses the call if a later guard changes its %s',
    async (option) => {
      const guards = watch();
      let id = 'a';
      const app = await start(numbered, { ...guards.spec, options: { [option]: () => id } });
      await app.call();
      guards.later = () => (id = 'b');
      expect({
        error: (await failureOf(app.call())).message,
        runs: app.runs,
        warnings: logged('warn'),
      }).toEqual({
        error: expect.stringContaining('used for a different request'),
        runs: 1,
        warnings: [expect.stringContaining('after a guard had asked willReplay()')],
      });
    },
  );

  it('refuses the call if its key has gone by the claim', async () => {
    const guards = watch();
    let key: string | undefined = 'a';
    const app = await start(numbered, { ...guards.spec, options: { key: () => key } });
    await app.call();
    guards.later = () => (key = undefined);
    await failureOf(app.call());
    expect(app.runs).toBe(1);
  });

  it('is false if nothing ties the record to a caller, and says so', async () => {
    const guards = watch({ scope: false, tenant: () => 'acme' });
    const app = await start(numbered, guards.spec);
    await app.call();
    expect({ retry: await app.call(), answers: guards.answers, warnings: logged('warn') }).toEqual({
      retry: { run: 1 },
      answers: [false, false],
      warnings: [expect.stringContaining('its caller has no scope')],
    });
  });

  it('is false while the store is down, and while the first call runs', async () => {
    const [guards, work] = [watch({ onConflict: 'reject' }), gate()];
    const app = await start((given) => work.pass().then(() => numbered(given)), guards.spec);
    const first = app.call();
    await work.reached;
    await failureOf(app.call());
    work.open();
    await first;
    guards.isDown = true;
    await failureOf(app.call());
    expect(guards.answers).toEqual([false, false, false]);
  });
});

describe.each(ADAPTERS)('willReplay with a header key on %s', (adapter) => {
  const signIn = (request) => ((request.user = { id: request.headers['x-user'] }), true);
  const as = (user) => ({ headers: { 'x-user': user } });
  const requestOf = (context) => context.switchToHttp().getRequest();

  async function start(guards) {
    const signedIn = UseGuards({ canActivate: (context) => signIn(requestOf(context)) });
    return startRoute(adapter, numbered, {
      ...guards.spec,
      decorators: [...guards.spec.decorators, signedIn],
    });
  }

  it("is false for another user's key, and for a request with none", async () => {
    const guards = watch({ scope: 'user.id' });
    const app = await start(guards);
    expectReplay(await app.send(as('ada')), await app.send(as('ada')));
    await app.send(as('bob'));
    await app.send({ ...as('ada'), key: null });
    expectRefusal(await app.send({ ...as('ada'), key: '' }), 400, 'KEY_INVALID');
    expect(guards.answers).toEqual([false, true, false, false, false]);
  });

  it.each([
    ['signs in a user who has a record too', (request) => (request.user = { id: 'bob' })],
    ['signs in a user who has none', (request) => (request.user = { id: 'eve' })],
    ['removes the key', (request) => delete request.headers['idempotency-key']],
  ])('gives neither a run nor a replay if a later guard %s', async (_name, change) => {
    const guards = watch({ scope: 'user.id' });
    const app = await start(guards);
    for (const user of ['ada', 'bob']) await app.send(as(user));
    guards.later = (context) => change(requestOf(context));
    expectRefusal(await app.send(as('ada')), 422, 'KEY_REUSED');
    expect(app.runs).toBe(2);
  });

  it('is false if it is asked before the sign-in, and says so', async () => {
    const guards = watch({ strict: true, scope: 'user.id' });
    guards.later = (context) => signIn(requestOf(context));
    const app = await startRoute(adapter, numbered, guards.spec);
    expectReplay(await app.send(as('ada')), await app.send(as('ada')));
    expect({ answers: guards.answers, warnings: logged('warn') }).toEqual({
      answers: [false, false],
      warnings: [expect.stringContaining('Put that guard after')],
    });
  });

  it('is false if the result was not kept', async () => {
    const guards = watch({ maxResponseSize: 1 });
    const app = await startRoute(adapter, numbered, guards.spec);
    await app.send();
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
    expect(guards.answers).toEqual([false, false]);
  });
});

it('is false for an upload that is not parsed yet, whose retry still replays', async () => {
  const guards = watch();
  const decorators = [...guards.spec.decorators, UseInterceptors(FileInterceptor('file'))];
  const app = await startRoute('Express', numbered, { ...guards.spec, decorators });
  const upload = typed(
    'multipart/form-data; boundary=b',
    '--b\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\ntext\r\n--b--\r\n',
  );
  expectReplay(await app.send(upload), await app.send(upload));
  expect({ answers: guards.answers, trips: guards.trips }).toEqual({
    answers: [false, false],
    trips: ['claim', 'claim'],
  });
});

it('is false without Nest, and says what to do', async () => {
  expect({
    answer: await startIdempotency().willReplay({} as never),
    warnings: logged('warn'),
  }).toEqual({
    answer: false,
    warnings: [expect.stringContaining('Put the middleware before')],
  });
});

import { AsyncLocalStorage } from 'node:async_hooks';
import { describe, expect, it } from '@jest/globals';
import {
  ClassSerializerInterceptor,
  Controller,
  HttpCode,
  HttpException,
  Inject,
  Next,
  Post,
  RequestTimeoutException,
  Scope,
  Sse,
  UseFilters,
  UseInterceptors,
} from '@nestjs/common';
import { APP_INTERCEPTOR, REQUEST } from '@nestjs/core';
import { RouteSchema } from '@nestjs/platform-fastify';
import { Exclude } from 'class-transformer';
import { IdempotencyError, Idempotent, isReplay } from 'nestjs-idempotency';
import {
  catchError,
  concatMap,
  finalize,
  from,
  lastValueFrom,
  map,
  mergeMap,
  NEVER,
  of,
  race,
  retry,
  tap,
  timeout,
} from 'rxjs';
import { ADAPTERS, expectRefusal, expectReplay, startApp } from '../support/apps.js';
import { eachStack } from '../support/stacks.js';
import { gate, logged } from '../support/tools.js';
import { until } from '../support/servers/process.js';

class Account {
  @Exclude() password = 'hunter2';
  constructor(readonly id: number) {}
}

const piping = (...operators) => ({
  intercept: (_context, next) => next.handle().pipe(...operators),
});

/** A timeout interceptor that fires once, when the test says so. */
function timeoutAt(moment: Promise<unknown>) {
  let isArmed = true;
  const fire = from(moment).pipe(
    mergeMap(() => ((isArmed = false), Promise.reject(new RequestTimeoutException()))),
  );
  return UseInterceptors({
    intercept: (_context, next) => (isArmed ? race(next.handle(), fire) : next.handle()),
  });
}

eachStack(({ adapter, route, app: startApp }) => {
  it('keeps CORS and request ids fresh', async () => {
    let id = 0;
    const app = await route(() => ({}), {
      setUp(nest) {
        nest.enableCors({ origin: true });
        nest.use((_req, res, next) => (res.setHeader('x-request-id', ++id), next()));
      },
    });
    await app.send({ headers: { origin: 'https://a.example' } });
    const { headers, replayed } = await app.send({ headers: { origin: 'https://b.example' } });
    expect({
      origin: headers['access-control-allow-origin'],
      id: headers['x-request-id'],
      replayed,
    }).toEqual({ origin: 'https://b.example', id: '2', replayed: true });
  });

  it('replays what serializers and envelopes wrote, once, and tells outer interceptors', async () => {
    const [inner, outer]: unknown[][] = [[], []];
    const audit = {
      intercept: (context, next) =>
        next.handle().pipe(
          tap((body) => outer.push({ body, isReplay: isReplay(context) })),
          map((data) => ({ data })),
        ),
    };
    const app = await route(({ run }) => new Account(run), {
      providers: [{ provide: APP_INTERCEPTOR, useValue: audit }],
      decorators: [
        UseInterceptors(piping(tap((body) => inner.push(body))), ClassSerializerInterceptor),
      ],
    });
    const first = await app.send();
    expectReplay(first, await app.send());
    await until('the audit', () => outer.length === 2);
    expect({ text: first.text, inner, outer }).toEqual({
      text: '{"data":{"id":1}}',
      inner: [{ id: 1 }],
      outer: [
        { body: { id: 1 }, isReplay: false },
        { body: { data: { id: 1 } }, isReplay: true },
      ],
    });
    expect(logged('error')).toEqual([]);
  });

  it('throws to outer interceptors on the replay of a thrown response', async () => {
    const statuses: number[] = [];
    const app = await route(() => Promise.reject(new HttpException('declined', 402)), {
      providers: [
        {
          provide: APP_INTERCEPTOR,
          useValue: piping(tap({ error: (error) => statuses.push(error.getStatus()) })),
        },
      ],
    });
    expectReplay(await app.send(), await app.send());
    await until('the second error', () => statuses.length === 2);
    expect({ statuses, errors: logged('error') }).toEqual({ statuses: [402, 402], errors: [] });
  });

  it('does not free the key when an interceptor times out after the handler', async () => {
    let failures = 1;
    const flaky = piping(
      concatMap((data) => (failures-- > 0 ? NEVER.pipe(timeout(1)) : [{ data }])),
    );
    const app = await route(({ run, res }) => (res.status(202).header('x-own', 'yes'), { run }), {
      decorators: [UseInterceptors(flaky)],
    });
    expect((await app.send()).status).toBe(500);
    const { status, json, headers, replayed } = await app.send();
    expect({ status, json, ownHeader: headers['x-own'], replayed, runs: app.runs }).toEqual({
      status: 202,
      json: { data: { run: 1 } },
      ownHeader: 'yes',
      replayed: true,
      runs: 1,
    });
  });

  it('does not free the key when the result cannot be serialized', async () => {
    const cycle: unknown[] = [];
    cycle.push(cycle);
    const app = await route(() => cycle);
    expect((await app.send()).status).toBe(500);
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
    expect(app.runs).toBe(1);
  });

  it('lets a retrying interceptor rerun a handler that failed, but not one that succeeded', async () => {
    const failing = await route(
      ({ run }) => (run < 3 ? Promise.reject(new Error('flaky')) : { run }),
      { decorators: [UseInterceptors(piping(retry(2)))] },
    );
    expectReplay(await failing.send(), await failing.send());
    expect(failing.runs).toBe(3);

    const succeeding = await route(() => ({}), {
      options: { onAbandoned: 'reject' },
      decorators: [
        UseInterceptors(
          piping(
            map(() => JSON.parse('{')),
            retry(2),
          ),
        ),
      ],
    });
    await succeeding.send();
    await succeeding.send();
    expect(succeeding.runs).toBe(1);
  });

  it('asks a selector that has thrown again when an interceptor retries', async () => {
    let asked = 0;
    const scope = () => {
      if (++asked === 1) throw new Error('not yet');
      return 'ann';
    };
    const app = await route(() => 'ran', {
      options: { scope },
      decorators: [UseInterceptors(piping(retry(1)))],
    });
    expect({ text: (await app.send()).text, runs: app.runs }).toEqual({ text: 'ran', runs: 1 });
  });

  it("does not take a second try's refusal for the status of the first", async () => {
    const work = gate();
    const app = await route(() => work.pass().then(() => ({ paid: true })), {
      decorators: [timeoutAt(work.reached), UseInterceptors(piping(retry(1)))],
    });
    expect((await app.send()).status).toBe(409);
    work.open();
    await app.seen('complete');
    const { status, headers, json } = await app.send();
    expect({ status, retryAfter: headers['retry-after'], json, runs: app.runs }).toEqual({
      status: 200,
      json: { paid: true },
      runs: 1,
    });
  });

  it("keeps a callback's key when an interceptor outside ours fails after the handler has returned", async () => {
    const work = gate();
    let hasFailed = false;
    const failOnce = piping(map(() => hasFailed || ((hasFailed = true), JSON.parse('{'))));
    const app = await route(
      ({ res }) => void work.pass().then(() => void res.status(201).send('paid')),
      {
        ownsResponse: true,
        providers: [{ provide: APP_INTERCEPTOR, useValue: failOnce }],
      },
    );
    expect((await app.send()).status).toBe(500);
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    work.open();
    await app.seen('complete');
    const { status, text } = await app.send();
    expect({ status, text, runs: app.runs }).toEqual({ status: 201, text: 'paid', runs: 1 });
  });

  it('replays to an outer interceptor that retries a 409', async () => {
    const [work, refused, finished] = [gate(), gate(), gate()];
    const patient = {
      intercept: (context, next) =>
        next.handle().pipe(
          retry({ delay: refused.pass }),
          finalize(() => isReplay(context) && void finished.pass()),
        ),
    };
    const app = await route(() => work.pass().then(Math.random), {
      providers: [{ provide: APP_INTERCEPTOR, useValue: patient }],
    });
    const pending = app.send();
    await work.reached;
    const second = app.send();
    await refused.reached;
    work.open();
    const first = await pending;
    refused.open();
    expectReplay(first, await second);
    await finished.reached;
  });

  it("does not take a soft timeout's answer for the result", async () => {
    const work = gate();
    const soft = {
      intercept: (_, next) =>
        from(Promise.race([lastValueFrom(next.handle()), work.reached.then(() => 'pending')])),
    };
    const app = await route(() => work.pass().then(() => JSON.parse('{')), {
      decorators: [UseInterceptors(soft)],
    });
    expect((await app.send()).text).toBe('pending');
    expect(app.events.map(({ type }) => type)).toEqual(['miss']);
    work.open();
    await app.seen('skip');
    expect(await app.service.inspect('key-1', { from: 'header' })).toBeUndefined();
  });

  it('keeps the late answer of a @Res() handler although an interceptor failed before it', async () => {
    const work = gate();
    const app = await route(
      ({ res }) => void work.pass().then(() => void res.status(201).send('late')),
      {
        ownsResponse: true,
        decorators: [UseInterceptors(piping(map((result: { id: number }) => result.id)))],
      },
    );
    expect((await app.send()).status).toBe(500);
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    work.open();
    await app.seen('complete');
    const { text } = await app.send();
    expect({ text, runs: app.runs }).toEqual({ text: 'late', runs: 1 });
  });

  async function afterTimeout(finish, spec = {}, decorators: MethodDecorator[] = []) {
    const work = gate();
    const app = await route(
      (given) => (given.res.header('x-early', 'yes'), work.pass().then(() => finish(given))),
      {
        ...spec,
        decorators: [timeoutAt(work.reached), ...decorators],
      },
    );
    expect((await app.send()).status).toBe(408);
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    work.open();
    await until('the handler to end', () =>
      app.events.some(({ type }) => type === 'complete' || type === 'skip'),
    );
    return Object.assign(await app.send(), { runs: app.runs });
  }

  it('gives the real result after a timeout, with the status and headers that the handler set', async () => {
    const answer = await afterTimeout(
      ({ res }) => (res.status(202).header('x-late', 'yes'), { at: new Date(0) }),
    );
    expect(answer).toMatchObject({
      status: 202,
      replayed: true,
      runs: 1,
      headers: { 'x-early': 'yes', 'x-late': 'yes' },
    });
    expect(answer.json).toEqual({ at: '1970-01-01T00:00:00.000Z' });
  });

  it('gives what a @Res() handler wrote after a timeout', async () => {
    const answer = await afterTimeout(
      ({ res }) => void res.status(201).type('text/csv').send('a,b'),
      { ownsResponse: true },
    );
    expect(answer).toMatchObject({
      status: 201,
      replayed: true,
      runs: 1,
      headers: { 'x-early': 'yes', 'content-type': expect.stringContaining('csv') },
    });
    expect(answer.text).toBe('a,b');
  });

  it.each([false, true])('keeps a redirect after a timeout (@Res(): %s)', async (ownsResponse) => {
    const answer = await afterTimeout(
      // Fastify takes the status that is already set.
      ({ res }) =>
        void (adapter === 'Fastify' ? res.redirect('/paid') : res.redirect(303, '/paid')),
      { ownsResponse },
      [HttpCode(303)],
    );
    expect(answer).toMatchObject({ status: 303, runs: 1, headers: { location: '/paid' } });
  });

  if (adapter === 'Fastify') {
    it("filters what is sent after a timeout by the schema of the handler's status", async () => {
      const response = { 201: { type: 'object', properties: { id: { type: 'number' } } } };
      const answer = await afterTimeout(
        ({ res }) => void res.send({ id: 1, secret: 'hidden' }),
        { ownsResponse: true },
        [HttpCode(201), RouteSchema({ response })],
      );
      expect({ status: answer.status, json: answer.json }).toEqual({
        status: 201,
        json: { id: 1 },
      });
    });
  }

  it('keeps a 402 that is thrown after a timeout, and frees the key after a bug', async () => {
    const declined = await afterTimeout(() =>
      Promise.reject(new HttpException({ declined: true }, 402)),
    );
    expect(declined).toMatchObject({ status: 402, runs: 1 });
    expect(declined.json).toEqual({ declined: true });
    const retried = await afterTimeout(({ run }) =>
      run === 1 ? Promise.reject(new Error('bug')) : 'second',
    );
    expect({ text: retried.text, runs: retried.runs }).toEqual({ text: 'second', runs: 2 });
  });

  it('leaks no hidden field after a timeout', async () => {
    const serialized = [UseInterceptors(ClassSerializerInterceptor)];
    const { text } = await afterTimeout(() => ({ deep: [new Account(1)] }), {}, serialized);
    expect(text).toBe('{"deep":[{"id":1}]}');
  });

  it.each([false, true])(
    'holds the key while the handler outlasts timeout middleware (@Res(): %s)',
    async (ownsResponse) => {
      const work = gate();
      const app = await route(
        async ({ res }) => {
          setImmediate(() => res.status(503).send('too slow'));
          await work.pass();
          res.status(201);
          return ownsResponse ? void res.send({ real: true }) : { real: true };
        },
        { ownsResponse },
      );
      expect((await app.send()).status).toBe(503);
      expectRefusal(await app.send(), 409, 'KEY_IN_USE');
      work.open();
      await app.seen('complete');
      const { status, json } = await app.send();
      expect({ status, json, runs: app.runs }).toEqual({
        status: 201,
        json: { real: true },
        runs: 1,
      });
    },
  );

  it("keeps the app's AsyncLocalStorage", async () => {
    const storage = new AsyncLocalStorage();
    const enter = {
      intercept: (context, next) =>
        storage.run(context.getArgs()[0].headers['idempotency-key'], () => next.handle()),
    };
    const app = await route(() => storage.getStore(), { decorators: [UseInterceptors(enter)] });
    const answers = await Promise.all(['a', 'b', 'c'].map((key) => app.send({ key })));
    expect(answers.map(({ text }) => text)).toEqual(['a', 'b', 'c']);
  });

  it('protects a request-scoped controller, and leaves an event stream alone', async () => {
    let runs = 0;
    @Controller({ scope: Scope.REQUEST })
    @Idempotent()
    class Scoped {
      constructor(@Inject(REQUEST) private readonly request) {}
      @Post('things') create() {
        return { url: this.request.url, run: ++runs };
      }
      @Sse('events') events() {
        return of({ data: ++runs });
      }
    }
    const app = await startApp({ controllers: [Scoped] });
    expectReplay(await app.send(), await app.send());
    for (const run of [2, 3]) {
      expect((await app.send({ method: 'GET', path: '/events' })).text).toContain(`data: ${run}`);
    }
  });
});

/** It sets no status. */
const silentFilter = { catch: (_error, host) => host.switchToHttp().getResponse().send({}) };

it('stores no refusal of a route that a protected one has reached by next()', async () => {
  let tries = 0;
  @Controller()
  @UseFilters(silentFilter)
  class Chained {
    @Post('things') @Idempotent() first(@Next() next) {
      next();
    }
    @Post('things') second() {
      if (++tries > 1) return { tries };
      throw new IdempotencyError('IDEMPOTENCY_KEY_IN_USE', 'Still running.', { retryAfter: 1000 });
    }
  }
  const app = await startApp('Express', {
    controllers: [Chained],
    providers: [{ provide: APP_INTERCEPTOR, useValue: piping(tap()) }],
  });
  expect((await app.send()).status).toBe(409);
  expect(await app.send()).toMatchObject({ status: 201, json: { tries: 2 } });
});

describe.each(ADAPTERS)('a refusal on a route that is not protected (%s)', (adapter) => {
  /** Only the first try is refused. The second route is not protected because the request has no key. */
  async function send(path, interceptor?) {
    let tries = 0;
    const refusedOnce = () => {
      if (++tries > 1) return { tries };
      throw new IdempotencyError('IDEMPOTENCY_KEY_IN_USE', 'Still running.', { retryAfter: 1000 });
    };
    @Controller()
    @UseFilters(silentFilter)
    class Unprotected {
      @Post('plain') plain() {
        return refusedOnce();
      }
      @Post('keyless') @Idempotent({ required: false }) keyless() {
        return refusedOnce();
      }
    }
    const app = await startApp(adapter, {
      controllers: [Unprotected],
      providers: interceptor ? [{ provide: APP_INTERCEPTOR, useValue: interceptor }] : [],
    });
    return app.send({ path, key: null });
  }

  describe.each(['/plain', '/keyless'])('%s', (path) => {
    it('leaves nothing on the success of a second try', async () => {
      const { status, json, headers } = await send(path, piping(retry(1)));
      expect({ status, json }).toEqual({ status: 201, json: { tries: 2 } });
      expect(headers).not.toHaveProperty('retry-after');
      expect(headers).not.toHaveProperty('idempotency-error-code');
    });

    it.each([
      ['alone', undefined],
      ['behind a global interceptor', piping(tap())],
      [
        'in another exception',
        piping(catchError((error) => Promise.reject(new HttpException(error.message, 409)))),
      ],
    ])('keeps its status %s, if a filter sets none', async (_name, interceptor) => {
      expect((await send(path, interceptor)).status).toBe(409);
    });

    it('keeps a status that an interceptor has given it', async () => {
      const unavailable = {
        intercept: (context, next) =>
          next
            .handle()
            .pipe(tap({ error: () => context.switchToHttp().getResponse().status(503) })),
      };
      expect((await send(path, unavailable)).status).toBe(503);
    });

    it.each([
      [undefined, 201],
      [409, 409],
    ])("does not decide the status of an interceptor's fallback (%s)", async (own, status) => {
      const fallback = {
        intercept: (context, next) =>
          next.handle().pipe(
            catchError(() => {
              if (own) context.switchToHttp().getResponse().status(own);
              return of({ queued: true });
            }),
          ),
      };
      expect(await send(path, fallback)).toMatchObject({ status, json: { queued: true } });
    });
  });
});

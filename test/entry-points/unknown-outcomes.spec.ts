// Work that may have been rolled back is never reported as done, and work that may have happened is not repeated blindly.
import { describe, expect, it } from '@jest/globals';
import {
  Catch,
  Controller,
  HttpException,
  Post,
  UseFilters,
  UseInterceptors,
} from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import express from 'express';
import { Idempotent, IdempotentWebhook, MemoryStore } from 'nestjs-idempotency';
import {
  catchError,
  concatMap,
  defer,
  firstValueFrom,
  from,
  lastValueFrom,
  of,
  retry,
  tap,
  timeout,
  TimeoutError,
} from 'rxjs';
import { collect } from '../on-call/support.js';
import { ADAPTERS, expectRefusal, expectReplay, startApp, startRoute } from '../support/apps.js';
import { MUTATIONS, startMessage, startMethod, type CallSpec } from '../support/calls.js';
import { HANDLERS, numbered, ROUTES } from '../support/entry-points.js';
import { listen, PLAIN_SERVERS, startIdempotency, startPlainRoute } from '../support/plain.js';
import { until } from '../support/servers/process.js';
import { down, failureOf, gate, logged, tampered } from '../support/tools.js';

const INTERCEPTED = [
  ...ROUTES.slice(0, 2),
  { kind: 'a message handler', start: startMessage },
  ...MUTATIONS,
];
const withTakeover = ({ run, attempt }) => ({ run, takeover: attempt.takeover });

/** The ways in which apps write an interceptor that commits once the handler has ended. */
const COMMITTING: [string, (next, commit) => unknown][] = [
  ['from(promise)', (next, commit) => from(lastValueFrom(next.handle()).then(commit))],
  ['of(promise)', (next, commit) => of(lastValueFrom(next.handle()).then(commit))],
  ['firstValueFrom', (next, commit) => from(firstValueFrom(next.handle()).then(commit))],
];

const failingOnce = () => {
  let calls = 0;
  return (result) => (++calls === 1 ? down() : result);
};

describe.each(INTERCEPTED)('an interceptor on $kind', ({ start }) => {
  const around = (intercept, options = {}): CallSpec => ({
    decorators: [UseInterceptors({ intercept: (_context, next) => intercept(next) })],
    options,
  });

  it.each(COMMITTING)('whose commit fails leaves the outcome unknown: %s', async (_name, wrap) => {
    const commit = failingOnce();
    const app = await start(
      numbered,
      around((next) => wrap(next, commit), { onAbandoned: 'reject' }),
    );
    await failureOf(app.call());
    const refusal = await until('the key to be abandoned', async () => {
      const { message } = await failureOf(app.call());
      return !message.includes('still running') && message;
    });
    expect({ refusal, runs: app.runs }).toEqual({
      refusal: expect.stringContaining('may or may not have taken effect'),
      runs: 1,
    });
    const [{ ref }] = await collect<{ ref }>(app.service.list({ state: 'abandoned' }));
    expect(logged('error')).toContainEqual(expect.stringContaining(`Its ref is ${ref} `));
  });

  it('whose commit fails lets a handler that takes its attempt run again, as a takeover', async () => {
    const commit = failingOnce();
    const app = await start(
      withTakeover,
      around((next) => COMMITTING[0][1](next, commit)),
    );
    await failureOf(app.call());
    const retried = await until('the retry', () => app.call().catch(() => false));
    expect([retried, await app.call()]).toEqual(Array(2).fill({ run: 2, takeover: true }));
  });

  it('keeps the key in use until it has committed, and the caller waits for the record', async () => {
    const committing = gate();
    const commit = (result) => committing.pass().then(() => result);
    const app = await start(
      numbered,
      around((next) => COMMITTING[0][1](next, commit), { onConflict: 'reject' }),
    );
    const first = app.call();
    await committing.reached;
    expect((await failureOf(app.call())).message).toContain('still running');
    committing.open();
    expect([await first, await app.call()]).toEqual([{ run: 1 }, { run: 1 }]);
  });

  it('that times out does not undo the work', async () => {
    const slow = gate();
    const app = await start(
      ({ run }) => slow.pass().then(() => ({ run })),
      around((next) => (app.runs ? next.handle() : next.handle().pipe(timeout(50)))),
    );
    await failureOf(app.call());
    slow.open();
    await app['seen']('complete');
    expect(await app.call()).toEqual({ run: 1 });
  });
});

it("a replay closes an interceptor's transaction without waiting for a slow client", async () => {
  const [client, closed] = [gate(), gate()];
  const slowly = (request, response, next) => {
    const end = response.end.bind(response);
    if (request.headers['x-request-id']) {
      response.end = (body) => (response.flushHeaders(), client.pass().then(() => end(body)));
    }
    next();
  };
  const intercept = (_context, next) =>
    next.handle().pipe(tap({ error: () => void closed.pass() }));
  const app = await startRoute('Express', numbered, {
    middleware: [slowly],
    decorators: [UseInterceptors({ intercept })],
  });
  const first = await app.send();
  const replay = app.send({ headers: { 'x-request-id': 'slow' } });
  await closed.reached;
  client.open();
  expectReplay(first, await replay);
});

it("a message's interceptor that tries again after its commit has failed does not wait for itself", async () => {
  const commit = failingOnce();
  const intercept = (_context, next) =>
    next.handle().pipe(
      concatMap(async (result) => commit(result)),
      retry(1),
    );
  const app = await startMessage(withTakeover, { decorators: [UseInterceptors({ intercept })] });
  expect(await app.call()).toEqual({ run: 2, takeover: true });
});

it("records a message that an interceptor of a hybrid app's microservice has tried again", async () => {
  const app = await startMessage((given) => (given.run === 1 ? down() : numbered(given)), {
    options: { onConflict: 'reject' },
    microserviceInterceptor: { intercept: (_context, next) => next.handle().pipe(retry(1)) },
  });
  expect([await app.call(), await app.call()]).toEqual([{ run: 2 }, { run: 2 }]);
});

describe.each(ADAPTERS)('on %s', (adapter) => {
  const PLACES: [string, (interceptor) => object][] = [
    ['on the route', (interceptor) => ({ decorators: [UseInterceptors(interceptor)] })],
    ['for the app', (useValue) => ({ providers: [{ provide: APP_INTERCEPTOR, useValue }] })],
  ];

  describe.each(PLACES)('an interceptor %s', (place, bind) => {
    it('whose commit fails long after the client has hung up leaves the outcome unknown', async () => {
      const [committing, client] = [gate(), new AbortController()];
      const intercept = (_context, next) =>
        COMMITTING[1][1](next, () => committing.pass().then(down));
      const options = { lease: 150, onAbandoned: 'reject' } as const;
      const app = await startRoute(adapter, numbered, { ...bind({ intercept }), options });
      const first = failureOf(app.send({ signal: client.signal }));
      await committing.reached;
      client.abort();
      await first;
      // Nothing happens, so there is nothing to wait for but time.
      await new Promise((resolve) => setTimeout(resolve, 400));
      committing.open();
      await app.seen('lease-lost');
      expect(app.events.map(({ type }) => type)).not.toContain('complete');
    });

    it('closes its transaction on a replay', async () => {
      const seen: string[] = [];
      const intercept = (_context, next) => {
        seen.push('begin');
        return next
          .handle()
          .pipe(tap({ next: () => seen.push('commit'), error: () => seen.push('rollback') }));
      };
      const app = await startRoute(adapter, numbered, bind({ intercept }));
      expectReplay(await app.send(), await app.send());
      // One that comes before ours is given the replay as a result.
      const ending = place === 'for the app' ? 'commit' : 'rollback';
      expect(seen).toEqual(['begin', 'commit', 'begin', ending]);
    });

    it.each([201, 402])('ends on the replay of a %i, and no filter runs', async (status) => {
      const seen = { ended: 0, filtered: 0 };
      @Catch()
      class Filter {
        catch(_error, host) {
          seen.filtered++;
          host.switchToHttp().getResponse().status(status).send('declined');
        }
      }
      const intercept = (_context, next) =>
        of(lastValueFrom(next.handle()).finally(() => seen.ended++));
      const handle = () =>
        status === 201 ? 'paid' : Promise.reject(new HttpException('no', status));
      const spec = { decorators: [], ...bind({ intercept }) };
      const app = await startRoute(adapter, handle, {
        ...spec,
        decorators: [UseFilters(Filter), ...spec.decorators],
      });
      expectReplay(await app.send(), await app.send());
      await until('the interceptor to end', () => seen.ended === 2);
      await new Promise(setImmediate);
      expect({ ...seen, errors: logged('error') }).toEqual({
        ended: 2,
        filtered: status === 201 ? 0 : 1,
        errors: [],
      });
    });
  });

  it('an interceptor that answers errors itself cannot change a replay', async () => {
    const intercept = (context, next) =>
      next
        .handle()
        .pipe(catchError(() => of(void context.switchToHttp().getResponse().status(500))));
    const app = await startRoute(adapter, numbered, {
      decorators: [UseInterceptors({ intercept })],
      onFastify: (fastify) =>
        fastify.addHook('onSend', () => new Promise((done) => setTimeout(done, 5))),
    });
    expectReplay(await app.send(), await app.send());
  });

  it.each([2, Infinity])('an interceptor that tries a replay %d more times ends', async (count) => {
    const seen = { open: 0, ended: 0 };
    const close = () => seen.open--;
    const intercept = (_context, next) =>
      defer(() => (seen.open++, next.handle())).pipe(
        tap({ next: close, error: close }),
        retry(count),
        tap({ finalize: () => seen.ended++ }),
      );
    const app = await startRoute(adapter, numbered, {
      decorators: [UseInterceptors({ intercept })],
    });
    expectReplay(await app.send(), await app.send());
    await until('the interceptor to end', () => seen.ended === 2);
    // Only a try that gets no error ends an endless retry.
    expect(seen.open).toBe(count === Infinity ? 1 : 0);
  });

  it('after a crash, a retry repeats only a webhook', async () => {
    const runs: string[] = [];
    @Controller()
    class Shop {
      @Post('pay') @Idempotent() pay() {
        runs.push('pay');
      }
      @Post('hook') @IdempotentWebhook({ key: 'body.id', process: 'hook' }) hook() {
        runs.push('hook');
      }
    }
    const app = await startApp(adapter, { module: { store: afterCrash() }, controllers: [Shop] });
    expectRefusal(await app.send({ path: '/pay' }), 410, 'OUTCOME_UNKNOWN');
    await app.send({ path: '/hook', body: { id: 1 } });
    expect(runs).toEqual(['hook']);
  });
});

/** A store in which each key that is asked for was left behind by a process that died. */
function afterCrash() {
  const memory = new MemoryStore();
  const claim = async (key, given) => {
    await memory.claim(key, { ...given, token: 'dead', lease: 1, mayTakeOver: false });
    await until('the lapse', async () => (await memory.get(key))?.state !== 'running');
    return memory.claim(key, given);
  };
  return tampered(memory, { claim });
}

describe.each(PLAIN_SERVERS)('on plain %s', (name) => {
  it('a retry after a crash is refused', async () => {
    const app = await startPlainRoute(name, numbered, { module: { store: afterCrash() } });
    expectRefusal(await app.send(), 410, 'OUTCOME_UNKNOWN');
  });

  it("a timeout's 503 keeps the key while the handler runs, and the handler's own frees it", async () => {
    const slow = gate();
    const timesOut = (request, response, next) => {
      const answer = () => setTimeout(() => response.writeHead(503).end());
      if (request.headers['x-timeout']) void slow.reached.then(answer);
      next();
    };
    const handle = async ({ run, res }) => {
      if (run === 1) {
        await new Promise((resolve) => setTimeout(resolve, 1)).then(() => void res.status(503));
      } else await slow.pass();
      return { run };
    };
    const app = await startPlainRoute(name, handle, { middleware: [timesOut] });
    const statuses = [(await app.send()).status];
    statuses.push(
      (await app.send({ headers: { 'x-timeout': 'yes' } })).status,
      (await app.send()).status,
    );
    slow.open();
    await app.seen('complete');
    expect({ statuses, runs: app.runs }).toEqual({ statuses: [503, 503, 409], runs: 2 });
  });
});

it("a timeout's error that reaches Express's own error page keeps the key too", async () => {
  const slow = gate();
  const timesOut = (_request, _response, next) => {
    void slow.reached.then(() => setTimeout(() => next({ status: 503 }), 1));
    next();
  };
  const app = await listen(
    express().use(timesOut, startIdempotency().middleware(), (_request, response) => {
      void slow.pass().then(() => response.send('late'));
    }),
  );
  expect([(await app.send()).status, (await app.send()).status]).toEqual([503, 409]);
  slow.open();
});

it("a handler's own 503 is not taken for that page because of its security policy", async () => {
  const app = await listen(
    express().use(startIdempotency().middleware(), (_request, response) => {
      response.set('content-security-policy', "default-src 'none'").status(503).json({});
    }),
  );
  expect([(await app.send()).status, (await app.send()).status]).toEqual([503, 503]);
});

describe('a decorator above @Idempotent()', () => {
  const wrapping =
    (around: (call: (input?) => Promise<unknown>, input) => unknown): MethodDecorator =>
    (_target, _name, descriptor: PropertyDescriptor) => {
      const method = descriptor.value;
      descriptor.value = function (...args) {
        const [first, ...rest] = args;
        return around((input = first) => method.call(this, input, ...rest), first);
      };
      for (const key of Reflect.getMetadataKeys(method)) {
        Reflect.defineMetadata(key, Reflect.getMetadata(key, method), descriptor.value);
      }
      Object.defineProperty(descriptor.value, 'name', { value: method.name });
    };

  it.each(HANDLERS.filter(({ kind }) => !/middleware|plugin/.test(kind)))(
    'frees the key if it fails, on $kind',
    async ({ start }) => {
      const commit = failingOnce();
      const app = await start(withTakeover, {
        decorators: [wrapping(async (call) => commit(await call()))],
      });
      await failureOf(app.call());
      expect([await app.call(), await app.call()]).toEqual(
        Array(2).fill({ run: 2, takeover: false }),
      );
    },
  );

  it("on a method still runs for a replay, so that it can check the caller's rights", async () => {
    let isAllowed = true;
    const app = await startMethod(numbered, {
      decorators: [wrapping((call) => (isAllowed ? call() : down()))],
    });
    await app.call();
    isAllowed = false;
    await expect(app.call()).rejects.toThrow('down');
  });

  it('on a method abandons the key by timing out during a commit', async () => {
    const timesOut = (call) =>
      app.runs ? call() : call().then(() => Promise.reject(new TimeoutError()));
    const app = await startMethod(withTakeover, { decorators: [wrapping(timesOut)] });
    await failureOf(app.call());
    expect(await app.call()).toEqual({ run: 2, takeover: true });
  });

  it('on a method leaves the key done under transactional: false', async () => {
    const commit = failingOnce();
    const app = await startMethod(numbered, {
      options: { transactional: false },
      decorators: [wrapping((call) => call().then(commit))],
    });
    await failureOf(app.call());
    expect(await app.call()).toEqual({ run: 1 });
  });

  it('on a method may call it with several keys', async () => {
    const forEach = async (call) => [await call({ id: 'a' }), await call({ id: 'b' })];
    const app = await startMethod(numbered, { decorators: [wrapping(forEach)] });
    const callAll = () => app.app.get<{ create() }>(app.Things).create();
    expect([await callAll(), await callAll()]).toEqual(Array(2).fill([{ run: 1 }, { run: 2 }]));
  });

  it('on a method decides for a key that it calls twice at once', async () => {
    const commit = failingOnce();
    const twice = (call, input) => Promise.all([call(input), call(input)]).then(commit);
    const app = await startMethod(numbered, { decorators: [wrapping(twice)] });
    await expect(app.call()).rejects.toThrow('down');
    expect([await app.call(), await app.call()].flat()).toEqual(Array(4).fill({ run: 2 }));
  });

  it('on a method may try again with a copy of its input', async () => {
    const commit = failingOnce();
    const tryOnce = (call, input) => call({ ...input }).then(commit);
    const app = await startMethod((given) => (given.run === 1 ? down() : numbered(given)), {
      decorators: [
        wrapping((call, input) => tryOnce(call, input).catch(() => tryOnce(call, input))),
      ],
    });
    await failureOf(app.call());
    expect(await app.call()).toEqual({ run: 3 });
  });

  it('on a method may try again after a failed commit', async () => {
    const commit = failingOnce();
    const app = await startMethod(numbered, {
      decorators: [
        wrapping((call) => call().catch(() => call())),
        wrapping((call) => call().then(commit)),
      ],
    });
    expect([await app.call(), await app.call()]).toEqual([{ run: 2 }, { run: 2 }]);
  });

  function queue() {
    const waiting: (() => void)[] = [];
    let isBusy = false;
    return (call) =>
      new Promise((resolve) => {
        const start = () => resolve(call().finally(() => waiting.shift()?.()));
        if (isBusy) waiting.push(start);
        else start();
        isBusy = true;
      });
  }

  it('on a method may queue duplicates, and copy their input', async () => {
    const queued = queue();
    const audited = (call, input) => queued(() => call({ ...input })).then((result) => result);
    const app = await startMethod(numbered, { decorators: [wrapping(audited)] });
    expect(await Promise.all([app.call(), app.call(), app.call()])).toEqual(
      Array(3).fill({ run: 1 }),
    );
  });

  it('on a method may queue calls, and start each from the one before', async () => {
    const queued = queue();
    const commit = (result) => (result.run === 2 ? down() : result);
    const app = await startMethod(numbered, {
      decorators: [wrapping((call) => (app.runs > 1 ? call() : queued(() => call().then(commit))))],
    });
    const [a, b] = [{ id: 'a' }, { id: 'b' }];
    await Promise.allSettled([app.call(a), app.call(a), app.call(b)]);
    expect([await app.call(a), await app.call(b)]).toEqual([{ run: 1 }, { run: 3 }]);
  });

  it('on a method does not free the key by giving up on work that goes on', async () => {
    const slow = gate();
    const givesUp = (call) => (app.runs ? call() : Promise.race([call(), slow.reached.then(down)]));
    const app = await startMethod(({ run }) => slow.pass().then(() => run), {
      decorators: [wrapping(givesUp)],
    });
    await failureOf(app.call());
    slow.open();
    expect(await app.call()).toBe(1);
  });
});

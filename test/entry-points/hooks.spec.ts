import { describe, expect, it } from '@jest/globals';
import {
  ClassSerializerInterceptor,
  ForbiddenException,
  GatewayTimeoutException,
  UseInterceptors,
} from '@nestjs/common';
import { Exclude } from 'class-transformer';
import type { ReplayedResponse } from 'nestjs-idempotency';
import { mergeMap, of } from 'rxjs';
import { ADAPTERS, expectRefusal, startRoute } from '../support/apps.js';
import { startMessage } from '../support/calls.js';
import { numbered, VALUE_CALLS } from '../support/entry-points.js';
import { startIdempotency } from '../support/plain.js';
import { eachServer } from '../support/stacks.js';
import { down, failureOf, logged } from '../support/tools.js';

const secondTimeOk = ({ run }) => ({ run, ok: run > 1 });

describe.each(VALUE_CALLS)('on $kind', ({ start }) => {
  it.each([
    ['synchronous', ({ ok }) => ok],
    ['async', async ({ ok }) => ok],
  ])('a %s recordIf frees the key of a failure, and still returns it', async (_name, recordIf) => {
    const app = await start(secondTimeOk, { options: { recordIf } });
    expect({ failed: await app.call(), again: await app.call(), retry: await app.call() }).toEqual({
      failed: { run: 1, ok: false },
      again: { run: 2, ok: true },
      retry: { run: 2, ok: true },
    });
  });

  it('a recordIf that rejects fails the call, whose work does not run again', async () => {
    const app = await start(numbered, { options: { recordIf: down } });
    const { message } = await failureOf(app.call());
    expect({ reason: `${message} ${logged('error').join()}`, retry: await app.call() }).toEqual({
      reason: expect.stringContaining('The recordIf option of'),
      retry: { run: 1 },
    });
  });

  it("the module's onReplay changes each replay, and not the record", async () => {
    const onReplay = async (value) => ({ ...value, seen: (value.seen ?? 0) + 1 });
    const app = await start(numbered, { module: { onReplay } });
    expect({ first: await app.call(), second: await app.call(), third: await app.call() }).toEqual({
      first: { run: 1 },
      second: { run: 1, seen: 1 },
      third: { run: 1, seen: 1 },
    });
  });

  it('an onReplay that rejects fails that call, and the key stays done', async () => {
    const outcomes = [down];
    const app = await start(numbered, { options: { onReplay: () => outcomes.pop()?.() } });
    await app.call();
    await failureOf(app.call());
    expect({ retry: await app.call(), runs: app.runs }).toEqual({ retry: { run: 1 }, runs: 1 });
  });
});

it.each(VALUE_CALLS)(
  'records no failure for which recordIf gives undefined, on $kind',
  async ({ start }) => {
    const app = await start(({ run }) => (run === 1 ? { error: 'declined' } : { ok: true, run }), {
      options: { recordIf: ({ ok }) => ok },
    });
    expect([await app.call(), await app.call(), await app.call()]).toEqual([
      { error: 'declined' },
      { ok: true, run: 2 },
      { ok: true, run: 2 },
    ]);
    expect(logged('warn')).toEqual([expect.stringContaining('gave undefined')]);
  },
);

it('gives the hooks each value of a stream', async () => {
  const app = await startMessage(({ run }) => of(run, 5), {
    options: { recordIf: (value: number) => value > 1, onReplay: (value: number) => value * 10 },
  });
  for (const _run of [1, 2]) await app.call();
  expect({ last: await app.call(), runs: app.runs }).toEqual({ last: 50, runs: 2 });
});

it("uses each service call's own hooks, and gives them no step", async () => {
  const idempotency = startIdempotency({ onReplay: () => 'changed' });
  const resumed = (attempt) => attempt.step('charge', () => 'charged');
  await idempotency.execute('key', resumed, { process: 'default', recordIf: () => false });
  const valueWith = (onReplay?) =>
    idempotency.execute('key', resumed, { process: 'default', onReplay });
  expect({
    rerun: await idempotency.execute('key', resumed, { process: 'default', recordIf: () => true }),
    a: await valueWith(() => 'a'),
    b: await valueWith(() => 'b'),
    module: await valueWith(),
  }).toEqual({ rerun: 'charged', a: 'a', b: 'b', module: 'changed' });
});

eachServer(({ route }) => {
  it('sends what onReplay returns, beside the cookies of middleware', async () => {
    const app = await route(numbered, {
      middleware: [
        (_request, response, next) => (response.setHeader('Set-Cookie', 'theme=dark'), next()),
      ],
      options: {
        onReplay: async ({ headers, body }: ReplayedResponse, context) => ({
          status: 202,
          headers: {
            ...headers,
            'Set-Cookie': `for=${String(context?.switchToHttp().getRequest().method)}`,
          },
          body: Buffer.from(`{"was":${String(body)}}`),
        }),
      },
    });
    await app.send();
    const { status, headers, json, replayed } = await app.send();
    expect({ status, cookies: headers['set-cookie'], etag: headers.etag, json, replayed }).toEqual({
      status: 202,
      cookies: ['theme=dark', 'for=POST'],
      json: { was: { run: 1 } },
      replayed: true,
    });
  });

  it('keeps the record as it is when onReplay changes the bytes in place', async () => {
    const onReplay = ({ body }: ReplayedResponse) => void body[0]++;
    const app = await route(() => '1', { options: { onReplay } });
    await app.send();
    expect({ second: (await app.send()).text, third: (await app.send()).text }).toEqual({
      second: '2',
      third: '2',
    });
  });

  it.each([
    ['rejects', down],
    ['returns a body alone', () => ({ id: 1 })],
    ['returns an object as the body', (response) => ({ ...response, body: {} })],
    ['returns a header with a line break', () => ({ headers: { link: 'a\r\nb' } })],
  ])('answers 500 if onReplay %s, and the key stays done', async (_name, fault) => {
    const faults = [fault];
    const app = await route(numbered, {
      options: { onReplay: (response) => faults.pop()?.(response) },
    });
    await app.send();
    const { status, replayed } = await app.send();
    expect({ status, replayed, errors: logged('error'), retry: (await app.send()).json }).toEqual({
      status: 500,
      replayed: false,
      errors: [expect.stringContaining('The onReplay option of')],
      retry: { run: 1 },
    });
  });
});

describe.each(ADAPTERS)('onReplay with Nest on %s', (adapter) => {
  it('may answer with an HttpException', async () => {
    const app = await startRoute(adapter, numbered, {
      options: { onReplay: () => Promise.reject(new ForbiddenException()) },
    });
    await app.send();
    expect({ status: (await app.send()).status, runs: app.runs }).toEqual({ status: 403, runs: 1 });
  });

  /** An interceptor times out after the handler, so that the key keeps the handler's value. */
  async function keepValue(value, options) {
    const faults = [new GatewayTimeoutException()];
    const failOnce = {
      intercept: (_context, next) =>
        next
          .handle()
          .pipe(mergeMap((result) => (faults[0] ? Promise.reject(faults.pop()!) : of(result)))),
    };
    const app = await startRoute(adapter, () => value, {
      options,
      decorators: [UseInterceptors(failOnce, ClassSerializerInterceptor)],
    });
    expect((await app.send()).status).toBe(504);
    return app;
  }

  it('changes a value that never reached the wire', async () => {
    const onReplay = ({ body }) => ({ headers: { 'set-cookie': 'a=1' }, body: `[${body}]` });
    const { headers, json } = await (await keepValue({ id: 1 }, { onReplay })).send();
    expect({ cookies: headers['set-cookie'], json }).toEqual({
      cookies: ['a=1'],
      json: [{ id: 1 }],
    });
  });

  it("never sends such a value's hidden fields", async () => {
    class Account {
      @Exclude() password = 'hunter2';
      id = 1;
    }
    const changes = [({ body }) => ({ body: `[${body}]` }), (response) => response];
    const app = await keepValue(new Account(), {
      type: Account,
      onReplay: (response) => changes.pop()!(response),
    });
    expect((await app.send()).json).toEqual({ id: 1 });
    expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
  });
});

import { describe, expect, it } from '@jest/globals';
import { ConflictException, Redirect, UseInterceptors } from '@nestjs/common';
import { APP_INTERCEPTOR } from '@nestjs/core';
import { catchError, EMPTY, of, retry } from 'rxjs';
import { ADAPTERS, expectRefusal, expectReplay, startRoute } from '../support/apps.js';
import { startMessage, MUTATIONS } from '../support/calls.js';
import { down, failureOf, gate } from '../support/tools.js';

const numbered = ({ run }) => ({ run });
const piping = (operator) => ({ intercept: (_context, next) => next.handle().pipe(operator) });
const fallback = piping(catchError(() => of({ queued: true })));

describe.each(ADAPTERS)('an interceptor on %s', (adapter) => {
  const start = (interceptor, handle: (given) => unknown = numbered) =>
    startRoute(adapter, handle, { decorators: [UseInterceptors(interceptor)] });

  it.each([
    ['a value', fallback],
    ['nothing', piping(catchError(() => EMPTY))],
  ])('cannot turn a refusal into %s', async (_name, interceptor) => {
    const work = gate();
    const app = await start(interceptor, work.pass);
    const first = app.send();
    await work.reached;
    expectRefusal(await app.send(), 409, 'KEY_IN_USE');
    expectRefusal(await app.send({ body: { other: true } }), 422, 'KEY_REUSED');
    work.open();
    expectReplay(await first, await app.send());
  });

  it('cannot do that from outside the global one, on a route that redirects either', async () => {
    const app = await startRoute(adapter, numbered, {
      providers: [{ provide: APP_INTERCEPTOR, useValue: fallback }],
      decorators: [Redirect('/paid', 303)],
    });
    await app.send();
    expectRefusal(await app.send({ body: { other: true } }), 422, 'KEY_REUSED');
    expectRefusal(await app.send({ key: '' }), 400, 'KEY_INVALID');
  });

  it('may replace a refusal with another error', async () => {
    const app = await start(piping(catchError(() => Promise.reject(new ConflictException('own')))));
    await app.send();
    expect((await app.send({ method: 'PUT' })).json).toMatchObject({ message: 'own' });
  });

  it("may still answer for the handler's own error", async () => {
    expect((await (await start(fallback, down)).send()).json).toEqual({ queued: true });
  });

  it('may try again after a refusal, and succeed', async () => {
    const [work, refused] = [gate(), gate()];
    const app = await start(
      piping(retry({ delay: (error) => (error.code ? refused.pass() : down()) })),
      ({ run }) => (run === 1 ? work.pass().then(down) : 'second'),
    );
    const first = app.send();
    await work.reached;
    const second = app.send();
    await refused.reached;
    work.open();
    await first;
    refused.open();
    const { status, text, headers } = await second;
    expect({ status, text, retryAfter: headers['retry-after'] }).toEqual({
      status: 200,
      text: 'second',
    });
  });
});

describe.each([{ kind: 'a message handler', start: startMessage }, ...MUTATIONS])(
  'an interceptor of $kind',
  ({ start }) => {
    it.each(['decorators', 'innerDecorators', 'classDecorators'])(
      'cannot turn a refusal into a value (%s)',
      async (place) => {
        const app = await start(numbered, {
          options: { fingerprint: true },
          [place]: [UseInterceptors(fallback)],
        });
        await app.call({ id: 1, data: 'a' });
        expect((await failureOf(app.call({ id: 1, data: 'b' }))).code).toBe(
          'IDEMPOTENCY_KEY_REUSED',
        );
      },
    );
  },
);

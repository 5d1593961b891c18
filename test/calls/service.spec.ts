import { inspect } from 'node:util';
import { describe, expect, it, jest } from '@jest/globals';
import { IdempotencyError, MemoryStore } from 'nestjs-idempotency';
import { defer } from 'rxjs';
import { startContext, startRoute } from '../support/apps.js';
import { failureOf, gate } from '../support/tools.js';

const fail = () => Promise.reject(new Error('failed'));

describe('a call', () => {
  it.each([undefined, null, 0, '', false, { at: new Date(0), amount: 10n }])(
    'records %p',
    async (value) => {
      const { service } = await startContext();
      const operation = jest.fn(() => value);
      expect({
        first: await service.run('key', operation, { process: 'default' }),
        retry: await service.run('key', operation, { process: 'default' }),
      }).toEqual({ first: { value, replayed: false }, retry: { value, replayed: true } });
      expect(operation).toHaveBeenCalledTimes(1);
    },
  );

  it('passes an error on unchanged, and lets a waiter take its turn', async () => {
    const { service, seen } = await startContext();
    const [work, error] = [gate(), new RangeError('no')];
    const first = failureOf(
      service.execute('key', () => work.pass().then(() => Promise.reject(error)), {
        process: 'default',
      }),
    );
    await work.reached;
    const second = service.execute('key', ({ takeover }) => ({ takeover }), { process: 'default' });
    await seen('contention');
    work.open();
    expect(await first).toBe(error);
    expect(await second).toEqual({ takeover: false });
  });

  it('inspects and forgets a key', async () => {
    const { service } = await startContext();
    const options = { process: 'fulfil', scope: 7 };
    await service.execute(42, async () => (await service.inspect(42, options))?.state, options);
    expect({
      withOptions: await service.inspect('42', options),
      withoutOptions: await service.inspect(42),
    }).toEqual({
      withOptions: {
        state: 'completed',
        result: 'value',
        value: 'running',
        expiresAt: expect.any(Date),
        steps: [],
      },
      withoutOptions: undefined,
    });
    expect({
      first: await service.forget(42, options),
      again: await service.forget(42, options),
    }).toEqual({ first: true, again: false });
    expect(await service.execute(42, () => 'again', options)).toBe('again');
  });

  it('inspects and forgets a header key', async () => {
    const app = await startRoute('Express', ({ run }) => ({ run }), {
      module: { scope: () => 'user-1' },
    });
    const options = { from: 'header', scope: 'user-1' } as const;
    await app.send();
    expect(await app.service.inspect('key-1', options)).toMatchObject({
      result: 'response',
      response: { status: 200, body: Buffer.from('{"run":1}') },
    });
    await app.service.forget('key-1', options);
    expect((await app.send()).json).toEqual({ run: 2 });
  });

  describe('steps', () => {
    it('refuse a retry with another fingerprint, whichever step it asks for', async () => {
      const { service } = await startContext();
      const step = jest.fn();
      await failureOf(
        service.execute('key', (attempt) => attempt.step('card', step).then(fail), {
          process: 'default',
          fingerprint: 10,
        }),
      );
      for (const name of ['card', 'transfer']) {
        const error = await failureOf(
          service.execute('key', (attempt) => attempt.step(name, step), {
            process: 'default',
            fingerprint: 99,
          }),
        );
        expect(error.code).toBe('IDEMPOTENCY_KEY_REUSED');
      }
      await service.execute('key', (attempt) => attempt.step('card', step), {
        process: 'default',
        fingerprint: 10,
      });
      expect(step).toHaveBeenCalledTimes(1);
    });

    it('resume on a route', async () => {
      const app = await startRoute('Fastify', ({ attempt, run }) =>
        attempt.step('charge', () => run).then((value) => (run === 1 ? fail() : { value })),
      );
      expect({
        firstStatus: (await app.send()).status,
        otherBodyStatus: (await app.send({ body: { other: 1 } })).status,
        retryBody: (await app.send()).json,
      }).toEqual({ firstStatus: 500, otherBodyStatus: 422, retryBody: { value: 1 } });
    });

    it('may not share a name within one attempt', async () => {
      const { service } = await startContext();
      const twice = (attempt) =>
        attempt.step('charge', () => 1).then(() => attempt.step('charge', () => 2));
      expect(
        (await failureOf(service.execute('key', twice, { process: 'default' }))).message,
      ).toContain('"charge" was used twice');
    });
  });
});

describe('IdempotencyService', () => {
  it.each([
    undefined,
    null,
    '',
    NaN,
    Infinity,
    2 ** 53,
    true,
    {},
    { id: 1 },
    [[{}]],
    Symbol('key'),
    () => 1,
    'k'.repeat(256),
  ])('refuses the key %p', async (key) => {
    const { service } = await startContext();
    const operation = jest.fn();
    const error = await failureOf(service.execute(key as never, operation, { process: 'default' }));
    expect({
      isIdempotencyError: error instanceof IdempotencyError,
      code: error.code,
      retryable: error.retryable,
      calls: operation.mock.calls,
    }).toEqual({
      isIdempotencyError: true,
      code: 'IDEMPOTENCY_KEY_INVALID',
      retryable: false,
      calls: [],
    });
  });

  it('takes an object under hashKey, unless it says nothing', async () => {
    const { service } = await startContext({ module: { hashKey: true } });
    let runs = 0;
    const keys = [
      { a: 1, b: 2 },
      { b: 2, a: 1 },
      { a: 1, b: '2' },
      new Map([[1, 2]]),
      new Map([[1, 3]]),
      new Date(0),
      new Date(1),
    ];
    const results: number[] = [];
    for (const key of keys) {
      results.push(await service.execute(key, () => ++runs, { process: 'default' }));
    }
    expect(results).toEqual([1, 1, 2, 3, 4, 5, 6]);
    for (const key of [{}, { id: undefined }, [undefined], Promise.resolve(1), /a/]) {
      await failureOf(service.execute(key, () => ++runs, { process: 'default' }));
    }
    expect(runs).toBe(6);
  });

  it('refuses fingerprint: true, which would compare nothing', async () => {
    const { service } = await startContext();
    const error = await failureOf(
      service.execute('key', () => 1, { process: 'default', fingerprint: true }),
    );
    expect(error.message).toContain('Give the data itself');
  });

  it.each([undefined, null, '', ['tenant', undefined]])(
    'refuses the scope %p, which names nobody',
    async (scope) => {
      const { service } = await startContext();
      expect(
        (await failureOf(service.execute('key', () => 1, { process: 'default', scope }))).message,
      ).toContain('names nobody');
    },
  );

  it('refuses an Observable, whose work has not begun, from an operation and from a step', async () => {
    const { service } = await startContext();
    for (const [operation, state] of [
      [() => defer(fail), undefined],
      [(attempt) => attempt.step('call', () => defer(fail)), 'failed'],
    ] as const) {
      expect(
        (await failureOf(service.execute('key', operation, { process: 'default' }))).message,
      ).toContain('lastValueFrom()');
      expect((await service.inspect('key'))?.state).toBe(state);
    }
  });

  it('does not call an operation done when only its step is, with a value that was not kept', async () => {
    const { service } = await startContext({ module: { maxResponseSize: 10 } });
    const charge = jest.fn(() => 'x'.repeat(20));
    const run = () =>
      failureOf(
        service.execute('key', (attempt) => attempt.step('charge', charge).then(fail), {
          process: 'default',
        }),
      );
    await run();
    expect({ code: (await run()).code, charges: charge.mock.calls.length }).toEqual({
      code: 'IDEMPOTENCY_OUTCOME_UNKNOWN',
      charges: 1,
    });
  });

  it('forgets a key whose steps cannot be read', async () => {
    const store = new MemoryStore();
    const under = async (byte) =>
      (await startContext({ module: { store, encryption: { keys: [Buffer.alloc(32, byte)] } } }))
        .service;
    await (
      await under(1)
    ).execute('key', (attempt) => attempt.step('charge', () => 1), { process: 'default' });
    const service = await under(2);
    expect({ forgotten: await service.forget('key'), entry: await service.inspect('key') }).toEqual(
      { forgotten: true, entry: undefined },
    );
  });

  it('says that a call is still running as an error', async () => {
    const { service } = await startContext();
    const inner = () =>
      failureOf(
        service.execute('key', () => 1, {
          process: 'default',
          onConflict: 'reject',
          retryAfter: '5s',
        }),
      ).then((error) => ({ ...error }));
    expect(await service.execute('key', inner, { process: 'default' })).toMatchObject({
      code: 'IDEMPOTENCY_KEY_IN_USE',
      retryable: true,
      retryAfter: 5000,
    });
  });

  it('derives keys that are stable, and distinct per scope, process, key and name', async () => {
    const { service } = await startContext();
    const derive = (key, name, options = {}) =>
      failureOf(
        service.execute(key, (attempt) => Promise.reject(new Error(attempt.deriveKey(name))), {
          process: 'default',
          ...options,
        }),
      ).then(({ message }) => message);
    const keys = [
      await derive('a', 'x'),
      await derive('b', 'x'),
      await derive('a', 'y'),
      await derive('a', 'x', { scope: 1 }),
      await derive('a', 'x', { process: 'p' }),
    ];
    expect({ distinctKeys: new Set(keys).size, derivedAgain: await derive('a', 'x') }).toEqual({
      distinctKeys: 5,
      derivedAgain: keys[0],
    });
    expect(keys[0]).toMatch(/^[\da-f]{8}-[\da-f]{4}-8[\da-f]{3}-8[\da-f]{3}-[\da-f]{12}$/);
  });

  it('gives an attempt that is safe to log', async () => {
    const { service } = await startContext();
    expect(
      await service.execute('key', (attempt) => inspect(attempt, { depth: 9 }), {
        process: 'default',
      }),
    ).toBe("CallAttempt { key: 'key', takeover: false }");
  });
});

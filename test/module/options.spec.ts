import { describe, expect, it } from '@jest/globals';
import { Controller, Post } from '@nestjs/common';
import fc from 'fast-check';
import {
  all,
  allowedKeyHeaders,
  any,
  diffConfig,
  IdempotencyConfigError,
  IdempotencyError,
  Idempotent,
  jsonCodec,
  keyHeaderPattern,
  keyValueStore,
  maxTtl,
  MemoryStore,
  minTtl,
  ttlRange,
} from 'nestjs-idempotency';
import { PostgresStore } from 'nestjs-idempotency/postgres';
import { RedisStore } from 'nestjs-idempotency/redis';
import { startContext } from '../support/apps.js';
import { failureOf, tampered } from '../support/tools.js';

const configOf = async (module) => (await startContext({ module })).service.config;

function controllerWith(options, classOptions = {}) {
  @Controller('orders')
  @Idempotent(classOptions)
  class Orders {
    @Post(':id') @Idempotent(options) create() {}
  }
  return Orders;
}

type WrongOption = [options: object, code: string, advice: string];

describe('a wrong option stops the boot, and says what to write', () => {
  it.each<WrongOption>([
    [{ tll: '1h' }, 'INVALID_OPTION', 'Write "ttl"'],
    [{ TTL: '1h' }, 'INVALID_OPTION', 'Write "ttl"'],
    [{ lockTimeout: 5 }, 'INVALID_OPTION', 'no such option'],
    [{ key: 'body.id' }, 'INVALID_OPTION', 'in @Idempotent() instead'],
    [
      { ttl: '86400' },
      'INVALID_TTL',
      `"ttl" is '86400'. It has no unit. Write '86400s' for seconds`,
    ],
    ...[0, -1, NaN, Infinity, null, '', 'soon', '1 month', '1h30', 'P1M', 'PT', '1,5h', '-1h'].map(
      (ttl): WrongOption => [{ ttl }, 'INVALID_TTL', "such as '30s'"],
    ),
    [{ lease: '30' }, 'INVALID_OPTION', "Write '30s'"],
    [{ header: '' }, 'EMPTY_KEY_HEADER', "such as 'Idempotency-Key'"],
    [{ header: 'Idempotency Key' }, 'INVALID_OPTION', 'without spaces'],
    [{ replayHeader: 'X: y' }, 'INVALID_OPTION', 'without spaces'],
    [
      { store: tampered(new MemoryStore(), { renew: undefined }) },
      'INVALID_OPTION',
      'It lacks renew().',
    ],
    [{ store: MemoryStore }, 'INVALID_OPTION', 'such as new RedisStore(client)'],
    [{ store: 'redis://user:hunter2@cache' }, 'INVALID_OPTION', "is 'redis://…@cache'"],
    [{ required: 'true' }, 'INVALID_OPTION', 'without quotes'],
    [{ methods: 'POST' }, 'INVALID_OPTION', "['POST', 'PATCH']"],
    [{ onConflict: 'block' }, 'INVALID_OPTION', "Write 'reject' or 'wait'"],
    [
      { wait: { retrys: 1 } },
      'INVALID_OPTION',
      '"wait.retrys" is 1. There is no such option. Write "retries"',
    ],
    [{ wait: '5s' }, 'INVALID_OPTION', 'It takes retries, interval, multiplier'],
    [{ maxResponseSize: '1mb' }, 'INVALID_OPTION', 'number of bytes'],
    [{ tenant: 'user.tenant' }, 'INVALID_OPTION', 'Write a function'],
    [{ cacheable: [200] }, 'INVALID_OPTION', 'Write a function'],
    [{ codec: jsonCodec }, 'INVALID_OPTION', 'Write jsonCodec()'],
    [{ validators: maxTtl('1h') }, 'INVALID_OPTION', 'a list of validators'],
    [{ metrics: { onHit() {} } }, 'INVALID_OPTION', 'onCacheHit'],
    ...[{ keys: ['hunter2'] }, { keys: [undefined] }, {}].map((encryption): WrongOption => [
      { encryption },
      'INVALID_OPTION',
      'openssl rand -base64 32',
    ]),
    [{ encryptionKeys: ['hunter2'] }, 'INVALID_OPTION', 'Write "encryption"'],
    [{ encryption: { key: 'hunter2' } }, 'INVALID_OPTION', 'Write "keys"'],
  ])('%p', async (module, code, advice) => {
    const error = await failureOf(configOf(module));
    expect({
      isConfigError: error instanceof IdempotencyConfigError,
      isIdempotencyError: error instanceof IdempotencyError,
      code: error.code,
    }).toEqual({ isConfigError: true, isIdempotencyError: true, code });
    expect(error.message).toContain(advice);
    expect(JSON.stringify({ ...error, message: error.message })).not.toContain('hunter2');
  });

  it.each([
    [{ ttl: '60' }, {}, { code: 'INVALID_TTL', option: 'ttl', value: "'60'" }],
    [{ store: new MemoryStore() }, {}, { fix: expect.stringContaining('forRoot()') }],
    [{ key: 'items[0].id' }, {}, { fix: expect.stringContaining('dotted path') }],
    [{ type: [Date] }, {}, { fix: expect.stringContaining('the class itself') }],
  ])('and names the handler: %p, %p', async (options, classOptions, expected) => {
    const error = await failureOf(
      startContext({ controllers: [controllerWith(options, classOptions)] }),
    );
    expect(error).toMatchObject({
      handler: 'Orders.create',
      message: expect.stringContaining('on Orders.create'),
      ...expected,
    });
  });

  const client = { callBuffer() {} } as never;
  it.each([
    [() => new RedisStore(undefined as never), 'MISSING_REDIS_CLIENT'],
    [() => new RedisStore({ client } as never), 'MISSING_REDIS_CLIENT'],
    [() => new RedisStore(client, { prefix: '' }), 'EMPTY_KEY_PREFIX'],
    [() => new RedisStore(client, { waitForReplicas: true as never }), 'INVALID_OPTION'],
    [() => new PostgresStore({ query() {} } as never), 'INVALID_OPTION'],
    [
      () => new PostgresStore({ totalCount: 0 } as never, { table: 'x'.repeat(57) }),
      'INVALID_OPTION',
    ],
    [() => new MemoryStore({ maxSize: 1 } as never), 'INVALID_OPTION'],
    [() => keyValueStore({ get() {}, set() {}, del() {} } as never), 'INVALID_OPTION'],
    [() => jsonCodec({ classes: [class Same {}, class Same {}] }), 'INVALID_OPTION'],
    [() => keyHeaderPattern(undefined as never), 'MISSING_KEY_HEADER_PATTERN'],
    [() => maxTtl('3600'), 'INVALID_TTL'],
    [() => ttlRange('2h', '1h'), 'INVALID_TTL'],
    [() => allowedKeyHeaders(['A'] as never), 'INVALID_OPTION'],
    [() => any(), 'INVALID_OPTION'],
  ])('also in a store, a codec or a preset (%#)', (create, code) => {
    expect(create).toThrow(
      expect.objectContaining({ code, fix: expect.stringMatching(/Write|Pass|List/) }),
    );
  });
});

describe('a duration', () => {
  it.each([
    5_400_000,
    '1.5h',
    '90 minutes',
    '1h30m',
    '1h 30m',
    ' 1H30M\n',
    '1 hour and 30 mins',
    '1 hour, 30 minutes',
    'PT90M',
    'pt1h30m',
    'PT1,5H',
    '5400s',
    '5400000MS',
  ])('%p is an hour and a half', async (ttl) =>
    expect((await configOf({ ttl })).ttl).toBe(5_400_000),
  );

  it('reads back from the text that the snapshot prints', async () => {
    const property = fc.asyncProperty(
      fc.integer({ min: 1, max: 400 * 86_400_000 }),
      async (ttl) => {
        expect(
          (await configOf({ ttl: (await configOf({ ttl: `${ttl}ms` })).toJSON().ttl })).ttl,
        ).toBe(ttl);
      },
    );
    await fc.assert(property, { seed: 1, numRuns: 25 });
  });

  it('is refused as a ttl if it is a number that may be seconds', async () => {
    await expect(configOf({ ttl: 86_400 })).rejects.toThrow(/1 minute 26 seconds.*'86400s'/);
    expect((await configOf({ ttl: 1_000_000 })).ttl).toBe(1_000_000);
  });
});

describe('options', () => {
  it('go handler over class over module, field by field, and undefined erases nothing', async () => {
    const { service } = await startContext({
      module: {
        ttl: '1h',
        lease: '1m',
        required: true,
        onConflict: 'wait',
        wait: { retries: 1, interval: 7 },
      },
      controllers: [
        controllerWith(
          { ttl: '3h', lease: undefined, wait: { retries: 0 } },
          { ttl: '2h', lease: '2m' },
        ),
      ],
    });
    const config = {
      ttl: 10_800_000,
      lease: 120_000,
      required: true,
      wait: { retries: 0, interval: 7, multiplier: 2 },
    };
    expect(service.handlers).toMatchObject([
      { name: 'Orders.create', source: 'http', route: 'POST /orders/:id', config },
    ]);
  });
});

describe('validators', () => {
  const verdict = (validator, module = {}) =>
    configOf({ ...module, validators: [validator] }).then(
      () => 'passes',
      (error) => error.fix,
    );

  it.each([
    [maxTtl('24h'), 'passes'],
    [maxTtl('1h'), 'Write a ttl of at most 1h.'],
    [minTtl('1 day'), 'passes'],
    [minTtl('2d'), 'Write a ttl of at least 2d.'],
    [ttlRange('1h', '7d'), 'passes'],
    [ttlRange('1m', '1h'), 'Write a ttl from 1m to 1h.'],
    [keyHeaderPattern(/^Idem/g), 'passes'],
    [keyHeaderPattern(/^X-/), 'Write a header that matches /^X-/.'],
    [allowedKeyHeaders('X-Key', 'idempotency-key'), 'passes'],
    [allowedKeyHeaders('A', 'B'), 'Write one of these headers: A, B.'],
    [
      any(
        maxTtl('1h'),
        all(minTtl('2h'), ({ required }) => !required),
      ),
      'passes',
    ],
    [
      any(maxTtl('1h'), all(minTtl('2h'), minTtl('3d').withMessage('Longer.'))),
      'Write a ttl of at most 1h. Or: Longer.',
    ],
    [all(any(maxTtl('1h'))).withMessage('Ask the platform team.'), 'Ask the platform team.'],
    [() => undefined, 'passes'],
    [({ store }) => store.shared || 'Share it.', 'Share it.'],
    [() => new Error('Returned.'), 'Returned.'],
    [() => JSON.parse('{'), expect.stringContaining('JSON')],
    [
      function strict() {
        return false;
      },
      'The validator strict returned false.',
    ],
    [() => Promise.reject(new Error()), expect.stringContaining('must not be async')],
  ])('give their verdict (%#)', async (validator, expected) =>
    expect(await verdict(validator)).toEqual(expected),
  );

  it('run after the built-in checks, in order, up to the first failure', async () => {
    const calls: number[] = [];
    const validators = [true, false, true].map(
      (result, index) => () => (calls.push(index), result),
    );
    await failureOf(configOf({ validators, ttl: 'never' }));
    expect({ code: (await failureOf(configOf({ validators }))).code, calls }).toEqual({
      code: 'VALIDATOR_FAILED',
      calls: [0, 1],
    });
  });

  it("apply to each handler, and to a service call's own options", async () => {
    const module = { validators: [maxTtl('2d')] };
    const error = await failureOf(
      startContext({ module, controllers: [controllerWith({ ttl: '3d' })] }),
    );
    expect(error.message).toBe(
      `Idempotency option "ttl" on Orders.create is '3d'. Write a ttl of at most 2d.`,
    );

    const { service } = await startContext({ module });
    expect(await service.execute('a', () => 'ran', { process: 'default', ttl: '2d' })).toBe('ran');
    for (const _again of [1, 2]) {
      expect(
        (await failureOf(service.execute('b', () => 'ran', { process: 'default', ttl: '3d' })))
          .code,
      ).toBe('VALIDATOR_FAILED');
    }
    expect(
      (await failureOf(service.execute('b', () => 'ran', { proces: 'x' } as never))).fix,
    ).toContain('"process"');
  });
});

describe('the snapshot', () => {
  it('has every default, and is frozen', async () => {
    const config = await configOf({});
    expect(config).toEqual({
      store: { type: 'MemoryStore', shared: false, atomic: true },
      routes: 'decorated',
      enabled: true,
      strict: false,
      transactional: false,
      transactions: [],
      header: 'Idempotency-Key',
      replayHeader: 'Idempotency-Replayed',
      methods: ['POST', 'PUT', 'PATCH', 'DELETE'],
      required: false,
      keyMaxLength: 255,
      hashKey: false,
      scope: 'default',
      fingerprint: true,
      ttl: 86_400_000,
      lease: 30_000,
      maxRunTime: 3_600_000,
      undoAfter: 3_600_000,
      cacheable: 'default',
      onConflict: 'reject',
      wait: { retries: 5, interval: 100, multiplier: 2 },
      retryAfter: 1000,
      onAbandoned: 'reject',
      onStoreError: 'reject',
      storeTimeout: 2000,
      maxHoldTime: 600_000,
      maxHeldMessages: 10_000,
      maxResponseSize: 1_048_576,
      maxRequestSize: 10_485_760,
      codec: 'json',
      encryption: false,
      hooks: [],
      validators: 0,
    });
    expect([config, config.wait, config.methods, config.store].every(Object.isFrozen)).toBe(true);
  });

  it('prints durations as text, and no secret', async () => {
    const key = 'ab'.repeat(32);
    const config = await configOf({
      ttl: '60 minutes',
      header: 'x-My-Key',
      encryption: { keys: [key] },
      scope: () => key,
      metrics: { onCacheHit() {} },
      onError() {},
      validators: [maxTtl('1h')],
    });
    expect(String(config).split('\n')).toEqual(
      expect.arrayContaining([
        'ttl: 1h',
        'header: x-My-Key',
        'wait.interval: 100ms',
        'scope: function',
        'encryption.keys: 1',
        'hooks: metrics.onCacheHit, onError',
        'validators: 1',
      ]),
    );
    expect(JSON.parse(JSON.stringify(config))).toMatchObject({ ttl: '1h', lease: '30s' });
    expect(config.toString() + JSON.stringify(config)).not.toContain(key);
  });

  it('can be compared, also with a saved one', async () => {
    const [a, b] = [
      await configOf({}),
      await configOf({ ttl: '1h', methods: ['post'], wait: { retries: 9 } }),
    ];
    expect(
      diffConfig(JSON.parse(JSON.stringify(a)), await configOf({ ttl: '1 day' })),
    ).toMatchObject({ hasDiff: false, changes: [] });
    expect(diffConfig(a, b)).toMatchObject({
      hasDiff: true,
      changes: expect.arrayContaining([{ option: 'ttl', from: '24h', to: '1h' }]),
    });
    expect(diffConfig(a, b).toString()).toBe(
      'methods: POST, PUT, PATCH, DELETE -> POST\nttl: 24h -> 1h\nundoAfter: 1h -> 30m\nwait.retries: 5 -> 9',
    );
  });
});

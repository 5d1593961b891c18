import { describe, expect, it } from '@jest/globals';
import { ClassSerializerInterceptor, UseInterceptors } from '@nestjs/common';
import { Exclude } from 'class-transformer';
import { jsonCodec } from 'nestjs-idempotency';
import { ADAPTERS, startContext, startRoute } from '../support/apps.js';
import { CALLS } from '../support/calls.js';
import { failureOf, logged } from '../support/tools.js';

const HEADER = { from: 'header', route: 'POST /things' } as const;
const JSON_TYPE = 'application/json; charset=utf-8';

const PAY = { process: 'pay' };

class Base {}

class Money {
  format() {}
}

class Card extends Base {
  last4 = '4242';
  @Exclude() number = 'secret';
}

describe.each(ADAPTERS)('a route on %s', (adapter) => {
  it.each([
    [{ status: 201, body: { id: 1 } }, JSON_TYPE, '{"id":1}'],
    [{ status: 402, body: 'déclinée' }, 'text/plain; charset=utf-8', 'déclinée'],
    [{ status: 200, body: Uint8Array.of(104, 105) }, 'application/octet-stream', 'hi'],
    [{ status: 200, headers: { 'Content-Type': 'text/csv' }, body: 'a,b' }, 'text/csv', 'a,b'],
    [
      { status: 200, headers: new Map([['content-type', 'text/csv']]) as never, body: 'a' },
      'text/csv',
      'a',
    ],
    [{ status: 204, headers: null as never }, undefined, ''],
  ])('replays the response %j', async (response, type, text) => {
    const app = await startRoute(adapter, () => 'ran');
    await app.service.resolve('key-1', { response }, HEADER);
    const { status, headers, text: body, replayed } = await app.send();
    expect({ status, type: headers['content-type'], body, replayed, runs: app.runs }).toEqual({
      status: response.status,
      type,
      body: text,
      replayed: true,
      runs: 0,
    });
  });

  it('replays no cookie and no stale length of an imported response', async () => {
    const app = await startRoute(adapter, () => 'ran');
    const headers = { Location: '/things/1', 'Set-Cookie': 'id=1', 'Content-Length': 99 };
    await app.service.resolve('key-1', { response: { status: 201, headers, body: 'ok' } }, HEADER);
    const { location, 'set-cookie': cookie, 'content-length': length } = (await app.send()).headers;
    expect({ location, cookie, length }).toEqual({ location: '/things/1', length: '2' });
  });

  it.each([undefined, Base])(
    'does not replay a Card where the route has the type %p',
    async (type) => {
      const app = await startRoute(adapter, () => new Card(), {
        options: { type },
        decorators: [UseInterceptors(ClassSerializerInterceptor)],
      });
      await app.service.resolve('key-1', { value: new Card() }, { ...HEADER, type: Card });
      const { status, text } = await app.send();
      expect({
        status,
        leaks: text.includes('secret'),
        runs: app.runs,
        log: logged('warn').at(-1),
      }).toEqual({
        status: 410,
        leaks: false,
        runs: 0,
        log: expect.stringContaining('Give the handler the same type'),
      });
    },
  );

  it('passes a value through its serializer, and tells a guard that it will replay', async () => {
    const forecasts: boolean[] = [];
    const app = await startRoute(adapter, () => 'ran', {
      options: { type: Card, scope: () => 'ann' },
      decorators: [UseInterceptors(ClassSerializerInterceptor)],
      setUp: (nest) =>
        nest.useGlobalGuards({
          canActivate: async (context) => forecasts.push(await app.service.willReplay(context)) > 0,
        }),
    });
    await app.service.resolve(
      'key-1',
      { value: new Card() },
      { ...HEADER, type: Card, scope: 'ann' },
    );
    expect({ json: (await app.send()).json, forecasts, runs: app.runs }).toEqual({
      json: { last4: '4242' },
      forecasts: [true],
      runs: 0,
    });
  });
});

const lookupFor = (kind) => ({
  process: 'Things.create',
  ...(kind === 'a mutation' && { field: 'create' }),
});

it.each(CALLS)('$kind replays a resolved value', async ({ kind, start }) => {
  const app = await start(() => 'ran');
  await app.service.resolve('key-1', { value: 'resolved' }, lookupFor(kind));
  expect({ answer: await app.call(), runs: app.runs }).toEqual({ answer: 'resolved', runs: 0 });
});

it.each(CALLS)(
  '$kind with no type does not replay a resolved instance',
  async ({ kind, start }) => {
    const app = await start(() => 'ran');
    const lookup = lookupFor(kind);
    await app.service.resolve('key-1', { value: new Card() }, { ...lookup, type: Card });
    expect({
      code: (await failureOf(app.call())).code,
      inspected: (await app.service.inspect('key-1', lookup))?.value,
    }).toEqual({ code: 'IDEMPOTENCY_RESULT_UNAVAILABLE', inspected: { ...new Card() } });
  },
);

it('does not replay plain data that was resolved with a type that the call lacks', async () => {
  const { service } = await startContext();
  await service.resolve('key', { value: { ...new Card() } }, { ...PAY, type: Card });
  expect({
    without: (await failureOf(service.execute('key', () => 'ran', PAY))).code,
    withType: await service.execute('key', () => 'ran', { ...PAY, type: Card }),
  }).toEqual({ without: 'IDEMPOTENCY_RESULT_UNAVAILABLE', withType: expect.any(Card) });
});

it('replays an instance of a class that the codec lists, whatever the types', async () => {
  const { service } = await startContext({ module: { codec: jsonCodec({ classes: [Card] }) } });
  await service.resolve('key', { value: new Card() }, { ...PAY, type: Card });
  expect(await service.execute('key', () => 'ran', PAY)).toBeInstanceOf(Card);
});

it('replays a resolved instance of a decorated class, with no type', async () => {
  const { service } = await startContext();
  await service.resolve('key', { value: new Card() }, PAY);
  expect(await service.execute('key', () => 'ran', PAY)).toBeInstanceOf(Card);
});

it.each([
  ['the value itself', { id: 1 }, 'either { value } or { response }'],
  ['both', { value: 1, response: { status: 200 } }, 'either { value } or { response }'],
  ['nothing', undefined, 'either { value } or { response }'],
  ['a class that nothing names', { value: new Money() }, 'Set type: Money'],
  ['a class in a body', { response: { status: 200, body: [new Card()] } }, 'instance of a class'],
  [
    'a value that a replay would change',
    { value: { total: Object.assign(new Date(), { a: 1 }) } },
    'a replay would lack',
  ],
  ['statusCode', { response: { statusCode: 200 } }, 'a field named "statusCode"'],
  ['a status as text', { response: { status: '200' } }, 'no status from 200 to 599'],
  ['a line break', { response: { status: 200, headers: { a: 'b\r\nc: d' } } }, 'cannot be sent'],
  ['too much', { value: 'x'.repeat(2000) }, 'more than maxResponseSize'],
])('refuses %s as a result, and writes nothing', async (_, result, message) => {
  const { service } = await startContext({ module: { maxResponseSize: 1000 } });
  const error = await failureOf(service.resolve('key', result as never, PAY));
  expect({ message: error.message, found: await service.inspect('key', PAY) }).toEqual({
    message: expect.stringContaining(message),
    found: undefined,
  });
});

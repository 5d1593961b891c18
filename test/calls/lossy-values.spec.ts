import { describe, expect, it } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import { v8Codec, type Class } from 'nestjs-idempotency';
import { timeout } from 'rxjs';
import { ADAPTERS, startContext, startRoute } from '../support/apps.js';
import { gate, logged } from '../support/tools.js';
import { CODECS, replay, shape, warningOf } from './replays.js';

class Order {
  constructor(fields = {}) {
    Object.assign(this, fields);
  }
}
class Sealed {
  readonly #cents = 5;
  get cents() {
    return this.#cents;
  }
}
class SealedChild extends Sealed {}
class Query {
  then() {}
}
class Declined extends Error {}
class Lines extends Array {}
class Totals extends Map<number, number> {}
class Day extends Date {}

const hidden = (object, descriptor) => Object.defineProperty(object, 'note', descriptor);

describe.each(CODECS)('under the $name codec', (codec) => {
  it.each<[string, unknown, string, string, Class?]>([
    ['a promise', { a: [{ b: Promise.resolve(1) }] }, 'Promise', 'result.a[].b'],
    ['a promise in its type', new Order({ b: Promise.resolve() }), 'Order', 'result.b', Order],
    ['a promise in a map', new Map([['ann', Promise.resolve()]]), 'Promise', 'result[]'],
    ['a promise that is its type', [Promise.resolve()], 'Promise', 'result[]', Promise],
    ['a plain thenable', { b: { then() {} } }, 'promise', 'result.b'],
    ['a thenable class', { b: new Query() }, 'Query', 'result.b'],
    ['toJSON', { b: { toJSON: () => 1 } }, 'Object', 'result.b.toJSON'],
    ['a function', new Order({ total: () => 1 }), 'Order', 'result.total', Order],
    ['a non-enumerable field', hidden({}, { value: 1 }), 'Object', 'result.note'],
    ['a symbol as a key', { [Symbol('tag')]: 1 }, 'Object', 'result.*'],
    ['a field of a date', { b: Object.assign(new Date(), { zone: 1 }) }, 'Date', 'result.b.zone'],
    ['#private fields', new Sealed(), 'Sealed', 'result', Sealed],
    ["a parent's #private fields", new SealedChild(), 'SealedChild', 'result', SealedChild],
    ['an error', { b: Object.assign(new Error('no'), { code: 1 }) }, 'Error', 'result.b'],
    ['an error that is its type', new Declined('no'), 'Declined', 'result', Declined],
    ['a subclass of Array', { b: Lines.of(1) }, 'Lines', 'result.b'],
    ['a subclass of Map', new Totals([[1, 2]]), 'Totals', 'result', Totals],
    ['a subclass of Date', { b: new Day(0) }, 'Day', 'result.b'],
  ])(
    '%s is warned of with its class and path',
    async (_name, value, className, path, type = undefined) => {
      expect((await replay(value, { codec }, type)).warnings).toEqual([warningOf(className, path)]);
    },
  );

  it.each<[string, unknown, Class?]>([
    ['a date that is its type', new Date(0), Date],
    ['a map that is its type', new Map([[1, 2]]), Map],
    ['a buffer that is its type', Buffer.of(1), Buffer],
    ['plain data', { a: [1, new Set([new Date(0)])], then: 1, bytes: Uint8Array.of(1) }],
  ])('%s replays as it was, with no warning', async (_name, value, type = undefined) => {
    const { replayed, warnings } = await replay(value, { codec }, type);
    expect({ replayed: shape(replayed), warnings }).toEqual({
      replayed: shape(value),
      warnings: [],
    });
  });

  it('a lazy getter is warned of, and not called', async () => {
    let reads = 0;
    const value = hidden(new Order(), { get: () => ++reads });
    const { warnings } = await replay(value, { codec }, Order);
    expect({ warnings, reads }).toEqual({
      warnings: [warningOf('Order', 'result.note')],
      reads: 0,
    });
  });

  it('each loss in one value is warned of', async () => {
    const { warnings } = await replay({ a: new Order(), b: Promise.resolve() }, { codec });
    expect(warnings).toEqual([warningOf('Order', 'result.a'), warningOf('Promise', 'result.b')]);
  });

  it('data in the keys of a value neither reaches the log nor floods it', async () => {
    const byEmail = Array.from({ length: 50 }, (_, n) => [`${n}@example.com`, new Order()]);
    const byName = Array.from({ length: 26 }, (_, n) => [(n + 10).toString(36), new Sealed()]);
    const { warnings } = await replay([byEmail, byName].map(Object.fromEntries), { codec });
    expect(warnings.filter((line) => line.includes('Order'))).toEqual([
      warningOf('Order', 'result[].*'),
    ]);
    expect(warnings.length).toBeLessThan(10);
  });

  it('a step is warned of by its name', async () => {
    const { service } = await startContext({ module: { codec } });
    await service.execute('key', async (attempt) => {
      await attempt.step('pay', () => new Order({ lines: Promise.resolve([]) }), { type: Order });
    });
    expect(logged('warn')).toEqual([expect.stringMatching(/^(?=.*step "pay").*result\.lines/)]);
  });

  describe.each(ADAPTERS)('a value that outlives a timeout on %s', (adapter) => {
    async function retryOf(value) {
      const work = gate();
      const app = await startRoute(adapter, () => work.pass().then(() => value), {
        module: { codec },
        options: { type: Order },
        decorators: [UseInterceptors({ intercept: (_, next) => next.handle().pipe(timeout(200)) })],
      });
      await app.send();
      work.open();
      await app.seen('complete');
      return { status: (await app.send()).status, runs: app.runs };
    }

    it('is not kept if it holds a promise', async () => {
      const outcome = await retryOf(new Order({ lines: Promise.resolve([]) }));
      expect(outcome).toEqual({ status: 410, runs: 1 });
      expect(logged('error')).toContainEqual(warningOf('Promise', 'result.lines'));
    });

    it('is warned of if it loses a field', async () => {
      expect(await retryOf(hidden(new Order(), { value: 1 }))).toEqual({ status: 200, runs: 1 });
      expect(logged('warn')).toEqual([warningOf('Order', 'result.note')]);
    });
  });
});

it.each<[string, unknown, string]>([
  ['RegExp', /a/g, 'result.b'],
  ['Float64Array', Float64Array.of(1.5), 'result.b'],
  ['Array', Object.assign([1], { total: 9 }), 'result.b.total'],
])('%s: V8 keeps what JSON is warned of', async (className, b, path) => {
  const { replayed, warnings } = await replay({ b }, { codec: v8Codec() });
  expect({ replayed: shape(replayed), warnings }).toEqual({ replayed: shape({ b }), warnings: [] });
  expect((await replay({ b })).warnings).toEqual([warningOf(className, path)]);
});

it("trusts the app's own codec with the classes that it lists", async () => {
  const codec = { classes: [Sealed], encode: () => '', decode: () => new Sealed() };
  expect((await replay(new Sealed(), { codec })).warnings).toEqual([]);
});

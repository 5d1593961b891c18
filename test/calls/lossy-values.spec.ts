import { describe, expect, it } from '@jest/globals';
import { UseInterceptors } from '@nestjs/common';
import { jsonCodec, v8Codec, type Class } from 'nestjs-idempotency';
import { timeout } from 'rxjs';
import { ADAPTERS, startRoute } from '../support/apps.js';
import { gate, logged } from '../support/tools.js';
import { CODECS, expectSameReplay, lineAbout, notKept, replay, shape } from './replays.js';

class Order {
  constructor(fields = {}) {
    Object.assign(this, fields);
  }
}
class Money {
  cents = 5;
  format() {}
}
class Unread {
  readonly #cents = 5;
  static read = (unread: Unread) => unread.#cents;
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

function fail(): never {
  throw new Error('The relation is not loaded.');
}

const hidden = (object, descriptor) => Object.defineProperty(object, 'note', descriptor);

describe.each(CODECS)('under the $name codec', (codec) => {
  it.each<[string, unknown, string, string, Class?]>([
    ['a promise', { a: [{ b: Promise.resolve(1) }] }, 'Promise', 'result.a[].b'],
    ['a promise in its type', new Order({ b: Promise.resolve() }), 'Promise', 'result.b', Order],
    ['a promise in a map', new Map([['ann', Promise.resolve()]]), 'Promise', 'result[]'],
    ['a promise that is its type', [Promise.resolve()], 'Promise', 'result[]', Promise],
    ['a plain thenable', { b: { then() {} } }, 'promise', 'result.b'],
    ['a class with methods', { b: [new Money()] }, 'Money', 'result.b[]'],
    ['a thenable class', { b: new Query() }, 'Query', 'result.b'],
    ['toJSON', { b: { toJSON: () => 1 } }, 'Object', 'result.b.toJSON'],
    ['a function', new Order({ total: () => 1 }), 'Order', 'result.total', Order],
    ['a non-enumerable field', hidden(new Order(), { value: 1 }), 'Order', 'result.note'],
    [
      'a non-enumerable toJSON',
      Object.defineProperty({}, 'toJSON', { value: () => 1 }),
      'Object',
      'result.toJSON',
    ],
    ['a function in a list', [() => 1], 'function', 'result[]'],
    ['a symbol', { b: Symbol() }, 'symbol', 'result.b'],
    ['a #private field with no method', new Unread(), 'Unread', 'result'],
    ['a boxed number', [Object(1)], 'Number', 'result[]'],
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
    '%s is not kept, and the log names its class and path',
    async (_name, value, className, path, type = undefined) => {
      expect(await replay(value, { codec }, type)).toEqual(notKept(className, path));
    },
  );

  it.each<[string, unknown, Class?]>([
    ['a date that is its type', new Date(0), Date],
    ['a map that is its type', new Map([[1, 2]]), Map],
    ['a buffer that is its type', Buffer.of(1), Buffer],
    ['plain data', { a: [1, new Set([new Date(0)])], then: 1, bytes: Uint8Array.of(1) }],
    ['a typed array', [Float64Array.of(1.5, NaN), BigInt64Array.of(-1n), Uint8ClampedArray.of(1)]],
    ['a part of a typed array', Int16Array.of(1, 2, 3).subarray(1, 2)],
    ['an ArrayBuffer', Uint8Array.of(1, 2).buffer],
    ['a regular expression', { b: /a\/b/giu }],
    ['a plain object with a non-enumerable field', hidden({ id: 1 }, { value: new Sealed() })],
  ])('%s replays as it was', async (_name, value, type = undefined) => {
    await expectSameReplay(value, { codec }, type);
  });

  it('a class that adds nothing to its data replays as plain data', async () => {
    class Refund extends Order {}
    const { replayed, log } = await replay([new Refund({ of: new Order({ id: 1 }) })], { codec });
    expect({ replayed: shape(replayed), log }).toEqual({
      replayed: '[ { of: { id: 1 } } ]',
      log: [],
    });
  });

  it('a getter that throws is left out', async () => {
    const order = hidden(new Order({ id: 1 }), { enumerable: true, get: fail });
    const { replayed, log } = await replay(new Map([[1, [new Set([order])]]]), { codec });
    expect({ replayed: shape(replayed), log }).toEqual({
      replayed: 'Map(1) { 1 => [ Set(1) { { id: 1 } } ] }',
      log: [],
    });
  });

  it('a lazy getter is not called', async () => {
    let reads = 0;
    const value = hidden(new Order(), { get: () => ++reads });
    expect({ ...(await replay(value, { codec }, Order)), reads }).toEqual({
      ...notKept('Order', 'result.note'),
      reads: 0,
    });
  });

  it('state in a WeakMap is noticed if toJSON shows it', async () => {
    const amounts = new WeakMap<object, number>();
    class Amount {
      toJSON() {
        return amounts.get(this);
      }
    }
    const amount = new Amount();
    amounts.set(amount, 5);
    expect(await replay(amount, { codec }, Amount)).toEqual(notKept('Amount', 'result'));
  });

  it('a toJSON that differs each time, or throws, loses no result', async () => {
    let reads = 0;
    class Ticket {
      constructor(readonly isBroken: boolean) {}
      toJSON() {
        return this.isBroken ? fail() : ++reads;
      }
    }
    await expectSameReplay([new Ticket(false), new Ticket(true)], { codec }, Ticket);
  });

  it('data in the keys of a value does not reach the log', async () => {
    expect(await replay({ 'ann@example.com': new Money() }, { codec })).toEqual(
      notKept('Money', 'result.*'),
    );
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
      expect(logged('error')).toContainEqual(lineAbout('Promise', 'result.lines'));
    });

    it('is not kept if it would lose a field', async () => {
      expect(await retryOf(hidden(new Order(), { value: 1 }))).toEqual({ status: 410, runs: 1 });
      expect(logged('error')).toContainEqual(lineAbout('Order', 'result.note'));
    });
  });
});

const cycle = new Order();
Object.assign(cycle, { lines: [{ order: cycle }] });

it.each<[string, unknown, string, Class?]>([
  ['Array', Object.assign([1], { total: 9 }), 'result.total'],
  ['Order', cycle, 'result.lines[].order', Order],
])('%s: V8 keeps what JSON does not', async (className, value, path, type = undefined) => {
  await expectSameReplay(value, { codec: v8Codec() }, type);
  expect(await replay(value, {}, type)).toEqual(notKept(className, path));
});

it('keeps a URL as JSON, and names it where V8 cannot', async () => {
  const value = { pay: new URL('https://shop.example/é?a=1') };
  await expectSameReplay(value);
  expect(await replay(value, { codec: v8Codec() })).toEqual(notKept('URL', 'result.pay'));
});

describe("the app's own codec", () => {
  const plain = { encode: (value) => JSON.stringify(value), decode: (bytes) => JSON.parse(bytes) };

  it('is trusted with the classes that it lists', async () => {
    const codec = { classes: [Sealed], encode: () => '', decode: () => new Sealed() };
    await expectSameReplay(new Sealed(), { codec }, Sealed);
  });

  it('needs no list for a class that it gives back', async () => {
    const codec = { encode: () => '', decode: () => ({ a: new Map([[1, new Sealed()]]) }) };
    await expectSameReplay(codec.decode(), { codec });
  });

  it('may wrap jsonCodec', async () => {
    const json = jsonCodec({ classes: [Money] });
    const codec = { encode: (value) => json.encode(value), decode: (bytes) => json.decode(bytes) };
    await expectSameReplay({ total: new Money() }, { codec });
  });

  it('does not keep a class that it flattens', async () => {
    expect(await replay({ total: new Money() }, { codec: plain })).toEqual(
      notKept('Money', 'result.total'),
    );
  });

  it('does not keep #private fields by type alone', async () => {
    expect(await replay(new Sealed(), { codec: plain }, Sealed)).toEqual(
      notKept('Sealed', 'result'),
    );
  });
});

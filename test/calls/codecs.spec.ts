import { inspect } from 'node:util';
import { describe, expect, it } from '@jest/globals';
import fc from 'fast-check';
import { jsonCodec, MemoryStore, v8Codec } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { failureOf, logged } from '../support/tools.js';

class Money {
  static built = 0;
  constructor(readonly cents: bigint) {
    Money.built++;
  }
}
class Order {
  constructor(readonly total: unknown) {}
  ship() {}
}

const PAY = { process: 'pay' };

const { value: anyValue } = fc.letrec((tie) => ({
  value: fc.oneof(
    { depthSize: 'small' },
    fc.oneof(
      fc.constantFrom(undefined, null, true, 'Date', 'class Money'),
      fc.double(),
      fc.bigInt(),
      fc.string({ unit: 'binary' }),
      fc.date(),
      fc.uint8Array().map((bytes) => Buffer.from(bytes)),
    ),
    fc.array(tie('value'), { maxLength: 4 }),
    fc.array(tie('value'), { maxLength: 3 }).map((items) => new Set(items)),
    fc
      .array(fc.tuple(tie('value'), tie('value')), { maxLength: 3 })
      .map((entries) => new Map(entries)),
    fc
      .array(
        fc.tuple(
          fc.constantFrom('a', '$', 'v', '__proto__', 'constructor', 'toJSON', ''),
          tie('value'),
        ),
        { maxLength: 4 },
      )
      .map(Object.fromEntries),
  ),
}));

async function replayed(value, module = {}, options = {}) {
  const { service } = await startContext({ module });
  expect(await service.execute('key', () => value, { ...PAY, ...options })).toBe(value);
  return service.execute<unknown>('key', () => 'ran again', { ...PAY, ...options });
}

describe.each([jsonCodec(), v8Codec()])('the $name codec', (codec) => {
  it('gives back what it was given', async () => {
    const { service } = await startContext({ module: { codec } });
    let keys = 0;
    // As text, since V8 builds its objects outside Jest's realm.
    const shape = (value) => inspect(value, { depth: null, maxArrayLength: null });
    const property = fc.asyncProperty(anyValue, async (value) => {
      await service.execute(++keys, () => value, PAY);
      expect(shape(await service.execute(keys, () => 'ran again', PAY))).toBe(shape(value));
    });
    await fc.assert(property, { seed: 7, numRuns: 500 });
  });

  it('revives a value, or each of a list, as its type', async () => {
    expect(await replayed(new Order(1), { codec }, { type: Order })).toBeInstanceOf(Order);
    expect(
      ((await replayed([new Order(1)], { codec }, { type: Order })) as unknown[])[0],
    ).toBeInstanceOf(Order);
    expect(logged('warn')).toEqual([]);
  });

  it('lets a value that it cannot encode reach its caller, and keeps the key done', async () => {
    expect((await failureOf(replayed(() => 1, { codec }))).code).toBe(
      'IDEMPOTENCY_RESULT_UNAVAILABLE',
    );
    expect(logged('error')).toEqual([expect.stringContaining('a function at result')]);
  });
});

it("reports a codec's failure without its message, which may quote the data", async () => {
  const codec = { encode: () => JSON.parse('secret'), decode: String };
  expect({ code: (await failureOf(replayed(1, { codec }))).code, log: logged('error') }).toEqual({
    code: 'IDEMPOTENCY_RESULT_UNAVAILABLE',
    log: [expect.stringContaining('could not encode a result of pay (SyntaxError)')],
  });
});

describe('jsonCodec', () => {
  it('revives the listed classes at any depth, without running a constructor', async () => {
    const value = new Order(new Map([['net', new Money(5n)]]));
    const built = Money.built;
    expect(
      await replayed(value, { codec: jsonCodec({ classes: [Money] }) }, { type: Order }),
    ).toStrictEqual(value);
    expect(Money.built).toBe(built);
  });

  it.each(['class Order', 'class Function', 'class Object', 'constructor', '__proto__'])(
    'does not let stored data pick %p',
    (tag) => {
      expect(() =>
        jsonCodec({ classes: [Money] }).decode(Buffer.from(JSON.stringify({ $: tag, v: {} }))),
      ).toThrow('not listed');
    },
  );

  it('does not let stored data change a prototype', () => {
    const fields = '{"__proto__":{"admin":true},"constructor":{"prototype":{"admin":true}}}';
    for (const text of [
      fields,
      `{"$":"Object","v":${fields}}`,
      `{"$":"class Money","v":${fields}}`,
    ]) {
      expect(
        [jsonCodec({ classes: [Money] }).decode(Buffer.from(text)), {}, new Money(1n)].some(
          (value) => 'admin' in (value as object),
        ),
      ).toBe(false);
    }
  });

  it('opens the records of a renamed class, in both directions', () => {
    class Purchase {}
    const before = jsonCodec({ classes: [Order] });
    const after = jsonCodec({ classes: { Order: Purchase, Sale: Purchase } });
    const stored = (text) => Buffer.from(text);
    expect(after.decode(stored(before.encode(new Order(1))))).toBeInstanceOf(Purchase);
    expect(before.decode(stored(after.encode(new Purchase())))).toBeInstanceOf(Order);
    expect(after.decode(stored('{"$":"class Sale","v":{}}'))).toBeInstanceOf(Purchase);
  });

  it.each([
    [[Order, class Order {}]],
    [[class {}]],
    [[undefined]],
    [{ Order: undefined }],
    [{ Order: () => 1 }],
    [new Map([['Order', Order]])],
    [Order],
    [null],
  ])('refuses %p as classes', (classes) => {
    expect(() => jsonCodec({ classes: classes as never })).toThrow('{ StoredName: Class }');
  });

  it('takes a record whose class is no longer listed for an error, not for plain data', async () => {
    const store = new MemoryStore();
    await replayed(new Money(1n), { store, codec: jsonCodec({ classes: [Money] }) });
    const { service } = await startContext({ module: { store } });
    expect((await failureOf(service.execute('key', () => 0, PAY))).code).toBe(
      'IDEMPOTENCY_RECORD_UNREADABLE',
    );
  });
});

it("uses the app's own codec", async () => {
  const codec = { encode: (url) => url.href, decode: (bytes) => new URL(bytes.toString()) };
  expect(await replayed(new URL('https://shop.example/é'), { codec })).toEqual(
    new URL('https://shop.example/é'),
  );
});

it('delivers a value past maxResponseSize, and keeps the key done', async () => {
  expect((await failureOf(replayed('x'.repeat(100), { maxResponseSize: 50 }))).code).toBe(
    'IDEMPOTENCY_RESULT_UNAVAILABLE',
  );
});

it('tells a value that encodes to no bytes from undefined', async () => {
  const codec = { encode: (text) => text, decode: String };
  expect({
    emptyText: await replayed('', { codec }),
    nothing: await replayed(undefined, { codec }),
  }).toEqual({ emptyText: '', nothing: undefined });
});

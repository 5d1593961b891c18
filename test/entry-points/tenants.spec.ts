import { describe, expect, it } from '@jest/globals';
import fc from 'fast-check';
import { diffConfig, MemoryStore, type Attempt } from 'nestjs-idempotency';
import { startMethod } from '../support/calls.js';
import { ENTRY_POINTS, HANDLERS, numbered, ROUTES } from '../support/entry-points.js';
import { startIdempotency } from '../support/plain.js';
import { failureOf, logged, tampered } from '../support/tools.js';

describe.each(ENTRY_POINTS)('tenant on $kind', ({ start }) => {
  it.each([
    ['synchronous', (id) => id],
    ['async', async (id) => id],
  ])('keeps tenants apart under scope: false, when it is %s', async (_name, give) => {
    let tenant;
    const app = await start(numbered, { module: { scope: false, tenant: () => give(tenant) } });
    const runs: unknown[] = [];
    for (tenant of ['a', 'b', 'a', 'b']) runs.push((await app.call()).run);
    expect(runs).toEqual([1, 2, 1, 2]);
  });

  it('is turned off by false', async () => {
    let tenants = 0;
    const app = await start(numbered, {
      module: { tenant: () => ++tenants },
      options: { tenant: false },
    });
    await app.call();
    expect({ retry: await app.call(), tenants }).toEqual({ retry: { run: 1 }, tenants: 0 });
  });

  it('leaves the key as it is without the option if it yields nothing, and warns', async () => {
    const store = new MemoryStore();
    await (await start(numbered, { module: { store } })).call();
    const app = await start(numbered, { module: { store, tenant: () => undefined } });
    expect({ retry: await app.call(), runs: app.runs, warnings: logged('warn') }).toEqual({
      retry: { run: 1 },
      runs: 0,
      warnings: [expect.stringContaining('The tenant option returned nothing')],
    });
  });
});

it.each(ROUTES)('gives tenant the request on $kind', async ({ start }) => {
  const tenant = (context) => context.switchToHttp().getRequest().body.tenant;
  const app = await start(numbered, { options: { tenant, fingerprint: false } });
  const as = (id) => app.call({ id: 'key-1', tenant: id });
  expect({ a: await as('a'), b: await as('b'), aAgain: await as('a') }).toEqual({
    a: { run: 1 },
    b: { run: 2 },
    aAgain: { run: 1 },
  });
});

it("looks a key up under the tenant that it is given, or else the module's", async () => {
  const idempotency = startIdempotency({ tenant: () => 'a' });
  await idempotency.execute('key', () => 'of a', { process: 'default' });
  await idempotency.execute('key', () => 'of b', { process: 'default', tenant: 'b' });
  const valueOf = async (options) => (await idempotency.inspect('key', options))?.value;
  expect({
    forgotten: await idempotency.forget('key', { tenant: 'c' }),
    ambient: await valueOf({}),
    b: await valueOf({ tenant: 'b' }),
    none: await valueOf({ tenant: false }),
  }).toEqual({ forgotten: false, ambient: 'of a', b: 'of b', none: undefined });
});

it('gives no two addresses one record or one derived key', async () => {
  // Few letters, and all of them ones that the store key is built with, so that near misses are common.
  const text = fc.string({
    unit: fc.constantFrom('a', '.', ':', '%', '#', '"'),
    minLength: 1,
    maxLength: 2,
  });
  const long = text.map((end) => 'x'.repeat(200) + end);
  const id = fc.oneof(fc.constant(false), text, fc.array(text, { minLength: 1, maxLength: 2 }));
  const address = fc.record({ tenant: id, scope: id, process: text, key: fc.oneof(text, long) });
  const addresses = fc.uniqueArray(address, {
    selector: (each) => JSON.stringify(each),
    size: 'max',
    maxLength: 40,
  });
  const withSwapped = addresses.map((list) => {
    const all = list.flatMap((each) => [each, { ...each, tenant: each.scope, scope: each.tenant }]);
    return [...new Map(all.map((each) => [JSON.stringify(each), each])).values()];
  });
  await fc.assert(
    fc.asyncProperty(withSwapped, async (list) => {
      const idempotency = startIdempotency();
      const derived = new Set<string>();
      const derive = (attempt: Attempt) => void derived.add(attempt.deriveKey('charge'));
      for (const { key, ...options } of list) {
        await idempotency.execute(key, derive, options);
      }
      expect(derived.size).toBe(list.length);
    }),
    { seed: 1, numRuns: 60 },
  );
});

it("keeps tenants' derived keys apart while it is disabled", async () => {
  const idempotency = startIdempotency({ enabled: false });
  const derive = (tenant) =>
    idempotency.execute('key', (attempt) => attempt.deriveKey('charge'), {
      process: 'default',
      tenant,
    });
  expect(await derive('a')).not.toBe(await derive('b'));
});

it.each([{ id: 'a', isSuspended: false }, {}, true])('refuses %j as a tenant', async (id) => {
  const app = await startMethod(numbered, { module: { tenant: () => id } });
  expect({ error: (await failureOf(app.call())).message, runs: app.runs }).toEqual({
    error: expect.stringMatching(/tenant option .* Give the tenant's id/),
    runs: 0,
  });
});

it('writes the documented store key', async () => {
  const [store, keys] = [new MemoryStore(), [] as string[]];
  const claim = (key, bid) => (keys.push(key), store.claim(key, bid));
  const idempotency = startIdempotency({ store: tampered(store, { claim }) });
  for (const owner of [{ scope: 'x' }, { tenant: 'x' }, { tenant: 'x', scope: 'x' }]) {
    await idempotency.execute('key', () => 1, { process: 'pay', ...owner });
  }
  const x = keys[0].split(':')[0];
  expect(keys).toEqual([`${x}:pay:key`, `${x}.:pay:key`, `${x}.${x}:pay:key`]);
});

it('shows the options for callers in the snapshot and its diff', async () => {
  const [before, after] = [
    await startMethod(numbered, { options: { process: 'pay' } }),
    await startMethod(numbered, {
      module: { strict: true, tenant: () => 'a', onReplay: () => undefined },
      options: { process: 'pay', recordIf: () => true },
    }),
  ].map(({ service }) => service.handlers[0].config);
  expect(String(diffConfig(before, after)).split('\n')).toEqual([
    'strict: false -> true',
    'tenant: (not set) -> function',
    'recordIf: (not set) -> function',
    'onReplay: (not set) -> function',
  ]);
});

describe.each(HANDLERS)('an async selector on $kind', ({ start }) => {
  const dataOf = (input) => (input.body ?? input).data;

  it('gives what the synchronous one gives', async () => {
    const store = new MemoryStore();
    const startWith = (give) => {
      const select = (input) => give(dataOf(input));
      return start(numbered, {
        module: { store },
        options: { key: select, scope: select, fingerprint: select },
      });
    };
    await (await startWith((data) => data)).call({ data: 'a' });
    // A thenable, as an ORM's query is.
    const app = await startWith((data) => ({
      then: (resolve) => setImmediate(() => resolve(data)),
    }));
    expect({ same: await app.call({ data: 'a' }), runs: app.runs }).toEqual({
      same: { run: 1 },
      runs: 0,
    });
    await app.call({ data: 'b' });
    expect(app.runs).toBe(1);
  });

  describe.each(['key', 'tenant', 'scope', 'fingerprint'])('as %s', (option) => {
    it('fails the call when it rejects or throws, and leaves the key as it was', async () => {
      let select: () => unknown;
      const app = await start(numbered, { options: { [option]: () => select() } });
      const failures = [() => Promise.reject(new Error('down')), () => JSON.parse('{')];
      for (const expected of [0, 1]) {
        for (select of failures) {
          const { message } = await failureOf(app.call());
          expect(`${message} ${logged('error').join()}`).toContain(`The ${option} option of`);
        }
        expect(app.runs).toBe(expected);
        select = async () => 'id';
        expect(await app.call()).toEqual({ run: 1 });
      }
    });
  });
});

it("passes on a selector's own kind of error as it is", async () => {
  class NoAccount extends Error {}
  const app = await startMethod(numbered, {
    options: { scope: () => Promise.reject(new NoAccount()) },
  });
  expect(await failureOf(app.call())).toBeInstanceOf(NoAccount);
});

it.each([new TypeError('Failed to fetch'), new Error('down')])(
  "fails a consumer's call if the module's async scope rejects with %p",
  async (outage) => {
    const app = await startMethod(numbered, { module: { scope: () => Promise.reject(outage) } });
    expect({ cause: (await failureOf(app.call())).cause, runs: app.runs }).toEqual({
      cause: outage,
      runs: 0,
    });
  },
);

import { describe, expect, it } from '@jest/globals';
import fc from 'fast-check';
import { MemoryStore } from 'nestjs-idempotency';
import { golden } from '../formats/released.js';
import { startContext, startRoute } from '../support/apps.js';
import { down, failureOf, gate, logged, tampered } from '../support/tools.js';
import { AT, collect, PAY } from './support.js';

const HOUR = 3_600_000;
const keysOf = async (listing) => (await collect<{ key }>(listing)).map(({ key }) => key).sort();

describe('the filters', () => {
  async function start() {
    const { service } = await startContext({ module: { tenant: () => 'ambient' } });
    const owners = {
      'a-ann': { tenant: 'a', scope: 'ann' },
      'a-bob': { tenant: 'a', scope: 'bob' },
      'a-nobody': { tenant: 'a' },
      'b-ann': { tenant: 'b', scope: 'ann' },
      'none-ann': { tenant: false, scope: 'ann' },
      'seven-eight': { tenant: 7, scope: 8 },
    };
    for (const [key, owner] of Object.entries(owners)) {
      await service.execute(key, () => key, { process: 'pay', ...owner });
    }
    return service;
  }

  it.each([
    [{}, 'a-ann a-bob a-nobody b-ann none-ann seven-eight'],
    [{ tenant: 'a' }, 'a-ann a-bob a-nobody'],
    [{ tenant: false }, 'none-ann'],
    [{ scope: 'ann' }, 'a-ann b-ann none-ann'],
    [{ tenant: 'a', scope: false }, 'a-nobody'],
    [{ tenant: '7', scope: '8', state: undefined }, 'seven-eight'],
    [{ process: 'pa' }, ''],
  ])('%j gives "%s"', async (filter, keys) => {
    expect((await keysOf((await start()).list(filter))).join(' ')).toBe(keys);
  });

  it.each([
    [{ tenant: undefined }, 'The tenant is undefined or empty'],
    [{ scope: '' }, 'The scope is undefined or empty'],
    [{ state: 'stuck' }, "'abandoned'"],
    [{ tennant: 'a' }, 'Write "tenant"'],
  ])('%o is refused', async (filter, message) => {
    const error = await failureOf(collect((await start()).list(filter as never)));
    expect(error.message).toContain(message);
  });

  it("refuse another tenant's ref, where the lookup names a tenant", async () => {
    const service = await start();
    const [{ ref }] = await collect(service.list({ tenant: 'b' }));
    const error = await failureOf(service.forget(ref, { ...AT, tenant: 'a' }));
    expect({
      code: error.code,
      own: (await service.inspect(ref, { ...AT, tenant: 'b' }))?.value,
      anyone: (await service.inspect(ref, AT))?.value,
    }).toEqual({ code: 'IDEMPOTENCY_KEY_INVALID', own: 'b-ann', anyone: 'b-ann' });
  });
});

describe('a ref', () => {
  it('is safe in a URL, hides the scope, and addresses its key, whatever that is made of', async () => {
    const { service, events } = await startContext();
    const text = fc.string({ unit: 'binary', minLength: 1, maxLength: 40 });
    const property = fc.asyncProperty(text, text, async (key, name) => {
      const options = { process: `p${name}`, scope: 'secret', tenant: 'secret' };
      const derived = await service.execute(key, (attempt) => attempt.deriveKey('charge'), options);
      const [{ ref, ...listed }] = await collect(service.list());
      expect(ref).toMatch(/^[\w.:~-]+$/);
      expect(ref).not.toContain('secret');
      expect([undefined, `${key} p${name}`]).toContain(
        listed.key && `${listed.key} ${listed.process}`,
      );
      expect({
        inEvent: events.at(-1)?.ref,
        byRef: await service.deriveKey(ref, 'charge', AT),
        byKey: await service.deriveKey(key, 'charge', options),
        isForgotten: await service.forget(ref, AT),
      }).toEqual({ inEvent: ref, byRef: derived, byKey: derived, isForgotten: true });
    });
    await fc.assert(property, { seed: 19, numRuns: 100 });
  });

  it('is all that is listed of a key that was shortened, which a filter leaves out with a warning', async () => {
    const { service } = await startContext();
    await service.execute('k'.repeat(250), (attempt) => attempt.step('charge', () => 1), PAY);
    expect({
      all: await collect(service.list()),
      filtered: await collect(service.list({ process: 'pay' })),
      warnings: logged('warn'),
    }).toEqual({
      all: [{ ref: expect.any(String), state: 'completed', expiresAt: expect.any(Date) }],
      filtered: [],
      warnings: [expect.stringContaining('filter by state alone')],
    });
  });

  it("is the attempt's in the event of a step that failed", async () => {
    const store = new MemoryStore();
    const claim = (key, given) => (key.includes(':step:') ? down() : store.claim(key, given));
    const { service, events } = await startContext({
      module: { store: tampered(store, { claim }) },
    });
    await failureOf(
      service.execute('key', (attempt) => attempt.step('charge', () => 1), { process: 'default' }),
    );
    const refOf = (type) => events.find((event) => event.type === type)!.ref;
    expect(refOf('error')).toBe(refOf('miss'));
  });

  it.each(['order-1', '', undefined, 7, '::key:step:charge', '::a b', `::${'k'.repeat(200)}`])(
    'cannot be %j',
    async (text) => {
      const { service } = await startContext();
      expect((await failureOf(service.inspect(text as never, AT))).message).toContain('not a ref');
    },
  );
});

it("lists a route's header keys under no process, and warns whoever asks by its process", async () => {
  const { service, send } = await startRoute('Express', () => 1, {
    options: { process: 'pay', key: 'body.id' },
  });
  await send({ key: 'from-header' });
  await service.execute('from-code', () => 1, PAY);
  expect({
    header: await collect(service.list({ from: 'header' })),
    process: await keysOf(service.list({ process: 'pay' })),
    warnings: logged('warn').filter((line) => line.includes('list()')),
  }).toEqual({
    header: [expect.objectContaining({ key: 'from-header', process: '' })],
    process: ['from-code'],
    warnings: [expect.stringMatching(/Things\.create.*from: 'header'/)],
  });
});

it("takes the empty process of a header's key as a condition on a ref", async () => {
  const { service, send } = await startRoute('Express', () => 1);
  await send();
  await service.execute('key', () => 1, PAY);
  const outcomes = {};
  for await (const { ref, process } of service.list()) {
    outcomes[process!] = await service.inspect(ref, { ...AT, process: '' }).then(
      (found) => found?.state,
      (error) => error.code,
    );
  }
  expect(outcomes).toEqual({ '': 'completed', pay: 'IDEMPOTENCY_KEY_INVALID' });
});

it('lists and addresses every key that the first release wrote', async () => {
  const claim = { token: 't', lease: 1, ttl: HOUR, mayTakeOver: false };
  for (const { writes } of Object.values<{ writes }>(golden)) {
    const store = new MemoryStore();
    for (const { key, fingerprint, record } of writes) {
      await store.complete(key, { ...claim, fingerprint }, Buffer.from(record, 'base64'));
    }
    const { service } = await startContext({ module: { store } });
    const listed = await collect(service.list());
    const own = new Set(writes.map(({ key }) => key.replace(/:(step|slot):.*/, '')));
    expect(listed).toHaveLength(own.size);
    for (const { ref, state } of listed) await service.forget(ref, { ...AT, ifState: state });
    expect(await collect(service.list())).toEqual([]);
  }
});

describe('a listing', () => {
  const page = (name) => [{ key: `:pay:${name}`, state: 'completed', timeLeft: HOUR }];
  const over = async (list) => {
    const store = tampered(new MemoryStore(), { list });
    return (await startContext({ module: { store, storeTimeout: 50 } })).service;
  };

  it('reads no page ahead, and closes when its reader stops', async () => {
    const seen = { pages: 0, isClosed: false };
    const service = await over(async function* () {
      try {
        for (;;) yield page(++seen.pages);
      } finally {
        seen.isClosed = true;
      }
    });
    for await (const { key } of service.list()) if (key === '3') break;
    await new Promise(setImmediate);
    expect(seen).toEqual({ pages: 3, isClosed: true });
  });

  it.each([
    ['fails', down],
    ['hangs', () => gate().pass()],
  ])('throws if the store %s midway, and does not just end', async (_, fault) => {
    const service = await over(async function* () {
      yield page('first');
      await fault();
    });
    expect((await failureOf(collect(service.list()))).code).toBe('IDEMPOTENCY_STORE_UNAVAILABLE');
  });

  it('says so if the store has none', async () => {
    expect((await failureOf(collect((await over(undefined)).list()))).message).toBe(
      'custom store cannot list its keys: it has no list().',
    );
  });
});

import { describe, expect, it, jest } from '@jest/globals';
import { keyValueStore, MemoryStore } from 'nestjs-idempotency';
import { expectRefusal, hijacked, startContext, startRoute } from '../support/apps.js';
import { down, failureOf, gate, logged, tampered } from '../support/tools.js';
import {
  codeOf,
  collect,
  fail,
  halfway,
  never,
  NOTHING_LEFT,
  onCall,
  ORDER,
  PAY,
  SEALED,
} from './support.js';

const ANN = { scope: 'ann' };
const HERS = { ...PAY, ...ANN };
const charge = (attempt) => attempt.step('charge', () => 'secret');

/** Every record in the store, as text. */
async function contentOf(store) {
  const keys = (await collect<{ key }[]>(store.list(''))).flat();
  const entries = await Promise.all(keys.map(({ key }) => store.get(key)));
  return entries.map(({ record }) => String(record)).join();
}

it.each([
  [{ tenant: 'a', scope: 'ann' }, 'a-ann'],
  [{ tenant: 'a' }, 'a-ann a-bob a-nobody'],
  [{ scope: 'ann' }, 'a-ann b-ann none-ann'],
  [{ tenant: false, scope: 'ann' }, 'none-ann'],
  [{ tenant: 'a', scope: false }, 'a-nobody'],
])('%j erases "%s"', async (owner, keys) => {
  const { service } = await startContext({ module: { tenant: () => 'ambient' } });
  const owners = {
    'a-ann': { tenant: 'a', scope: 'ann' },
    'a-bob': { tenant: 'a', scope: 'bob' },
    'a-nobody': { tenant: 'a' },
    'b-ann': { tenant: 'b', scope: 'ann' },
    'none-ann': { tenant: false, scope: 'ann' },
  };
  const run = (work) =>
    Promise.all(
      Object.entries(owners).map(([key, each]) =>
        service.execute(key, work, { ...PAY, ...each }).then(
          () => [],
          ({ code }) => (code === 'IDEMPOTENCY_RESULT_UNAVAILABLE' ? key : code),
        ),
      ),
    );
  await run(() => 1);
  const { erased } = await service.erase(owner);
  expect({ erased, keys: (await run(never)).flat().join(' ') }).toEqual({
    erased: keys.split(' ').length,
    keys,
  });
});

it.each([
  [undefined, 'needs the id'],
  [{}, 'needs the id'],
  [{ tenant: false }, 'needs the id'],
  [{ tenant: 'a', scope: undefined }, 'The scope is undefined or empty'],
  [{ ...ANN, process: 'pay' }, 'process'],
])('%o is refused', async (owner, message) => {
  const { service } = await startContext();
  expect((await failureOf(service.erase(owner as never))).message).toContain(message);
});

it.each([
  [keyValueStore(new Map()), 'keyValueStore cannot erase: it has no list().'],
  [
    tampered(new MemoryStore(), {}),
    'custom store cannot erase: it has no list() and no replaceRecord().',
  ],
])('names what a store lacks (%#)', async (store, message) => {
  const { service } = await startContext({ module: { store } });
  expect((await failureOf(service.erase(ANN))).message).toBe(message);
});

it('leaves no value of a completed, failed or abandoned key, however long the keys of its steps', async () => {
  const { service, store, abandon } = await onCall();
  await abandon('dead', halfway, ANN);
  for (const padding of ['', 'k'.repeat(172)]) {
    await service.execute(`done${padding}`, charge, HERS);
    await fail(service, `fail${padding}`, ANN);
  }
  const states = async () => (await collect(service.list())).map(({ key, state }) => [key, state]);
  const before = { content: await contentOf(store), states: await states() };
  expect(before.content).toMatch(/secret|ch_1/);
  expect([await service.erase(ANN), await service.erase(ANN)]).toEqual([
    { erased: 7, ...NOTHING_LEFT },
    { erased: 0, ...NOTHING_LEFT },
  ]);
  expect(await contentOf(store)).not.toMatch(/secret|ch_1/);
  expect(await states()).toEqual(before.states);
});

describe('given a tenant, in an app with no tenant option', () => {
  const left = (unknownOwner) => ({ ...NOTHING_LEFT, erased: 0, unknownOwner });

  it('erases what a call has stored under that tenant', async () => {
    const { service } = await startContext();
    await service.execute('key', () => 'secret', { ...HERS, tenant: 'a' });
    expect(await service.erase({ tenant: 'b' })).toEqual(left(0));
    expect(await service.erase({ tenant: 'a' })).toEqual({ ...NOTHING_LEFT, erased: 1 });
    expect(logged('warn')).toEqual([]);
  });

  it("counts each result with no tenant as left, whatever the user's fields are called", async () => {
    const app = await startRoute('Express', () => 'secret', {
      guard: (request) => (request.user = JSON.parse(request.headers['x-test'])),
    });
    const as = (user) => app.send({ headers: { 'x-test': JSON.stringify(user) } });
    await as({ id: 'ann', clinicId: 'acme' });
    await as({ id: 'bob', orgId: 'acme' });
    expect(await app.service.erase({ ...ANN, tenant: 'acme' })).toEqual(left(1));
    expect(await app.service.erase({ tenant: 'acme' })).toEqual(left(2));
    expect(logged('warn')).toEqual([expect.stringContaining('{ scope, tenant: false }')]);
    expect(await app.service.erase({ ...ANN, tenant: false })).toEqual({
      ...NOTHING_LEFT,
      erased: 1,
    });
    expect(await app.service.erase({ ...ANN, tenant: 'acme' })).toEqual(left(0));
  });

  it.each(['acme', 0])('counts running, unreadable and shortened keys too (%j)', async (tenant) => {
    const [store, work] = [new MemoryStore(), gate()];
    const sealed = await startContext({ module: { ...SEALED, store } });
    const { service } = await startContext({ module: { store } });
    await sealed.service.execute('unreadable', () => 'secret', HERS);
    await service.execute('k'.repeat(200), () => 'secret', HERS);
    await service.execute('his', () => 'secret', { ...PAY, scope: 'bob' });
    const running = service.execute('running', () => work.pass(), HERS);
    await work.reached;
    const counts = await service.erase({ ...ANN, tenant });
    work.open();
    await running;
    expect(counts).toEqual(left(3));
  });
});

it('keeps the fingerprint and the context', async () => {
  const app = await startRoute('Express', () => 'secret', {
    module: SEALED,
    options: { scope: () => 'ann' },
  });
  const from = (tenant) => ({ headers: { 'x-tenant-id': tenant } });
  await app.send(from('a'));
  await app.service.erase(ANN);
  expectRefusal(await app.send(from('a')), 410, 'RESULT_UNAVAILABLE');
  expectRefusal(await app.send(from('b')), 422, 'KEY_REUSED');
  expectRefusal(await app.send({ ...from('a'), body: { other: true } }), 422, 'KEY_REUSED');
  expect(app.runs).toBe(1);
});

it('leaves an imported key done for any request', async () => {
  const { service } = await onCall();
  await service.resolve('key', { value: 'secret' }, HERS);
  await service.erase(ANN);
  expect(await codeOf(service.execute('key', never, { ...ORDER, ...ANN }))).toBe(
    'IDEMPOTENCY_RESULT_UNAVAILABLE',
  );
});

it('keeps out a response that ends after its key was marked as done', async () => {
  const rest = gate();
  const app = await startRoute(
    'Fastify',
    (given) => {
      const raw = hijacked(given).writeHead(200);
      raw.write('half');
      void rest.pass().then(() => raw.end(' a secret'));
    },
    { ownsResponse: true, options: { lease: 200, maxRunTime: 200, scope: () => 'ann' } },
  );
  const first = app.send();
  await app.seen('complete');
  await app.service.erase(ANN);
  rest.open();
  await first.catch(() => undefined);
  expectRefusal(await app.send(), 410, 'RESULT_UNAVAILABLE');
});

it('counts running work and leaves it alone, for a second call', async () => {
  const { service, store } = await onCall();
  const work = gate();
  const running = service.execute('key', (attempt) => charge(attempt).finally(work.pass), HERS);
  await work.reached;
  const first = await service.erase(ANN);
  work.open();
  expect({ first, value: await running, second: await service.erase(ANN) }).toEqual({
    first: { ...NOTHING_LEFT, erased: 0, running: 2 },
    value: 'secret',
    second: { ...NOTHING_LEFT, erased: 2 },
  });
  expect(await contentOf(store)).not.toContain('secret');
});

it("finds the owner of a key that is stored as a hash, and leaves another's", async () => {
  const { service } = await onCall();
  const [key, his] = ['k'.repeat(250), { ...HERS, scope: 'bob' }];
  for (const caller of [HERS, his]) await service.execute(key, charge, caller);
  expect({
    erasure: await service.erase(ANN),
    hers: await codeOf(service.execute(key, never, HERS)),
    his: await service.execute(key, never, his),
  }).toEqual({
    erasure: { ...NOTHING_LEFT, erased: 2 },
    hers: 'IDEMPOTENCY_RESULT_UNAVAILABLE',
    his: 'secret',
  });
});

it('counts what it cannot decrypt, and what shows no owner, and changes neither', async () => {
  const { service: app, store } = await onCall(new MemoryStore(), SEALED);
  const keys = ['key', 'k'.repeat(250)];
  for (const key of keys) await app.execute(key, () => 'secret', HERS);
  const { service } = await startContext({ module: { store } });
  expect({
    erasure: await service.erase(ANN),
    values: await Promise.all(keys.map((key) => app.execute(key, never, HERS))),
  }).toEqual({
    erasure: { ...NOTHING_LEFT, erased: 0, unreadable: 1, unknownOwner: 1 },
    values: ['secret', 'secret'],
  });
});

it('rejects if the store fails, and a second call does the rest', async () => {
  const { service, store } = await onCall();
  await service.execute('key', () => 'secret', HERS);
  jest.spyOn(store, 'replaceRecord').mockImplementationOnce(down);
  expect([await codeOf(service.erase(ANN)), await service.erase(ANN)]).toEqual([
    'IDEMPOTENCY_STORE_UNAVAILABLE',
    { erased: 1, ...NOTHING_LEFT },
  ]);
});

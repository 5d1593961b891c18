import { describe, expect, it } from '@jest/globals';
import { Injectable, UseGuards } from '@nestjs/common';
import { IdempotencyService, MemoryStore } from 'nestjs-idempotency';
import { collectIdempotencyMetrics } from 'nestjs-idempotency/prometheus';
import { Registry } from 'prom-client';
import { observe, startRoute } from '../support/apps.js';
import { HANDLERS, SERVICES, ENTRY_POINTS, numbered } from '../support/entry-points.js';
import { listen, startIdempotency, startPlainRoute } from '../support/plain.js';
import { down, failureOf, gate, tampered } from '../support/tools.js';

const ref = expect.any(String);
const nested = (depth: number) => (depth === 0 ? 1 : [nested(depth - 1)]);
const TOO_DEEP = nested(250);

/** Gives the `rejected` events since it was last asked. */
function watch(service) {
  const { events } = observe(service);
  return () =>
    events
      .splice(0)
      .filter((event) => event.type === 'rejected')
      .map(({ code, key, ref }) => ({ code: code.replace('IDEMPOTENCY_', ''), key, ref }));
}

/** A store that says what the key asks it to, for states that take long to bring about. */
function scripted() {
  const store = new MemoryStore();
  const claim = (key: string, given) => {
    if (key.includes('down')) return down();
    if (key.includes('lost') && given.mayTakeOver) {
      return { state: 'running', fingerprint: 'other' };
    }
    const isDead = key.includes('dead');
    return isDead
      ? { state: 'abandoned', fingerprint: given.fingerprint }
      : store.claim(key, given);
  };
  const complete = async (key: string, given, record) =>
    !key.includes('lost') && store.complete(key, given, record);
  return tampered(store, { claim: async (key, given) => claim(key, given), complete });
}

it.each(ENTRY_POINTS)('$kind reports each refusal once', async (entryPoint) => {
  const work = gate();
  const isService = SERVICES.includes(entryPoint);
  const app = await entryPoint.start(
    async ({ attempt }) => {
      if (attempt.key === 'slow') await work.pass();
      if (attempt.key === 'step') await attempt.step('dead', () => 1);
      if (attempt.key === 'outer') {
        await app.service.execute('inner-dead', () => 1, { process: 'default' });
      }
      return { text: 'x'.repeat(attempt.key === 'large' ? 2000 : 1) };
    },
    {
      module: { store: scripted(), onAbandoned: 'reject', maxResponseSize: 1000 },
      options: { onConflict: 'reject' },
    },
  );
  const rejections = watch(app.service);
  const refusalsOf = async (id: string) => (await failureOf(app.call({ id })), rejections());

  const first = app.call({ id: 'slow' });
  await work.reached;
  const inUse = await refusalsOf('slow');
  work.open();
  await first;
  await app.call({ id: 'slow' });
  await app.call({ id: 'large' });
  expect({
    inUse,
    accepted: rejections(),
    invalid: await refusalsOf('secret'.repeat(50)),
    gone: await refusalsOf('large'),
    unknown: await refusalsOf('dead'),
    lost: await refusalsOf('lost'),
    step: await refusalsOf('step'),
    nested: await refusalsOf('outer'),
    // Last, since after an outage an abandoned key counts as running for a while.
    outage: await refusalsOf('down'),
  }).toEqual({
    inUse: [{ code: 'KEY_IN_USE', key: 'slow', ref }],
    accepted: [],
    invalid: [{ code: 'KEY_INVALID', key: '' }],
    gone: [{ code: 'RESULT_UNAVAILABLE', key: 'large', ref }],
    unknown: [{ code: 'OUTCOME_UNKNOWN', key: 'dead', ref }],
    lost: [{ code: 'KEY_IN_USE', key: 'lost', ref }],
    outage: isService ? [] : [{ code: 'STORE_UNAVAILABLE', key: 'down', ref }],
    step: [{ code: 'OUTCOME_UNKNOWN', key: 'step', ref }],
    nested: [{ code: 'OUTCOME_UNKNOWN', key: 'inner-dead', ref }],
  });
  const at = { from: 'ref' } as const;
  expect(await app.service.inspect(inUse[0].ref, at)).toMatchObject({ state: 'completed' });
});

it.each(HANDLERS)(
  '$kind reports a missing key, a reused one and too deep a request',
  async ({ start }) => {
    const app = await start(numbered, {
      options: { required: true, fingerprint: true, header: false },
    });
    const rejections = watch(app.service);
    const refusalsOf = async (input: object) => (await failureOf(app.call(input)), rejections());
    await app.call({ id: 'key', data: 1 });
    const reused = await refusalsOf({ id: 'key', data: 2 });
    expect({
      reused,
      missing: await refusalsOf({}),
      tooDeep: await refusalsOf({ id: 'key', data: TOO_DEEP }),
    }).toEqual({
      reused: [{ code: 'KEY_REUSED', key: 'key', ref }],
      missing: [{ code: 'KEY_REQUIRED', key: '' }],
      tooDeep: [{ code: 'REQUEST_TOO_LARGE', key: '' }],
    });
  },
);

describe.each([
  { kind: 'Nest on Express', start: (spec) => startRoute('Express', numbered, spec) },
  { kind: 'Nest on Fastify', start: (spec) => startRoute('Fastify', numbered, spec) },
  { kind: 'the middleware', start: (spec) => startPlainRoute('node:http', numbered, spec) },
  { kind: 'the Fastify plugin', start: (spec) => startPlainRoute('Fastify', numbered, spec) },
])('$kind', ({ start }) => {
  it("reports a header that is invalid under its route's labels, without its text", async () => {
    const app = await start({});
    await app.send();
    const [{ source, process, route }] = app.events.splice(0);
    await app.send({ key: '"secret' });
    expect(app.events).toStrictEqual([
      {
        type: 'rejected',
        code: 'IDEMPOTENCY_KEY_INVALID',
        key: '',
        source,
        process,
        ...(route && { route }),
      },
    ]);
  });
});

it('reports a body that is too large for the middleware to read', async () => {
  const idempotency = startIdempotency({ maxRequestSize: 100 });
  const protect = idempotency.middleware();
  const app = await listen((request, response) => protect(request, response, () => response.end()));
  const rejections = watch(idempotency);
  await app.send({ body: { user: 'a'.repeat(200) } });
  expect(rejections()).toEqual([{ code: 'REQUEST_TOO_LARGE', key: '' }]);
});

it('reports a service call with too deep a fingerprint, and no lookup', async () => {
  const idempotency = startIdempotency();
  const rejections = watch(idempotency);
  await failureOf(idempotency.inspect(''));
  await failureOf(idempotency.forget(''));
  await failureOf(
    idempotency.execute('deep', () => 1, { process: 'default', fingerprint: TOO_DEEP }),
  );
  expect(rejections()).toEqual([{ code: 'REQUEST_TOO_LARGE', key: '' }]);
});

it("reports a route whose service call met an outage, and not a step's refusal that it handles", async () => {
  const app = await startRoute(
    'Express',
    ({ attempt }) =>
      attempt.key === 'outer'
        ? app.service.execute('down', () => 1, { process: 'default' })
        : attempt.step('dead', () => 1).catch(() => 'handled'),
    { module: { store: scripted(), onAbandoned: 'reject' } },
  );
  const rejections = watch(app.service);
  for (const key of ['step', 'outer']) await app.send({ key });
  expect(rejections()).toEqual([{ code: 'STORE_UNAVAILABLE', key: 'outer', ref }]);
});

it('reports nothing for willReplay', async () => {
  @Injectable()
  class OnlyReplays {
    constructor(private readonly idempotency: IdempotencyService) {}
    canActivate = (context) => this.idempotency.willReplay(context);
  }
  const options = { required: true, scope: () => 'user' };
  const app = await startRoute('Express', numbered, {
    options,
    decorators: [UseGuards(OnlyReplays)],
  });
  for (const key of [null, '"invalid', 'key']) expect((await app.send({ key })).status).toBe(403);
  expect(app.events).toEqual([]);
});

it('counts rejections by code in Prometheus, from zero', async () => {
  const [app, registry] = [await startRoute('Express', numbered), new Registry()];
  collectIdempotencyMetrics(app.service, { registry });
  const countsOf = async (code: string) => {
    const { values } = await registry.getSingleMetric('idempotency_rejections_total')!.get();
    const series = values.filter(({ labels }) => labels.code === `IDEMPOTENCY_${code}`);
    return Object.fromEntries(series.map(({ labels, value }) => [labels.process, value]));
  };
  expect(await countsOf('KEY_INVALID')).toEqual({ 'ALL /things': 0 });
  await app.send({ key: '"invalid' });
  await app.service.execute('key', () => 1, { process: 'ship' });
  expect(await countsOf('KEY_INVALID')).toEqual({ 'ALL /things': 1, ship: 0 });
});

it("counts a middleware's runs and rejections under one label, which no client can choose", async () => {
  const [idempotency, registry] = [startIdempotency(), new Registry()];
  const protect = idempotency.middleware({ key: 'body.id', header: false, required: true });
  collectIdempotencyMetrics(idempotency, { registry });
  const app = await listen((request, response) => protect(request, response, () => response.end()));
  await app.send({ path: '/hooks/secret', body: { id: 'event' } });
  await app.send({ path: '/hooks/secret', body: {} });
  const counted = (await registry.metrics()).match(/^\w+_total.* 1$/gm);
  expect(counted).toEqual([
    'idempotency_misses_total{source="http",process="middleware",route=""} 1',
    expect.stringMatching(/^idempotency_rejections_total.*process="middleware".*KEY_REQUIRED/),
  ]);
});

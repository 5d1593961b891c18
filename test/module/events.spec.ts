import { hash } from 'node:crypto';
import { expect, it, jest } from '@jest/globals';
import { HttpException } from '@nestjs/common';
import { MemoryStore } from 'nestjs-idempotency';
import { collectIdempotencyMetrics } from 'nestjs-idempotency/prometheus';
import { Registry } from 'prom-client';
import { startContext, startRoute } from '../support/apps.js';
import { until } from '../support/servers/process.js';
import { afterTest, down, failureOf, gate, logged, logs, tampered } from '../support/tools.js';

const number = expect.any(Number);

it('reports a route to the stream and to the hooks, by its pattern', async () => {
  class Hooks {
    calls: string[] = [];
    onCacheHit({ type }) {
      this.calls.push(type);
    }
    onCacheMiss({ type }) {
      this.calls.push(type);
    }
    onCacheSkip({ status }) {
      this.calls.push(`skip ${status}`);
    }
    onLockContention({ type }) {
      this.calls.push(type);
    }
  }
  const [metrics, work] = [new Hooks(), gate()];
  const app = await startRoute(
    'Express',
    ({ run }) => (run === 1 ? Promise.reject(new HttpException('busy', 429)) : work.pass()),
    { module: { metrics } },
  );
  const sent = { path: '/things/42' };
  await app.send(sent);
  const first = app.send(sent);
  await work.reached;
  await app.send(sent);
  work.open();
  await first;
  await app.send(sent);
  await app.send();

  const common = {
    key: 'key-1',
    ref: expect.any(String),
    source: 'http',
    process: 'ALL /things',
    route: 'ALL /things',
    storeTime: number,
  };
  const details = [
    { type: 'miss' },
    { type: 'skip', status: 429, duration: number },
    { type: 'miss' },
    { type: 'contention' },
    { type: 'rejected', code: 'IDEMPOTENCY_KEY_IN_USE', storeTime: undefined },
    { type: 'complete', duration: number, kept: true },
    { type: 'hit' },
    { type: 'mismatch' },
    { type: 'rejected', code: 'IDEMPOTENCY_KEY_REUSED', storeTime: undefined },
  ];
  expect(app.events).toEqual(details.map((detail) => ({ ...common, ...detail })));
  expect(metrics.calls).toEqual(['miss', 'skip 429', 'miss', 'contention', 'hit']);
});

it('reports takeovers and lost leases, to Prometheus too', async () => {
  const { service, events } = await startContext({
    module: { store: tampered(new MemoryStore(), { renew: down }) },
  });
  const registry = new Registry();
  collectIdempotencyMetrics(service, { registry });
  const options = { process: 'fulfil' };
  await failureOf(
    service.execute('key', () => service.execute('key', () => 'heir', options), {
      ...options,
      lease: 30,
    }),
  );

  expect(events.map(({ type }) => type)).toEqual(
    expect.arrayContaining(['takeover', 'lease-lost', 'error']),
  );
  const text = await registry.metrics();
  for (const name of ['takeovers', 'lost_leases']) {
    expect(text).toContain(
      `idempotency_${name}_total{source="service",process="fulfil",route=""} 1`,
    );
  }
  expect(text).toMatch(/idempotency_store_errors_total\{.*\} [1-9]/);
});

it('keeps labels bounded when an app puts ids in process, and removes its metrics at shutdown', async () => {
  const { app, service } = await startContext();
  const registry = new Registry();
  collectIdempotencyMetrics(service, { registry, prefix: 'once_' });
  for (let id = 0; id < 300; id++) {
    await service.execute(`key-${id}`, () => 1, { process: `order-${id}` });
  }
  const text = await registry.metrics();
  expect(text.match(/^once_misses_total\{/gm)).toHaveLength(101);
  expect(text).not.toContain('key-');
  await app.close();
  expect(registry.getMetricsAsArray()).toEqual([]);
});

it('logs a hook that throws or rejects, and lets it reach no call and no other hook', async () => {
  const store = new MemoryStore();
  const onError = jest.fn();
  const metrics = {
    onCacheMiss: () => JSON.parse('{'),
    onCacheHit: down,
    onError: () => JSON.parse('{'),
  };
  const { service } = await startContext({
    module: { store: tampered(store, { get: down }), metrics, onError },
  });
  expect({
    first: await service.execute('key', () => 1, { process: 'default' }),
    retry: await service.execute('key', () => 2, { process: 'default' }),
  }).toEqual({ first: 1, retry: 1 });
  await failureOf(service.inspect('key'));
  expect(onError.mock.calls).toEqual([
    [
      new Error('down'),
      {
        type: 'error',
        operation: 'get',
        cause: new Error('down'),
        key: 'key',
        ref: expect.any(String),
        process: 'default',
        source: 'service',
      },
    ],
  ]);
  await until('three lines', () => logged('error: The hook').length === 3);
});

it('does not flood the log in an outage', async () => {
  const { service, events } = await startContext({
    module: { store: tampered(new MemoryStore(), { claim: down }) },
  });
  jest.useFakeTimers({ doNotFake: ['nextTick', 'setImmediate'] });
  afterTest(() => jest.useRealTimers());
  for (let key = 0; key < 500; key++) {
    await failureOf(service.execute(key, () => 1, { process: 'default' }));
  }
  jest.advanceTimersByTime(10_000);
  await failureOf(service.execute('later', () => 1, { process: 'default' }));
  expect(events).toHaveLength(501);
  expect(logged('error')).toEqual([
    'error: A call of default could not take its key in the store: down',
    'error: A call of default could not take its key in the store: down (and 499 more since the last report)',
  ]);
});

it('puts no body, credential or raw key in an event, a log line or a store key', async () => {
  const store = new MemoryStore();
  const storeKeys: string[] = [];
  const claim = (key, given) => (storeKeys.push(key), store.claim(key, given));
  const decode = () => JSON.parse('secret-body');
  const app = await startRoute('Express', ({ req }) => req.body, {
    module: {
      store: tampered(store, { claim }),
      hashKey: true,
      scope: 'headers.x-api-key',
      codec: { encode: (value) => JSON.stringify(value), decode },
    },
  });
  for (const headers of [{ 'x-api-key': 'secret-api-key' }, { authorization: 'secret-token' }]) {
    for (const card of ['secret-body', 'secret-body', 'other']) {
      await app.send({ key: 'secret-key', headers, body: { card } });
    }
  }
  await app.service.execute('secret-key', () => 'secret-body', { process: 'default' });
  await failureOf(app.service.execute('secret-key', () => 1, { process: 'default' }));

  expect(new Set(app.events.map(({ key }) => key))).toEqual(
    new Set([hash('sha256', 'secret-key')]),
  );
  const causes = app.events.flatMap((event) => (event.type === 'error' ? event.cause.message : []));
  expect(causes).toHaveLength(1);
  expect(JSON.stringify([app.events, causes, logs, storeKeys])).not.toContain('secret');
});

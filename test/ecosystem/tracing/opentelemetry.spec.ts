import http from 'node:http';
import { afterAll, beforeAll, describe, expect, it } from '@jest/globals';
import { context, metrics, propagation, trace } from '@opentelemetry/api';
import { HttpInstrumentation } from '@opentelemetry/instrumentation-http';
import { MeterProvider, MetricReader, type DataPoint } from '@opentelemetry/sdk-metrics';
import {
  InMemorySpanExporter,
  NodeTracerProvider,
  SimpleSpanProcessor,
} from '@opentelemetry/sdk-trace-node';
import { Redis } from 'ioredis';
import { instrumentIdempotency } from 'nestjs-idempotency/opentelemetry';
import { collectIdempotencyMetrics } from 'nestjs-idempotency/prometheus';
import { Registry } from 'prom-client';
import { ADAPTERS, startRoute } from '../../support/apps.js';
import { startIdempotency } from '../../support/plain.js';
import { storeOn, trafficOf } from '../../support/redis-app.js';
import { LOOPBACK, until, type Server } from '../../support/servers/process.js';
import { startRedis } from '../../support/servers/redis.js';
import { useShop } from '../../support/shop.js';
import { afterTest, describeWith, down, failureOf } from '../../support/tools.js';

const OUTCOME = 'idempotency.outcome';
const exporter = new InMemorySpanExporter();

// Jest loads modules itself, so the instrumentation's hook on `require` would never fire.
const instrumentation = new HttpInstrumentation({ disableOutgoingRequestInstrumentation: true });
const [httpModule] = instrumentation.getModuleDefinitions();
beforeAll(() => {
  new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] }).register();
  httpModule.patch!(http);
});
afterAll(() => {
  httpModule.unpatch!(http);
  for (const api of [instrumentation, trace, context, propagation]) api.disable();
});

/** The outcome on each server span, by the name that its request gave as its user agent. */
async function outcomes(count: number) {
  await until('the spans', () => exporter.getFinishedSpans().length === count);
  const spans = exporter.getFinishedSpans();
  exporter.reset();
  expect(JSON.stringify(spans.map(({ attributes }) => attributes))).not.toContain('secret');
  return Object.fromEntries(
    spans.map(({ attributes }) => [attributes['user_agent.original'], attributes[OUTCOME]]),
  );
}

const named = (name: string, key: string | null, card = 'secret-body') => ({
  key,
  body: { card },
  headers: { 'user-agent': name, authorization: 'Bearer secret' },
});

describeWith(['redis-server'], 'on Redis', () => {
  let redis: Server;
  beforeAll(async () => void (redis = await startRedis()));

  it.each(ADAPTERS)('gives each request of a batch its own outcome on %s', async (adapter) => {
    const store = storeOn(new Redis(redis.port, LOOPBACK), { prefix: `${adapter}:` });
    const app = await startRoute(adapter, ({ req }) => req.body, { module: { store } });
    instrumentIdempotency(app.service);
    const ids = Array.from({ length: 10 }, (_, id) => id);
    await Promise.all(ids.map((id) => app.send(named(`first ${id}`, `secret-old-${id}`))));
    await outcomes(ids.length);

    const requests = ids.flatMap((id) => [
      named(`ran ${id}`, `secret-new-${id}`),
      named(`replayed ${id}`, `secret-old-${id}`),
      named(`rejected reuse-${id}`, `secret-old-${id}`, 'secret-other'),
      named(`rejected invalid-${id}`, '"secret'),
      named(`none ${id}`, null),
    ]);
    const { reads } = await trafficOf(redis, () => Promise.all(requests.map(app.send)));
    const expected = requests.map(({ headers: { 'user-agent': name } }) => [
      name,
      name.startsWith('none') ? undefined : name.split(' ')[0],
    ]);
    expect(await outcomes(requests.length)).toEqual(Object.fromEntries(expected));
    // With no shared writes, 30 claims and 10 results would take 40.
    expect(reads).toBeLessThan(40);
  });
});

describe.each(ADAPTERS)('on %s', (adapter) => {
  it("shows a route's outcome, whatever service calls come before it or inside it", async () => {
    const app = await startRoute(
      adapter,
      async () => {
        await app.service.execute('done', () => 1, { process: 'default' });
        await failureOf(app.service.execute('', () => 1, { process: 'default' }));
      },
      {
        middleware: [
          (_req, _res, next) =>
            app.service.execute('done', () => 1, { process: 'default' }).then(() => next()),
        ],
      },
    );
    instrumentIdempotency(app.service);
    await app.service.execute('done', () => 1, { process: 'default' });
    await app.send(named('keyed', 'secret-key'));
    await app.send(named('keyless', null));
    expect(await outcomes(2)).toEqual({ keyed: 'ran', keyless: 'replayed' });
  });

  it('still shows that a service call ran, after the same call has been replayed', async () => {
    const call = () => app.service.execute('twice', () => 1, { process: 'default' });
    const app = await startRoute(adapter, () => call().then(call));
    instrumentIdempotency(app.service);
    await app.send(named('keyless', null));
    expect(await outcomes(1)).toEqual({ keyless: 'ran' });
  });
});

class Reader extends MetricReader {
  protected async onForceFlush() {}
  protected async onShutdown() {}

  async points() {
    const [scope] = (await this.collect()).resourceMetrics.scopeMetrics;
    return (scope?.metrics ?? []).flatMap(({ descriptor, dataPoints }) =>
      (dataPoints as DataPoint<number | { count: number }>[]).map(({ attributes, value }) => ({
        name: descriptor.name,
        labels: attributes,
        value: typeof value === 'number' ? value : value.count,
      })),
    );
  }
}

function meters() {
  const reader = new Reader();
  return { reader, meterProvider: new MeterProvider({ readers: [reader] }) };
}

function asPrometheusLine({ name, labels, value }) {
  const suffix = name.endsWith('duration') ? '_seconds_count' : '_total';
  const pairs = Object.entries(labels).map(([label, text]) => `${label}="${String(text)}"`);
  return `${name.replace('.', '_')}${suffix}{${pairs.join()}} ${value}`;
}

it('records the series that Prometheus gets, in a provider that is passed in', async () => {
  const app = await startRoute('Express', ({ req }) => req.body);
  const [{ reader, meterProvider }, registry] = [meters(), new Registry()];
  instrumentIdempotency(app.service, { meterProvider });
  collectIdempotencyMetrics(app.service, { registry });
  for (const card of ['secret-body', 'secret-body', 'secret-other']) {
    await app.send(named('client', 'secret-key', card));
  }
  await outcomes(3);
  for (let id = 0; id < 150; id++) {
    await app.service.execute('secret', () => 1, { process: `${id}` });
  }

  const points = await reader.points();
  const lines = points.map(asPrometheusLine);
  const isCounted = (line) => /(_total|_count)\{.* [1-9]\d*$/.test(line);
  const scraped = (await registry.metrics()).split('\n');
  expect(lines.filter(isCounted).sort()).toEqual(scraped.filter(isCounted).sort());
  expect(scraped).toEqual(expect.arrayContaining(lines));
  expect(lines).toEqual(
    expect.arrayContaining([
      expect.stringMatching(/^idempotency_rejections_total.*KEY_REUSED"\} 1/),
      expect.stringMatching(/^idempotency_rejections_total.*things.*OUTCOME_UNKNOWN"\} 0/),
      'idempotency_misses_total{source="service",process="other",route=""} 50',
    ]),
  );
  expect(JSON.stringify(points)).not.toContain('secret');
});

it('finds a global provider that is registered later, and stops when unsubscribed', async () => {
  const [idempotency, { reader, meterProvider }] = [startIdempotency(), meters()];
  const subscription = instrumentIdempotency(idempotency);
  await idempotency.execute('before', () => 1, { process: 'default' });
  metrics.setGlobalMeterProvider(meterProvider);
  afterTest(() => metrics.disable());
  await idempotency.execute('counted', () => 1, { process: 'default' });
  subscription.unsubscribe();
  await idempotency.execute('after', () => 1, { process: 'default' });
  const misses = (await reader.points()).filter(({ name }) => name === 'idempotency.misses');
  expect(misses).toMatchObject([{ value: 1 }]);
});

describeWith(['postgres'], 'with follow-ups', () => {
  const { open, pool } = useShop();

  it('counts them, undone keys and half-done work in both exporters', async () => {
    const [app, { reader, meterProvider }, registry] = [await open(), meters(), new Registry()];
    instrumentIdempotency(app.service, { meterProvider });
    collectIdempotencyMetrics(app.service, { registry });
    await app.call('undone', app.checkout(down));
    await app.call('half done', async (attempt) => {
      await app.shop.chargeIn(attempt);
      await attempt.step('ship', down, { transactional: false });
    });
    await app.books();
    let tries = 0;
    app.service.followUp('late', () => ++tries > 1 || down());
    await app.call('late', (attempt) => attempt.afterCommit('late'));
    await app.service.runFollowUps();
    await pool().query(
      `UPDATE "${app.store.info.prefix}_outbox" SET due_at = now() - interval '6 minutes' WHERE name = 'late'`,
    );
    await app.service.runFollowUps();

    const counted = (lines: string[]) =>
      lines
        .filter((line) => /^idempotency_(follow_ups|undone|no_return).* [1-9]/.test(line))
        .sort();
    const scraped = counted((await registry.metrics()).split('\n'));
    expect(counted((await reader.points()).map(asPrometheusLine))).toEqual(scraped);
    expect(scraped).toEqual([
      'idempotency_follow_ups_total{name="late",state="done"} 1',
      'idempotency_follow_ups_total{name="late",state="due"} 2',
      'idempotency_follow_ups_total{name="late",state="failed"} 1',
      // An instance also looks for these once a minute.
      expect.stringContaining('idempotency_follow_ups_total{name="late",state="overdue"}'),
      'idempotency_follow_ups_total{name="refund",state="done"} 1',
      'idempotency_follow_ups_total{name="refund",state="due"} 1',
      'idempotency_no_return_total{source="service",process="default",route=""} 1',
      'idempotency_undone_total{source="service",process="default",route=""} 1',
    ]);
  });
});

import { Counter, Histogram, register as globalRegistry, type Registry } from 'prom-client';
import type { Subscription } from 'rxjs';
import type { IdempotencyEvent } from '../core/events/events.js';
import type { IdempotencyService } from '../idempotency.service.js';

/** Options of `collectIdempotencyMetrics`. */
export interface PrometheusOptions {
  /** Default: prom-client's global registry. */
  registry?: Registry;
  /** Put before each metric's name. Default `'idempotency_'`. */
  prefix?: string;
}

const COUNTERS = {
  hit: ['hits', 'Replays of a recorded result.'],
  miss: ['misses', 'Claims that were won, so that the work ran.'],
  skip: ['skips', 'Responses whose status is not cacheable.'],
  contention: ['contention', 'Duplicates of a call that was still running.'],
  mismatch: ['mismatches', 'Keys that were reused for a different request.'],
  takeover: ['takeovers', 'Claims on a key whose earlier attempt died.'],
  'lease-lost': ['lost_leases', 'Attempts that lost their lease while they ran.'],
  error: [
    'store_errors',
    'Store calls that failed, and records that could not be written or read.',
  ],
} as const;

const OPERATION_BUCKETS = [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120, 600];
const STORE_BUCKETS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2];
const LABELS = ['source', 'process', 'route'];

/** A service call's `process` is free text, and a plain route's may hold a path. Either could hold an id. */
const MAX_UNLISTED_SERIES = 100;

/** Feeds prom-client from the event stream. Unsubscribe, or shut the app down, to remove the metrics. */
export function collectIdempotencyMetrics(
  idempotency: IdempotencyService,
  { registry = globalRegistry, prefix = 'idempotency_' }: PrometheusOptions = {},
): Subscription {
  const names: string[] = [];
  const describe = (
    name: string,
    help: string,
    labelNames = LABELS,
  ): { name: string; help: string; labelNames: string[]; registers: Registry[] } => {
    names.push(prefix + name);
    return { name: prefix + name, help, labelNames, registers: [registry] };
  };
  const counters = new Map(
    Object.entries(COUNTERS).map(([type, [name, help]]) => [
      type,
      new Counter(describe(`${name}_total`, help)),
    ]),
  );
  const operationTime = new Histogram({
    ...describe('operation_duration_seconds', 'Time from a won claim to the end of its work.'),
    buckets: OPERATION_BUCKETS,
  });
  const storeTime = new Histogram({
    ...describe('store_duration_seconds', 'Time of one store call.', ['operation']),
    buckets: STORE_BUCKETS,
  });

  const series = new Set<string>();
  // A series that starts at 1 shows no increase, so an alert would miss its first event.
  for (const { source, process, route = '' } of idempotency.handlers) {
    series.add(`${source} ${process} ${route}`);
    for (const counter of counters.values()) counter.inc({ source, process, route }, 0);
  }

  const maxSeries = series.size + MAX_UNLISTED_SERIES;
  const labelsOf = ({ source, process, route = '' }: IdempotencyEvent): Record<string, string> => {
    const name = `${source} ${process} ${route}`;
    if (series.size < maxSeries) series.add(name);
    return series.has(name) ? { source, process, route } : { source, process: 'other', route: '' };
  };

  const subscription = idempotency.events$.subscribe((event) => {
    const labels = labelsOf(event);
    counters.get(event.type)?.inc(labels);
    if ('duration' in event) operationTime.observe(labels, event.duration / 1000);
    if ('storeTime' in event) {
      storeTime.observe({ operation: storeOperationOf(event) }, event.storeTime / 1000);
    }
  });
  subscription.add(() => names.forEach((name) => registry.removeSingleMetric(name)));
  return subscription;
}

function storeOperationOf({ type }: IdempotencyEvent): string {
  if (type === 'complete') return 'complete';
  return type === 'skip' || type === 'release' ? 'release' : 'claim';
}

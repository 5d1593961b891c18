import { Counter, Histogram, register as globalRegistry, type Registry } from 'prom-client';
import type { Subscription } from 'rxjs';
import type { IdempotencyService } from '../idempotency.service.js';
import { createMetrics, type Instruments, type Metric } from './metrics.js';

/** Options of `collectIdempotencyMetrics`. */
export interface PrometheusOptions {
  /**
   * Where the metrics are registered.
   * @default prom-client's global registry
   */
  registry?: Registry;
  /**
   * Put before each metric's name.
   * @default 'idempotency_'
   */
  prefix?: string;
}

/**
 * Feeds prom-client from the event stream. Unsubscribe, or shut the app down, to remove the metrics.
 *
 * - `idempotency_<name>_total` counts the events of one type. The names are `hits`, `misses`, `skips`,
 *   `contention`, `mismatches`, `takeovers`, `lost_leases`, `undone`, `no_return`, `store_errors` and
 *   `rejections`. The labels are `source`, `process` and `route`, and on `rejections` also `code`.
 * - `idempotency_follow_ups_total` has the labels `name` and `state`: `due`, `done`, `failed` or `overdue`.
 * - `idempotency_operation_duration_seconds` is a histogram of the work, by `source`, `process` and `route`.
 * - `idempotency_store_duration_seconds` is a histogram of store calls, by `operation`.
 *
 * A decorated handler's counters start at zero, so that `increase()` sees their first event. Service calls and
 * middleware get a limited number of label sets, after which their `process` is `other`. A middleware whose
 * `process` is the request's path is labelled `middleware`.
 *
 * @example
 * ```ts
 * collectIdempotencyMetrics(app.get(IdempotencyService), { registry });
 * ```
 */
export function collectIdempotencyMetrics(
  idempotency: IdempotencyService,
  { registry = globalRegistry, prefix = 'idempotency_' }: PrometheusOptions = {},
): Subscription {
  const names: string[] = [];
  const describe = (metric: Metric, suffix: string): Metric & { registers: Registry[] } => {
    const name = prefix + metric.name + suffix;
    names.push(name);
    return { ...metric, name, registers: [registry] };
  };
  const instruments: Instruments = {
    counter(metric) {
      const counter = new Counter(describe(metric, '_total'));
      return (labels, amount) => counter.inc(labels, amount);
    },
    histogram(metric, buckets) {
      const histogram = new Histogram({ ...describe(metric, '_seconds'), buckets });
      return (labels, seconds) => histogram.observe(labels, seconds);
    },
  };

  const record = createMetrics(instruments, idempotency.handlers);
  const subscription = idempotency.events$.subscribe(record);
  subscription.add(() => names.forEach((name) => registry.removeSingleMetric(name)));
  return subscription;
}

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

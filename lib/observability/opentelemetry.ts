import * as api from '@opentelemetry/api';
import type { MeterProvider, Span } from '@opentelemetry/api';
import type { Subscription } from 'rxjs';
import { misuse } from '../errors.js';
import type { IdempotencyEvent } from '../events/events.js';
import type { IdempotencyService } from '../idempotency.service.js';
import { createMetrics, type Instruments } from './metrics.js';

/** Options of `instrumentIdempotency`. */
export interface OpenTelemetryOptions {
  /**
   * Where the metrics go.
   * @default the global provider, even one that is registered later
   */
  meterProvider?: MeterProvider;
}

const OUTCOMES: Partial<Record<IdempotencyEvent['type'], string>> = {
  miss: 'ran',
  hit: 'replayed',
  rejected: 'rejected',
};

/** By default the SDK keeps 2,000 series for each instrument. Zeros must leave room for real counts. */
const MAX_ZERO_SERIES = 1000;

/**
 * Sets `idempotency.outcome` on the active span to `ran`, `replayed` or `rejected`, and records the metrics that
 * Prometheus gets. Unsubscribe, or shut the app down, to stop.
 *
 * - It starts no spans, and puts no key or body in one. A span shows the outcome of its route or message, or else
 *   of its first service call or method. A call that ran unprotected sets none.
 * - The metrics are named like `idempotency.hits`, `idempotency.follow_ups` and `idempotency.store_duration`.
 * - Register the meter provider first if you can, so that the counters are exported at zero before their first
 *   event.
 *
 * @example
 * ```ts
 * instrumentIdempotency(app.get(IdempotencyService));
 * ```
 */
export function instrumentIdempotency(
  idempotency: IdempotencyService,
  { meterProvider }: OpenTelemetryOptions = {},
): Subscription {
  const { metrics, trace } = api;
  if (!metrics) throw misuse('instrumentIdempotency needs @opentelemetry/api 1.3 or later.');
  const currentProvider = (): MeterProvider => meterProvider ?? metrics.getMeterProvider();
  let provider = currentProvider();
  let record = createMetrics(createInstruments(provider), idempotency.handlers);
  const shownEvents = new WeakMap<Span, IdempotencyEvent>();

  return idempotency.events$.subscribe((event) => {
    // Unlike a tracer, a meter from before the SDK has started stays a no-op.
    if (provider !== currentProvider()) {
      provider = currentProvider();
      record = createMetrics(createInstruments(provider), idempotency.handlers);
    }
    record(event);

    const outcome = OUTCOMES[event.type];
    const span = outcome === undefined ? undefined : trace.getActiveSpan();
    if (!outcome || !span?.isRecording() || !mayReplace(shownEvents.get(span), event)) return;
    shownEvents.set(span, event);
    span.setAttribute('idempotency.outcome', outcome);
  });
}

/** A span tells of its request or message, and failing that of its first call. Nested calls share that span. */
function mayReplace(shown: IdempotencyEvent | undefined, event: IdempotencyEvent): boolean {
  const mayBeNested = event.source === 'service' || event.source === 'method';
  if (!shown || !mayBeNested) return true;
  return event.type === 'rejected' && shown.source === event.source && shown.ref === event.ref;
}

function createInstruments(provider: MeterProvider): Instruments {
  const meter = provider.getMeter('nestjs-idempotency');
  return {
    counter({ name, help }) {
      const counter = meter.createCounter(`idempotency.${name}`, { description: help });
      let zeros = 0;
      return (labels, amount) => {
        if (amount > 0 || zeros++ < MAX_ZERO_SERIES) counter.add(amount, labels);
      };
    },
    histogram({ name, help }, buckets) {
      const histogram = meter.createHistogram(`idempotency.${name}`, {
        description: help,
        unit: 's',
        advice: { explicitBucketBoundaries: buckets },
      });
      return (labels, seconds) => histogram.record(seconds, labels);
    },
  };
}

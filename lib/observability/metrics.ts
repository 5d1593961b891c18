// Which metrics there are and what each event adds to them, for Prometheus and OpenTelemetry alike.
import { METHODS } from 'node:http';
import type { Origin } from '../engine/call.js';
import type { IdempotencyEvent } from '../events/events.js';
import { REFUSAL_STATUS } from '../http/response/problem.js';

export type Labels = Readonly<Record<string, string>>;
export type RecordMetric = (labels: Labels, amount: number) => void;

export interface Metric {
  /** With no prefix and no unit. */
  readonly name: string;
  readonly help: string;
  readonly labelNames: readonly string[];
}

/** How a metrics library makes its instruments. A histogram is of seconds. */
export interface Instruments {
  counter(metric: Metric): RecordMetric;
  histogram(metric: Metric, buckets: number[]): RecordMetric;
}

const COUNTERS = {
  hit: ['hits', 'Replays of a recorded result.'],
  miss: ['misses', 'Calls that got their key, so that the work ran.'],
  skip: ['skips', 'Responses whose status is not cacheable.'],
  contention: ['contention', 'Duplicates of a call that was still running.'],
  mismatch: ['mismatches', 'Keys that were reused for a different request.'],
  takeover: ['takeovers', 'Retries that took over a key whose earlier attempt died.'],
  'lease-lost': [
    'lost_leases',
    'Attempts that lost their lease while they ran, or whose outcome an interceptor left unknown.',
  ],
  undone: ['undone', 'Keys that were closed so that their steps are undone.'],
  'no-return': [
    'no_return',
    'Half-done work that cannot be undone, and that somebody has to settle.',
  ],
  error: [
    'store_errors',
    'Store calls that failed, and records that could not be written or read.',
  ],
} as const;

const LABELS = ['source', 'process', 'route'];

const REJECTIONS: Metric = {
  name: 'rejections',
  help: 'Calls that were refused, and messages that will not be handled.',
  labelNames: [...LABELS, 'code'],
};
const FOLLOW_UPS: Metric = {
  name: 'follow_ups',
  help: 'Tries of follow-ups that fell due, were done or failed, and sightings of overdue ones.',
  labelNames: ['name', 'state'],
};
const FOLLOW_UP_STATES = ['due', 'done', 'failed', 'overdue'];
const OPERATION_TIME: Metric = {
  name: 'operation_duration',
  help: 'Time from when a call got its key to the end of its work.',
  labelNames: LABELS,
};
const STORE_TIME: Metric = {
  name: 'store_duration',
  help: 'Time of one store call.',
  labelNames: ['operation'],
};

const OPERATION_BUCKETS = [0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120, 600];
const STORE_BUCKETS = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5, 2];

const UNROUTED: Origin = { source: 'http', process: 'middleware' };

/** A service call's `process` is free text, and could hold an id. */
const MAX_UNLISTED_SERIES = 100;

/** Makes the metrics, and gives the function that adds an event to them. */
export function createMetrics(
  instruments: Instruments,
  handlers: readonly Origin[],
): (event: IdempotencyEvent) => void {
  const counters = new Map(
    Object.entries(COUNTERS).map(([type, [name, help]]) => [
      type,
      instruments.counter({ name, help, labelNames: LABELS }),
    ]),
  );
  const rejections = instruments.counter(REJECTIONS);
  const followUps = instruments.counter(FOLLOW_UPS);
  const operationTime = instruments.histogram(OPERATION_TIME, OPERATION_BUCKETS);
  const storeTime = instruments.histogram(STORE_TIME, STORE_BUCKETS);

  // A series that starts at 1 shows no increase, so an alert would miss its first event.
  const labelsOf = createLabeller(handlers, (labels) => {
    for (const count of counters.values()) count(labels, 0);
    for (const code of rejectionCodes(labels)) rejections({ ...labels, code }, 0);
  });

  return (event) => {
    if ('name' in event) {
      const { name, type } = event;
      for (const state of FOLLOW_UP_STATES) {
        followUps({ name, state }, Number(type === `follow-up-${state}`));
      }
      return;
    }
    const labels = labelsOf(event);
    counters.get(event.type)?.(labels, 1);
    if (event.type === 'rejected') rejections({ ...labels, code: event.code }, 1);
    if ('duration' in event) operationTime(labels, event.duration / 1000);
    if ('storeTime' in event) {
      storeTime({ operation: storeOperationOf(event) }, event.storeTime / 1000);
    }
  };
}

/** Gives an origin's labels. `onNew` is told of each set once, and of the handlers' sets at once. */
function createLabeller(
  handlers: readonly Origin[],
  onNew: (labels: Labels) => void,
): (origin: Origin) => Labels {
  const known = new Map<string, Labels>();
  const labelsOf = ({ source, process, route = '' }: Origin, limit = Infinity): Labels => {
    const name = `${source} ${process} ${route}`;
    let labels = known.get(name);
    if (labels) return labels;
    if (known.size >= limit) return labelsOf({ source, process: 'other' });
    known.set(name, (labels = { source, process, route }));
    onNew(labels);
    return labels;
  };
  for (const handler of handlers) labelsOf(handler);
  const limit = known.size + MAX_UNLISTED_SERIES;
  return (origin) => labelsOf(isNamedByClient(origin) ? UNROUTED : origin, limit);
}

/** Before routing, a middleware's default `process` is the request's method and path, secrets and all. */
function isNamedByClient({ source, process, route }: Origin): boolean {
  return (
    source === 'http' &&
    route === undefined &&
    METHODS.some((method) => process.startsWith(`${method} `))
  );
}

/** A message is also rejected when a selector cannot read it. A queue library's is a method's. */
function rejectionCodes({ source }: Labels): string[] {
  const isConsumer = source === 'message' || source === 'method';
  return [...Object.keys(REFUSAL_STATUS), ...(isConsumer ? ['IDEMPOTENCY_MISUSE'] : [])];
}

function storeOperationOf({ type }: IdempotencyEvent): string {
  if (type === 'complete') return 'complete';
  return type === 'skip' || type === 'release' ? 'release' : 'claim';
}

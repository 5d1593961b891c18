import type { Origin } from '../engine/call.js';
import type { IdempotentOptions } from './options.js';
import type { Settings } from './settings.js';

/** A handler or a service call that an option reaches. */
export interface Target {
  readonly source: Origin['source'];
  readonly settings: Settings;
  readonly isEvent?: boolean;
}

const forRoutes = ({ source }: Target): string | false =>
  source !== 'http' && 'it is for HTTP routes';

/** For each option that can be idle, why it is on this target. */
const REASONS: { [Name in keyof IdempotentOptions]?: (target: Target) => string | false } = {
  cacheable: ({ source }) =>
    source !== 'http' && 'only a route has a status. Any result is recorded, and an error is not',
  recordIf: ({ source }) => source === 'http' && "a route's status decides. Set cacheable",
  methods: forRoutes,
  maxRequestSize: (target) =>
    forRoutes(target) ||
    (target.settings.fingerprint !== true && 'the fingerprint option leaves the body unread'),
  header: ({ source, settings }) => {
    if (settings.header === false) return false;
    if (source === 'method' || source === 'service') return 'the call has no headers';
    return source === 'message' && settings.key !== undefined && 'the key option replaces it';
  },
  required: ({ source, settings }) =>
    source === 'service' && !settings.required && 'a service call always needs a key',
  process: ({ source, settings }) =>
    source === 'http' &&
    settings.key === undefined &&
    'keys from the header share one namespace. It applies to the key option',
  wait: ({ settings }) =>
    settings.onConflict === 'reject' && "duplicates do not wait. Set onConflict: 'wait'",
  onReplay: ({ isEvent = false }) => isEvent && "an event's result is not kept",
  type: ({ isEvent = false }) => isEvent && "an event's result is not kept",
  maxResponseSize: ({ isEvent = false }) => isEvent && "an event's result is not kept",
};

/** A warning for each of these options that does nothing on any of the targets. */
export function idleOptionWarnings(options: object, place: string, targets: Target[]): string[] {
  return Object.entries(REASONS).flatMap(([name, whyIdle]) => {
    if (Reflect.get(options, name) === undefined) return [];
    const reasons = targets.map(whyIdle);
    return reasons[0] && reasons.every(Boolean)
      ? `The ${name} option has no effect on ${place}, since ${reasons[0]}.`
      : [];
  });
}

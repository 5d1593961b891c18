import type { Origin } from '../engine/call.js';
import { IdempotencyConfigError } from './config.error.js';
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
  recordIf: ({ source }) => source === 'http' && "a route's status decides, as cacheable says",
  methods: forRoutes,
  maxRequestSize: (target) =>
    forRoutes(target) ||
    (target.settings.fingerprint !== true &&
      target.settings.key === undefined &&
      'the fingerprint option leaves the body unread'),
  header: ({ source, settings }) => {
    if (settings.header === false) return false;
    if (source === 'method' || source === 'service') return 'the call has no headers';
    return source === 'message' && settings.key !== undefined && 'the key option replaces it';
  },
  required: ({ source, settings }) =>
    source === 'service' && !settings.required && 'a service call always needs a key',
  wait: ({ settings }) =>
    settings.onConflict === 'reject' && "duplicates wait only under onConflict: 'wait'",
  onReplay: ({ isEvent = false }) => isEvent && "an event's result is not kept",
  type: ({ isEvent = false }) => isEvent && "an event's result is not kept",
  maxResponseSize: ({ isEvent = false }) => isEvent && "an event's result is not kept",
};

/** Throws for an option that does nothing on any of the targets, since its author counts on it. */
export function refuseIdleOptions(options: object, handler: string, targets: Target[]): void {
  for (const [option, whyIdle] of Object.entries(REASONS)) {
    const value: unknown = Reflect.get(options, option);
    const reasons = value === undefined ? [] : targets.map(whyIdle);
    if (!reasons[0] || !reasons.every(Boolean)) continue;
    const fix = `It has no effect here, since ${reasons[0]}. Remove it.`;
    throw new IdempotencyConfigError('INVALID_OPTION', { option, value, handler, fix });
  }
}

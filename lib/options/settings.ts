import type { Backoff } from '../time.js';
import type { Origin, Policy } from '../engine/call.js';
import type { KeyRules } from '../identity/keys.js';
import type { Class } from '../codecs/codec.js';
import type { Hooks } from '../engine/hooks.js';
import { toMilliseconds } from './duration.js';
import type { IdempotentOptions, Selector, TenantSelector, WaitOptions } from './options.js';

/** The options in effect for one handler or service call, with every default filled in. */
export interface Settings extends Policy, KeyRules, Hooks {
  readonly strict: boolean;
  readonly transactional?: boolean;
  readonly header: string | false;
  readonly methods: readonly string[];
  readonly required: boolean;
  readonly key?: string | Selector;
  readonly process?: string;
  readonly tenant?: TenantSelector | false;
  /** Undefined for the default. */
  readonly scope?: string | Selector | false;
  readonly fingerprint: string | Selector | boolean;
  readonly cacheable: (status: number) => boolean;
  readonly maxRequestSize: number;
  readonly type?: Class;
}

/** What a handler's place says of its defaults. */
export interface Traits {
  /** A sender waits for its answer, and can act on a refusal. Not so for an event, a job or a webhook. */
  readonly hasWaitingSender?: boolean;
  /** A queue calls it, so a refusal may lose its message. */
  readonly takesEvents?: boolean;
  /** It is given its attempt, and so has the means to run again safely. */
  readonly takesAttempt?: boolean;
}

const TRY_AGAIN = new Set([408, 412, 425, 428, 429]);
const MEBIBYTE = 1024 * 1024;
const DEFAULT_WAIT = { retries: 5, interval: 100, multiplier: 2 };

export function isCacheableByDefault(status: number): boolean {
  return status < 500 && !TRY_AGAIN.has(status);
}

/** Later layers win, field by field. The layers have been checked. */
export function resolveSettings(
  source: Origin['source'],
  layers: readonly IdempotentOptions[],
  { hasWaitingSender, takesEvents, takesAttempt }: Traits = {},
): Settings {
  const options = merge(layers);
  const hasClientWaiting = source === 'http' || source === 'graphql';
  const lease = toMilliseconds(options.lease ?? '30s');
  const waits = layers.flatMap((layer) => layer.wait ?? []);
  const isConsumer = source === 'message' || source === 'method';

  const refusesRerun = hasWaitingSender && !takesAttempt && !options.transactional;
  return {
    enabled: options.enabled ?? true,
    strict: options.strict ?? false,
    transactional: options.transactional,
    header: options.header ?? 'Idempotency-Key',
    methods: (options.methods ?? ['POST', 'PUT', 'PATCH', 'DELETE']).map((method) =>
      method.trim().toUpperCase(),
    ),
    required: options.required ?? (options.key !== undefined && !takesEvents),
    key: options.key,
    process: options.process,
    keyMaxLength: options.keyMaxLength ?? 255,
    hashKey: options.hashKey ?? false,
    tenant: options.tenant,
    scope: options.scope,
    fingerprint: options.fingerprint ?? hasClientWaiting,
    ttl: toMilliseconds(options.ttl ?? '24h'),
    lease,
    maxRunTime: toMilliseconds(options.maxRunTime ?? '1h'),
    cacheable: options.cacheable ?? isCacheableByDefault,
    onConflict: options.onConflict ?? (hasClientWaiting ? 'reject' : 'wait'),
    wait: isConsumer && waits.length === 0 ? outlast(lease) : backoff(merge(waits)),
    retryAfter: toMilliseconds(options.retryAfter ?? '1s'),
    onAbandoned: options.onAbandoned ?? (refusesRerun ? 'reject' : 'retry'),
    onStoreError: options.onStoreError ?? 'reject',
    maxResponseSize: options.maxResponseSize ?? MEBIBYTE,
    maxRequestSize: options.maxRequestSize ?? 10 * MEBIBYTE,
    type: options.type,
    ...hooksOf(options),
  };
}

export function hooksOf({ recordIf, onReplay }: Hooks): Hooks {
  return { recordIf, onReplay };
}

function backoff(wait: WaitOptions): Backoff {
  return {
    retries: wait.retries ?? DEFAULT_WAIT.retries,
    interval: toMilliseconds(wait.interval ?? DEFAULT_WAIT.interval),
    multiplier: wait.multiplier ?? DEFAULT_WAIT.multiplier,
  };
}

/** A redelivery must outlast the claim of the dead worker that caused it. */
function outlast(lease: number): Backoff {
  return { ...DEFAULT_WAIT, retries: Infinity, maxInterval: 2000, maxTotal: lease };
}

/** Unlike a spread, `undefined` erases nothing. */
export function merge<T extends object>(layers: readonly T[]): T {
  const entries = layers.flatMap((layer) => Object.entries(layer));
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined)) as T;
}

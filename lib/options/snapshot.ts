import type { StoreInfo } from '../engine/store.js';
import { formatDuration } from './duration.js';

/** Every option in effect, as data. Durations are milliseconds, and a function is `'function'`. */
export interface ConfigData {
  /** `Class.method`, in a handler's snapshot. */
  readonly handler?: string;
  readonly store: StoreInfo;
  readonly routes: 'decorated' | 'all';
  readonly enabled: boolean;
  readonly strict: boolean;
  readonly transactional: boolean;
  /** Which of `run` and `current` are set. */
  readonly transactions: readonly string[];
  readonly header: string | false;
  readonly replayHeader: string;
  readonly documentationUrl?: string;
  readonly methods: readonly string[];
  readonly key?: string;
  readonly process?: string;
  readonly required: boolean;
  readonly keyMaxLength: number;
  readonly hashKey: boolean;
  /** `false` where the module's is turned off. */
  readonly tenant?: 'function' | false;
  /** `'default'`, a path, `'function'` or `false`. */
  readonly scope: string | false;
  readonly fingerprint: string | boolean;
  readonly ttl: number;
  readonly lease: number;
  readonly maxRunTime: number;
  readonly cacheable: 'default' | 'function';
  readonly recordIf?: 'function';
  readonly onReplay?: 'function';
  readonly onConflict: 'reject' | 'wait';
  /** A consumer's default has no `retries`, and ends after `maxTotal` instead. */
  readonly wait: {
    readonly retries?: number;
    readonly interval: number;
    readonly multiplier: number;
    readonly maxInterval?: number;
    readonly maxTotal?: number;
  };
  readonly retryAfter: number;
  readonly onAbandoned: 'retry' | 'reject';
  readonly onStoreError: 'reject' | 'proceed';
  readonly storeTimeout: number;
  readonly maxHoldTime: number;
  readonly maxHeldMessages: number;
  readonly maxResponseSize: number;
  readonly maxRequestSize: number;
  /** The class's name. */
  readonly type?: string;
  readonly codec: string;
  /** How many keys there are, never the keys. */
  readonly encryption: false | { readonly keys: number; readonly plaintext: string };
  /** The names of the event hooks that are set. */
  readonly hooks: readonly string[];
  /** How many validators there are. */
  readonly validators: number;
}

/**
 * A frozen `ConfigData` that can be printed. `toJSON()` and `toString()` write durations as text,
 * such as `1h`, and hold no secret.
 */
export interface ConfigSnapshot extends ConfigData {
  toJSON(): Record<string, unknown>;
  /** One line for each option. */
  toString(): string;
}

/** One option that differs, with its values as `toJSON()` writes them. */
export interface ConfigChange {
  /** A dotted path, such as `wait.interval`. */
  readonly option: string;
  readonly from: unknown;
  readonly to: unknown;
}

/** What `diffConfig` found. */
export interface ConfigDiff {
  readonly hasDiff: boolean;
  readonly changes: readonly ConfigChange[];
  /** One line for each change. */
  toString(): string;
}

const DURATIONS = new Set([
  'ttl',
  'lease',
  'maxRunTime',
  'retryAfter',
  'storeTimeout',
  'maxHoldTime',
  'interval',
  'maxInterval',
  'maxTotal',
]);

export function snapshotOf(data: ConfigData): ConfigSnapshot {
  const text = JSON.stringify(data, (name, value: unknown) =>
    DURATIONS.has(name) && typeof value === 'number' ? formatDuration(value) : value,
  );
  const toJSON = (): Record<string, unknown> => JSON.parse(text) as Record<string, unknown>;
  const toString = (): string =>
    Array.from(flatten(toJSON()), ([option, value]) => `${option}: ${show(value)}`).join('\n');
  // A deep copy without the options that are unset, frozen at each level.
  const copy = JSON.parse(JSON.stringify(data), (name, value: unknown) =>
    name === '' ? value : Object.freeze(value),
  ) as ConfigSnapshot;
  return Object.freeze(
    Object.defineProperties(copy, { toJSON: { value: toJSON }, toString: { value: toString } }),
  );
}

/**
 * Lists the options that differ between two snapshots. Either may be the result of `toJSON()`, as
 * saved from another deployment.
 *
 * @example
 * ```ts
 * const diff = diffConfig(saved, idempotency.config);
 * if (diff.hasDiff) console.log(diff.toString()); // ttl: 24h -> 1h
 * ```
 */
export function diffConfig(
  a: ConfigSnapshot | Record<string, unknown>,
  b: ConfigSnapshot | Record<string, unknown>,
): ConfigDiff {
  const [before, after] = [a, b].map((config) =>
    flatten(JSON.parse(JSON.stringify(config)) as object),
  ) as [Options, Options];
  const changes = [...new Set([...before.keys(), ...after.keys()])]
    .map((option) => ({ option, from: before.get(option), to: after.get(option) }))
    .filter(({ from, to }) => JSON.stringify(from) !== JSON.stringify(to));
  return {
    hasDiff: changes.length > 0,
    changes,
    toString: () =>
      changes.map(({ option, from, to }) => `${option}: ${show(from)} -> ${show(to)}`).join('\n'),
  };
}

type Options = Map<string, unknown>;

function flatten(config: object, prefix = ''): Options {
  return new Map(
    Object.entries(config).flatMap(([name, value]: [string, unknown]) =>
      typeof value === 'object' && value !== null && !Array.isArray(value)
        ? [...flatten(value, `${prefix}${name}.`)]
        : [[prefix + name, value] as const],
    ),
  );
}

function show(value: unknown): string {
  if (value === undefined) return '(not set)';
  if (Array.isArray(value)) return value.join(', ') || '(none)';
  return typeof value === 'string' ? value : JSON.stringify(value);
}

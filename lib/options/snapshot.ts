import { storeNameOf, type IdempotencyStore, type StoreInfo } from '../engine/store.js';
import { formatDuration, toMilliseconds } from './duration.js';
import { HANDLER_ROWS, METRICS, MODULE_ROWS, type OptionRow } from './option-table.js';
import type { ConfigSnapshot, MetricsHooks } from './options.js';
import type { ModuleSettings, Settings } from './settings.js';

export type { ConfigData, ConfigSnapshot } from './options.js';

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

/** The settings that are milliseconds: each option that is parsed as a duration, and those inside `wait`. */
const DURATIONS = new Set([
  ...[...MODULE_ROWS, ...HANDLER_ROWS].flatMap(([name, { parse }]) =>
    parse === toMilliseconds ? name : [],
  ),
  'interval',
  'maxInterval',
  'maxTotal',
]);

/** Shows each setting as its row in the table says, and leaves out those that are not set. */
export function takeSnapshot(
  store: IdempotencyStore,
  module: ModuleSettings,
  settings: Settings,
  handler: { readonly name?: string; readonly defaultProcess?: string } = {},
): ConfigSnapshot {
  const snapshot: Record<string, unknown> = {};
  const add = (name: string, value: unknown): void => {
    if (value === undefined) return;
    snapshot[name] = typeof value === 'function' ? 'function' : Object.freeze(value);
  };
  const addRows = (rows: [string, OptionRow][], values: Record<string, unknown>): void => {
    for (const [name, { show }] of rows) {
      add(name, show ? show(values[name] as never) : values[name]);
    }
  };
  add('handler', handler.name);
  add('store', describeStore(store));
  addRows(HANDLER_ROWS, settings);
  add('process', settings.process ?? handler.defaultProcess);
  addRows(MODULE_ROWS, module);
  add('hooks', listHooks(module));

  const toJSON = (): Record<string, unknown> => {
    const text = JSON.stringify({ ...snapshot }, (name, value: unknown) =>
      DURATIONS.has(name) && typeof value === 'number' ? formatDuration(value) : value,
    );
    return JSON.parse(text) as Record<string, unknown>;
  };
  const toString = (): string =>
    Array.from(flatten(toJSON()), ([option, value]) => `${option}: ${show(value)}`).join('\n');
  Object.defineProperties(snapshot, { toJSON: { value: toJSON }, toString: { value: toString } });
  return Object.freeze(snapshot) as unknown as ConfigSnapshot;
}

/** A store that says nothing of itself is taken to keep the contract across processes. */
function describeStore(store: IdempotencyStore): StoreInfo {
  const { shared = true, atomic = true, prefix } = store.info ?? {};
  const info = { type: storeNameOf(store), shared, atomic };
  return prefix === undefined ? info : { ...info, prefix };
}

function listHooks({ metrics, onError }: ModuleSettings): string[] {
  const hooks = (Object.keys(METRICS) as (keyof MetricsHooks)[])
    .filter((hook) => metrics?.[hook] !== undefined)
    .map((hook) => `metrics.${hook}`);
  return onError ? [...hooks, 'onError'] : hooks;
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
  ) as [FlatConfig, FlatConfig];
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

/** The values by their dotted paths. */
type FlatConfig = Map<string, unknown>;

function flatten(config: object, prefix = ''): FlatConfig {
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

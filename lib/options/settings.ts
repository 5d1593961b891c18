// The loops over the table of options: checking, defaults, and options that have no effect.
import type { Origin } from '../engine/call.js';
import { checkFields, type Rule } from './check.js';
import { IdempotencyConfigError } from './config.error.js';
import {
  HANDLER,
  HANDLER_ROWS,
  LEVELS,
  MODULE_ONLY,
  MODULE_ROWS,
  type OptionRow,
  type OptionTarget,
} from './option-table.js';
import type { IdempotencyOptions, IdempotentOptions } from './options.js';

/** A setting has the type that its row parses to, or else its option's. With no default, it may be undefined. */
type SettingsFor<Rows, Options> = {
  readonly [Name in keyof Rows & keyof Options]: Rows[Name] extends {
    parse: (value: never) => infer Parsed;
  }
    ? Parsed
    : Rows[Name] extends { default: unknown } | { defaultFor: unknown }
      ? NonNullable<Options[Name]>
      : Options[Name];
};

/** The options in effect for one handler or service call, with defaults filled in and durations in milliseconds. */
export type Settings = SettingsFor<typeof HANDLER, IdempotentOptions>;

/** The same for the options that only the module takes. */
export type ModuleSettings = SettingsFor<typeof MODULE_ONLY, IdempotencyOptions>;

/** Where options were written, such as on a handler or on a call of `forget`. */
export type Level = keyof typeof LEVELS;

const ROWS: Partial<Record<string, OptionRow>> = HANDLER;
const HANDLER_DEFAULTS = Object.fromEntries(HANDLER_ROWS.map(([name, row]) => [name, row.default]));
const VARYING_DEFAULTS = HANDLER_ROWS.filter(([, row]) => row.defaultFor);

const RULES = Object.fromEntries(
  Object.entries(LEVELS).map(([level, table]) => [
    level,
    Object.fromEntries(Object.entries<OptionRow>(table).map(([name, row]) => [name, row.check])),
  ]),
) as Record<Level, Record<string, Rule>>;

/** Throws an `IdempotencyConfigError` for the first option that is wrong, or that this level does not take. */
export function checkOptions(level: Level, options: unknown, handler?: string): void {
  // `list` takes filters, which no other place would take in its stead.
  const elsewhere = level.startsWith('list') ? undefined : whereItBelongs;
  checkFields(RULES[level], options, { handler, elsewhere });
}

function whereItBelongs(name: string): string | undefined {
  if (Object.hasOwn(LEVELS.module, name)) return 'Write it in IdempotencyModule.forRoot() instead.';
  if (Object.hasOwn(LEVELS.handler, name)) return 'Write it in @Idempotent() instead.';
  return undefined;
}

/** Merges checked options, of which later ones win, and fills in the defaults. */
export function resolveSettings(
  source: Origin['source'],
  layers: readonly IdempotentOptions[],
  traits: Omit<OptionTarget, 'source'> = {},
): Settings {
  const given = merge(layers);
  // A handler may set `wait.retries`, and keep the module's `wait.interval`.
  given.wait &&= merge(layers.map(({ wait = {} }) => wait));
  const target = { source, ...traits };
  const settings: Record<string, unknown> = { ...HANDLER_DEFAULTS };
  for (const [name, row] of VARYING_DEFAULTS) settings[name] = row.defaultFor?.(target, given);
  for (const [name, value] of Object.entries(given)) {
    const row = ROWS[name];
    if (row && value !== undefined) settings[name] = parse(row, value);
  }
  return settings as Settings;
}

export function resolveModuleSettings(options: IdempotencyOptions): ModuleSettings {
  const settings = MODULE_ROWS.map(([name, row]) => {
    const value: unknown = Reflect.get(options, name);
    return [name, value === undefined ? row.default : parse(row, value)];
  });
  return Object.fromEntries(settings) as ModuleSettings;
}

function parse(row: OptionRow, value: unknown): unknown {
  return row.parse ? row.parse(value as never) : value;
}

/** Later layers win, field by field. Unlike in a spread, `undefined` erases nothing. */
export function merge<T extends object>(layers: readonly T[]): T {
  const merged = {} as T;
  for (const layer of layers) {
    for (const name of Object.keys(layer) as (keyof T)[]) {
      if (layer[name] !== undefined) merged[name] = layer[name];
    }
  }
  return merged;
}

/** A handler or a service call, with the settings in effect on it. */
export interface Target extends OptionTarget {
  readonly settings: Settings;
}

/** Throws for an option that has no effect on any of the targets, since its author counts on it. */
export function refuseIdleOptions(options: object, handler: string, targets: Target[]): void {
  for (const [option, value] of Object.entries(options) as [string, unknown][]) {
    const whyIdle = ROWS[option]?.whyIdle;
    if (!whyIdle || value === undefined) continue;
    const reasons = targets.map((target) => whyIdle(target, target.settings));
    if (!reasons[0] || !reasons.every(Boolean)) continue;
    const fix = `It has no effect here, since ${reasons[0]}. Remove it.`;
    throw new IdempotencyConfigError('INVALID_OPTION', { option, value, handler, fix });
  }
}

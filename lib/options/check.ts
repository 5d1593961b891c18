import { isBoolean, isIn, matches } from 'class-validator';
import { closest, distance } from 'fastest-levenshtein';
import type { ConfigErrorCode } from '../errors.js';
import { HIDDEN, IdempotencyConfigError } from './config.error.js';
import { durationAdvice, toMilliseconds } from './duration.js';

/** Where an object of options was written, for the error's message. */
export interface OptionPlace {
  /** `Class.method`, for a handler's options. */
  readonly handler?: string;
  /** What holds the options, such as `wait` or `RedisStore`. */
  readonly parent?: string;
  /** What to say of a name that belongs somewhere else. */
  readonly elsewhere?: (name: string) => string | undefined;
  /** Keeps the values out of the message. */
  readonly isSecret?: boolean;
}

/** Throws an `IdempotencyConfigError` if the option `name` cannot have this value. */
export type Rule = (value: unknown, name: string, place: OptionPlace) => void;

/** A rule for each option in `Options`. */
export type Rules<Options> = { readonly [Name in keyof Options]-?: Rule };

/**
 * Throws for the first option that is unknown or breaks its rule. One that is `undefined` counts as left out.
 *
 * @example
 * ```ts
 * const RULES: Rules<MyStoreOptions> = {
 *   table: is.matching(/^\w+$/, "Write a name, such as 'records'."),
 *   cleanupInterval: is.duration,
 * };
 * checkFields(RULES, options, { parent: 'MyStore' });
 * ```
 */
export function checkFields(
  rules: Readonly<Record<string, Rule>>,
  options: unknown,
  place: OptionPlace = {},
): void {
  if (typeof options !== 'object' || options === null || Array.isArray(options)) {
    const fix = `Write an object. It takes ${Object.keys(rules).join(', ')}.`;
    throw optionError(undefined, options, fix, place);
  }
  for (const [name, value] of Object.entries(options) as [string, unknown][]) {
    if (!Object.hasOwn(rules, name)) {
      // A misspelt option may be a secret one.
      const mayBeSecret = Array.isArray(value) || (typeof value === 'string' && value.length > 24);
      const fix = place.elsewhere?.(name) ?? unknownNameAdvice(name, Object.keys(rules));
      throw optionError(name, mayBeSecret ? HIDDEN : value, fix, place);
    }
    if (value !== undefined) rules[name]?.(value, name, place);
  }
}

/** Makes a rule from a test. `fix` tells the user what to write instead. */
export function rule(
  isValid: (value: unknown) => boolean,
  fix: string | ((value: unknown) => string),
  code?: ConfigErrorCode,
): Rule {
  return (value, name, place) => {
    if (isValid(value)) return;
    throw optionError(name, value, typeof fix === 'string' ? fix : fix(value), place, code);
  };
}

/** Applies several rules to one option. */
export function inOrder(...rules: Rule[]): Rule {
  return (value, name, place) => rules.forEach((each) => each(value, name, place));
}

/** The rules that many options share. */
export const is = {
  anything: (): void => undefined,
  boolean: rule(isBoolean, 'Write true or false, without quotes.'),
  duration: rule((value) => !Number.isNaN(toMilliseconds(value)), durationAdvice),
  count: (least: number, fix: string): Rule =>
    rule((value) => Number.isSafeInteger(value) && (value as number) >= least, fix),
  matching: (pattern: RegExp, fix: string, code?: ConfigErrorCode): Rule =>
    rule((value) => matches(value as string, pattern), fix, code),
  oneOf: (...choices: string[]): Rule =>
    rule(
      (value) => isIn(value, choices),
      `Write ${choices.map((choice) => `'${choice}'`).join(' or ')}.`,
    ),
  function: (example: string): Rule =>
    rule((value) => typeof value === 'function', `Write a function, such as ${example}.`),
  listOf: (isItem: (item: unknown) => boolean, least: number, fix: string): Rule =>
    rule((value) => Array.isArray(value) && value.length >= least && value.every(isItem), fix),
  objectOf:
    (rules: Readonly<Record<string, Rule>>): Rule =>
    (value, name, { handler }) =>
      checkFields(rules, value, { handler, parent: name }),
  withMethods: (methods: string[], fix: string): Rule =>
    rule(
      (value) => missingMethods(value, methods) === '',
      (value) => `It lacks ${missingMethods(value, methods)}. ${fix}`,
    ),
};

function missingMethods(value: unknown, methods: string[]): string {
  return methods
    .filter((name) => typeof Reflect.get(Object(value), name) !== 'function')
    .map((name) => `${name}()`)
    .join(', ');
}

function optionError(
  name: string | undefined,
  value: unknown,
  fix: string,
  { parent, handler, isSecret }: OptionPlace,
  code: ConfigErrorCode = 'INVALID_OPTION',
): IdempotencyConfigError {
  const option = [parent, name].filter(Boolean).join('.') || 'options';
  return new IdempotencyConfigError(code, {
    option,
    value: isSecret ? HIDDEN : value,
    handler,
    fix,
  });
}

function unknownNameAdvice(name: string, names: string[]): string {
  const lowerCase = names.map((known) => known.toLowerCase());
  const nearest = closest(name.toLowerCase(), lowerCase);
  return distance(name.toLowerCase(), nearest) <= Math.max(2, name.length / 3)
    ? `There is no such option. Write "${names[lowerCase.indexOf(nearest)]}".`
    : `There is no such option. Write one of: ${names.join(', ')}.`;
}

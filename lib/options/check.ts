import {
  getMetadataStorage,
  ValidateBy,
  validateSync,
  type ValidationArguments,
} from 'class-validator';
import { closest, distance } from 'fastest-levenshtein';
import type { ConfigErrorCode } from '../errors.js';
import { HIDDEN, IdempotencyConfigError } from './config.error.js';
import { durationAdvice, toMilliseconds } from './duration.js';

/** A class whose properties carry class-validator's decorators. Each message is the fix. */
export type Schema = new () => object;

export interface Place {
  /** `Class.method`, for a handler's options. */
  readonly handler?: string;
  /** The option that holds these ones, such as `wait`. */
  readonly parent?: string;
  /** What to say of a name that belongs somewhere else. */
  readonly elsewhere?: (name: string) => string | undefined;
  readonly isSecret?: boolean;
}

/** A constraint whose `advise` returns the fix for a wrong value, and nothing for a right one. */
export function Rule(
  advise: (value: unknown) => string | undefined | false,
  code: ConfigErrorCode = 'INVALID_OPTION',
): PropertyDecorator {
  const validator = {
    validate: (value: unknown): boolean => !advise(value),
    defaultMessage: (args?: ValidationArguments): string => advise(args?.value) || '',
  };
  return ValidateBy({ name: code, validator }, { context: { code } });
}

export function IsDuration(code?: ConfigErrorCode): PropertyDecorator {
  return Rule((value) => Number.isNaN(toMilliseconds(value)) && durationAdvice(value), code);
}

export function IsFunction(example: string): PropertyDecorator {
  return Rule((value) => typeof value !== 'function' && `Write a function, such as ${example}.`);
}

export function IsCount(least: number, fix: string): PropertyDecorator {
  return Rule((value) => !(Number.isSafeInteger(value) && (value as number) >= least) && fix);
}

export function namesOf(schema: Schema): string[] {
  const rules = getMetadataStorage().getTargetValidationMetadatas(schema, '', true, false);
  return [...new Set(rules.map((rule) => rule.propertyName))];
}

/** Throws the first fault in `options` as an `IdempotencyConfigError`. */
export function check(schema: Schema, options: unknown, place: Place = {}): void {
  const fail = (
    name: string | undefined,
    value: unknown,
    fix: string,
    code?: ConfigErrorCode,
  ): never => {
    throw new IdempotencyConfigError(code ?? 'INVALID_OPTION', {
      option: [place.parent, name].filter(Boolean).join('.') || 'options',
      value: place.isSecret ? HIDDEN : value,
      handler: place.handler,
      fix,
    });
  };
  const names = namesOf(schema);
  if (typeof options !== 'object' || options === null || Array.isArray(options)) {
    return fail(undefined, options, `Write an object. It takes ${names.join(', ')}.`);
  }

  for (const [name, value] of Object.entries(options) as [string, unknown][]) {
    if (names.includes(name)) continue;
    // A misspelt option may be a secret one.
    const mayBeSecret = Array.isArray(value) || (typeof value === 'string' && value.length > 24);
    const shown = mayBeSecret ? HIDDEN : value;
    fail(name, shown, place.elsewhere?.(name) ?? unknownNameAdvice(name, names));
  }

  const [fault] = validateSync(Object.assign(new schema(), options), {
    skipUndefinedProperties: true,
  });
  const [constraint, fix] = Object.entries(fault?.constraints ?? {})[0] ?? [];
  if (fault && constraint && fix) {
    const context = fault.contexts?.[constraint] as { code: ConfigErrorCode } | undefined;
    fail(fault.property, fault.value, fix, context?.code);
  }
}

function unknownNameAdvice(name: string, names: string[]): string {
  const nearest =
    names.find((known) => known.toLowerCase() === name.toLowerCase()) ?? closest(name, names);
  return distance(name.toLowerCase(), nearest.toLowerCase()) <= Math.max(2, name.length / 3)
    ? `There is no such option. Write "${nearest}".`
    : `There is no such option. Write one of: ${names.join(', ')}.`;
}

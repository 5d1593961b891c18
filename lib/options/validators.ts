import { types } from 'node:util';
import { IdempotencyConfigError, UNMET } from './config.error.js';
import { durationAdvice, formatDuration, toMilliseconds, type Duration } from './duration.js';
import type { ConfigSnapshot, ConfigValidator } from './options.js';

export type { ConfigValidator } from './options.js';

/** A preset or a combination of validators. */
export interface PresetValidator {
  (config: ConfigSnapshot): Error | undefined;
  /**
   * The same rule, with this text in its error.
   *
   * @example
   * ```ts
   * maxTtl('24h').withMessage('We keep responses for a day at most.');
   * ```
   */
  withMessage(text: string): PresetValidator;
}

class Violation extends Error {
  constructor(
    message: string,
    readonly option?: 'ttl' | 'header',
  ) {
    super(message);
  }
}

/**
 * A validator: `ttl` must be `limit` or less.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ validators: [maxTtl('7d')] });
 * ```
 */
export function maxTtl(limit: Duration): PresetValidator {
  const most = bound('maxTtl', limit);
  return rule('ttl', ({ ttl }) => ttl <= most, `Write a ttl of at most ${formatDuration(most)}.`);
}

/**
 * A validator: `ttl` must be `limit` or more.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ validators: [minTtl('1h')] });
 * ```
 */
export function minTtl(limit: Duration): PresetValidator {
  const least = bound('minTtl', limit);
  return rule(
    'ttl',
    ({ ttl }) => ttl >= least,
    `Write a ttl of at least ${formatDuration(least)}.`,
  );
}

/**
 * A validator: `ttl` must be at least `min` and at most `max`.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ validators: [ttlRange('1h', '7d')] });
 * ```
 */
export function ttlRange(min: Duration, max: Duration): PresetValidator {
  const [least, most] = [bound('ttlRange', min), bound('ttlRange', max)];
  if (least > most) {
    throw new IdempotencyConfigError('INVALID_TTL', {
      option: 'ttlRange',
      value: [min, max],
      fix: 'Write the shorter duration first.',
    });
  }
  return all(minTtl(least), maxTtl(most)).withMessage(
    `Write a ttl from ${formatDuration(least)} to ${formatDuration(most)}.`,
  );
}

/**
 * A validator: the `header` option, in the letter case that you wrote, must match `pattern`.
 * `header: false` passes.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ validators: [keyHeaderPattern(/Idempotency-Key$/)] });
 * ```
 */
export function keyHeaderPattern(pattern: RegExp): PresetValidator {
  if (!types.isRegExp(pattern)) {
    throw new IdempotencyConfigError('MISSING_KEY_HEADER_PATTERN', {
      option: 'keyHeaderPattern',
      value: pattern,
      fix: 'Write a regular expression, such as keyHeaderPattern(/^X-/).',
    });
  }
  // Unlike `test`, `search` keeps no position between the calls of a global pattern.
  const matches = ({ header }: ConfigSnapshot): boolean =>
    header === false || header.search(pattern) >= 0;
  return rule('header', matches, `Write a header that matches ${String(pattern)}.`);
}

/**
 * A validator: the `header` option must be one of these, in any letter case. `header: false`
 * passes.
 *
 * @example
 * ```ts
 * IdempotencyModule.forRoot({ validators: [allowedKeyHeaders('Idempotency-Key')] });
 * ```
 */
export function allowedKeyHeaders(...names: string[]): PresetValidator {
  checkArguments('allowedKeyHeaders', names, 'string', "allowedKeyHeaders('Idempotency-Key')");
  const allowed = names.map((name) => name.toLowerCase());
  const isAllowed = ({ header }: ConfigSnapshot): boolean =>
    header === false || allowed.includes(header.toLowerCase());
  return rule('header', isAllowed, `Write one of these headers: ${names.join(', ')}.`);
}

/**
 * Combines validators so that every one must pass. They run in order, and stop at the first
 * failure.
 *
 * @example
 * ```ts
 * const policy = all(minTtl('1h'), allowedKeyHeaders('Idempotency-Key'));
 * IdempotencyModule.forRoot({ validators: [policy.withMessage('Follow the API guidelines.')] });
 * ```
 */
export function all(...validators: ConfigValidator[]): PresetValidator {
  checkArguments('all', validators, 'function', "all(minTtl('1h'), maxTtl('7d'))");
  return preset((config) => firstViolation(validators, config));
}

/**
 * Combines validators so that at least one must pass. They run in order, and stop at the first that
 * passes.
 *
 * @example
 * ```ts
 * const shortOrEncrypted = any(maxTtl('24h'), ({ encryption }) => encryption !== false);
 * IdempotencyModule.forRoot({ validators: [shortOrEncrypted] });
 * ```
 */
export function any(...validators: ConfigValidator[]): PresetValidator {
  checkArguments('any', validators, 'function', "any(maxTtl('1h'), minTtl('7d'))");
  return preset((config) => {
    const violations: Violation[] = [];
    for (const validator of validators) {
      const violation = violationOf(validator, config);
      if (!violation) return undefined;
      violations.push(violation);
    }
    return new Violation(
      violations.map(({ message }) => message).join(' Or: '),
      violations[0]?.option,
    );
  });
}

export function enforce(validators: readonly ConfigValidator[], config: ConfigSnapshot): void {
  const violation = firstViolation(validators, config);
  if (!violation) return;
  const { option, message } = violation;
  throw new IdempotencyConfigError('VALIDATOR_FAILED', {
    option: option ?? 'validators',
    value: option ? config.toJSON()[option] : UNMET,
    handler: config.handler,
    fix: message,
  });
}

function firstViolation(
  validators: readonly ConfigValidator[],
  config: ConfigSnapshot,
): Violation | undefined {
  for (const validator of validators) {
    const violation = violationOf(validator, config);
    if (violation) return violation;
  }
  return undefined;
}

function violationOf(validator: ConfigValidator, config: ConfigSnapshot): Violation | undefined {
  let verdict: unknown;
  try {
    verdict = validator(config);
  } catch (error) {
    verdict = error || false;
  }
  if (verdict === undefined || verdict === null || verdict === true) return undefined;
  if (verdict instanceof Violation) return verdict;
  if (typeof verdict === 'string') return new Violation(verdict);
  if (types.isNativeError(verdict)) return new Violation(verdict.message);
  const name = validator.name ? `The validator ${validator.name}` : 'A validator';
  if (verdict === false) return new Violation(`${name} returned false.`);
  // Its rejection would otherwise hide this message behind an unhandled one.
  if (types.isPromise(verdict)) verdict.catch(() => undefined);
  return new Violation(
    `${name} must return a boolean, a message or nothing, and must not be async.`,
  );
}

function preset(judge: (config: ConfigSnapshot) => Violation | undefined): PresetValidator {
  const withMessage = (text: string): PresetValidator =>
    preset((config) => {
      const violation = judge(config);
      return violation && new Violation(text, violation.option);
    });
  return Object.assign(judge, { withMessage });
}

function rule(
  option: 'ttl' | 'header',
  holds: (config: ConfigSnapshot) => boolean,
  fix: string,
): PresetValidator {
  return preset((config) => (holds(config) ? undefined : new Violation(fix, option)));
}

function bound(option: string, value: Duration): number {
  const milliseconds = toMilliseconds(value);
  if (!Number.isNaN(milliseconds)) return milliseconds;
  throw new IdempotencyConfigError('INVALID_TTL', { option, value, fix: durationAdvice(value) });
}

function checkArguments(option: string, value: unknown[], kind: string, example: string): void {
  if (value.length > 0 && value.every((item) => typeof item === kind)) return;
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option,
    value,
    fix: `Write one or more arguments, such as ${example}.`,
  });
}

import { inspect } from 'node:util';
import { IdempotencyError, type ConfigErrorCode } from '../errors.js';
import { isPlainObject } from '../identity/fingerprint.js';

/**
 * A wrong option. It stops the boot, or fails the service call that it was given to.
 *
 * @example
 * ```ts
 * try {
 *   createIdempotency(options);
 * } catch (error) {
 *   if (error instanceof IdempotencyConfigError) console.error(error.option, error.fix);
 *   throw error;
 * }
 * ```
 */
export class IdempotencyConfigError extends IdempotencyError {
  override readonly name: string = 'IdempotencyConfigError';
  declare readonly code: ConfigErrorCode;
  /** The option's name, such as `ttl` or `wait.interval`. */
  readonly option: string;
  /** The value as text. Objects are shown by their shape alone, since they may hold secrets. */
  readonly value: string;
  /** `Class.method`, if the option was given to a handler. */
  readonly handler?: string;
  /** What to write instead. The message ends with this. */
  readonly fix: string;

  constructor(
    code: ConfigErrorCode,
    fault: { option: string; value: unknown; fix: string; handler?: string },
  ) {
    const { option, fix, handler } = fault;
    const value = show(fault.value);
    const place = handler === undefined ? '' : ` on ${handler}`;
    super(code, `Idempotency option "${option}"${place} is ${value}. ${fix}`);
    this.option = option;
    this.value = value;
    this.handler = handler;
    this.fix = fix;
  }
}

/** Words that stand in the place of a value. */
export const HIDDEN = Symbol('not usable (its value is not shown)');
export const UNMET = Symbol('not satisfied');

function show(value: unknown): string {
  if (typeof value === 'symbol') return value.description ?? 'a symbol';
  if (value === undefined) return 'not set';
  if (Array.isArray(value)) return `[${value.map(show).join(', ')}]`;
  if (isPlainObject(value)) return `{ ${Object.keys(value).join(', ')} }`;
  if (typeof value === 'object' && value !== null) return `a ${value.constructor.name}`;
  // The password of a connection URL given where a store or a client belongs.
  return inspect(value).replace(/\/\/.*@/, '//…@');
}

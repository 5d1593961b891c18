import { METHODS } from 'node:http';
import { Allow, IsBoolean, IsIn, IsString, Matches, Min } from 'class-validator';
import { isPlainObject } from '../identity/fingerprint.js';
import { check, IsCount, IsDuration, IsFunction, namesOf, Rule, type Schema } from './check.js';
import { durationInWords } from './duration.js';
import { encryptionKey } from './encryption-key.js';

const TRUE_OR_FALSE = { message: 'Write true or false, without quotes.' };
const BYTES = 'Write a whole number of bytes, such as 1024 * 1024.';
/** It may be empty, as `list` shows it for a key from a header. */
const LISTED_PROCESS = { message: "Write a name, such as 'fulfil'." };
const STATES = ['running', 'abandoned', 'completed'];
const STORE_METHODS = ['claim', 'renew', 'complete', 'release', 'get', 'delete'];

function IsOneOf(...choices: string[]): PropertyDecorator {
  return IsIn(choices, {
    message: `Write ${choices.map((choice) => `'${choice}'`).join(' or ')}.`,
  });
}

function IsHeader(example: string, { orFalse = false } = {}): PropertyDecorator {
  const isBlank = (value: unknown): boolean => typeof value === 'string' && value.trim() === '';
  const fix = `Write a header name without spaces, such as '${example}'${orFalse ? ', or false' : ''}.`;
  const isName = (value: unknown): boolean =>
    typeof value === 'string' && /^[\w!#$%&'*+.^`|~-]+$/.test(value);
  return (target, property) => {
    if (orFalse) Rule((value) => isBlank(value) && fix, 'EMPTY_KEY_HEADER')(target, property);
    Rule((value) => !isName(value) && !(orFalse && value === false) && fix)(target, property);
  };
}

function IsSelector(example: string, ...flags: boolean[]): PropertyDecorator {
  const isPath = (value: unknown): boolean =>
    typeof value === 'string' && /^[^.\s[\]]+(\.[^.\s[\]]+)*$/.test(value);
  const choices = [`a dotted path such as '${example}'`, 'a function', ...flags].join(', or ');
  return Rule((value) => {
    const isValid =
      isPath(value) || typeof value === 'function' || flags.includes(value as boolean);
    return !isValid && `Write ${choices}.`;
  });
}

function IsName(example: string): PropertyDecorator {
  return Rule(
    (value) =>
      (typeof value !== 'string' || value.trim() === '') && `Write a name, such as '${example}'.`,
  );
}

function IsClass(): PropertyDecorator {
  return Rule(
    (value) =>
      (typeof value !== 'function' || value.prototype === undefined) &&
      'Write the class itself, such as Order. It also covers an array of them.',
  );
}

function HasMethods(methods: string[], fix: string): PropertyDecorator {
  return Rule((value) => {
    const missing = methods.filter(
      (name) => typeof (Object(value) as Record<string, unknown>)[name] !== 'function',
    );
    return (
      missing.length > 0 && `It lacks ${missing.map((name) => `${name}()`).join(', ')}. ${fix}`
    );
  });
}

function IsListOf(
  isItem: (item: unknown) => boolean,
  least: number,
  fix: string,
): PropertyDecorator {
  return Rule(
    (value) => !(Array.isArray(value) && value.length >= least && value.every(isItem)) && fix,
  );
}

/** Below this, a bare number was probably meant as seconds. */
const LEAST_BARE_TTL = 1_000_000;

function ttlAdvice(ttl: unknown): string | false {
  if (typeof ttl !== 'number' || !(ttl >= 1 && ttl < LEAST_BARE_TTL)) return false;
  return (
    `A number is milliseconds, so this is ${durationInWords(Math.round(ttl))}. ` +
    `Write '${ttl}s' for seconds, or '${ttl}ms' to confirm.`
  );
}

class WaitSchema {
  @IsCount(0, 'Write a whole number, such as 5.') retries: unknown;
  @IsDuration() interval: unknown;
  @Min(1, { message: 'Write a number of at least 1, such as 2.' }) multiplier: unknown;
}

class EncryptionSchema {
  @IsListOf(
    (key) => encryptionKey(key) !== undefined,
    1,
    'Write a list of 32-byte keys, as Buffers, base64 or hex. Make one with: openssl rand -base64 32',
  )
  keys: unknown;
  @IsOneOf('write', 'read', 'refuse') plaintext: unknown;
}

class MetricsSchema {
  @IsFunction('(event) => hits.inc()') onCacheHit: unknown;
  @IsFunction('(event) => misses.inc()') onCacheMiss: unknown;
  @IsFunction('(event) => skips.inc()') onCacheSkip: unknown;
  @IsFunction('(event) => contention.inc()') onLockContention: unknown;
  @IsFunction('(event) => errors.inc()') onError: unknown;
}

class TransactionsSchema {
  @IsFunction('(work) => dataSource.transaction(work)') run: unknown;
  @IsFunction('() => storage.getStore()') current: unknown;
}

class PolicySchema {
  @IsBoolean(TRUE_OR_FALSE) enabled: unknown;
  @IsBoolean(TRUE_OR_FALSE) strict: unknown;
  @IsBoolean(TRUE_OR_FALSE) transactional: unknown;
  @IsHeader('Idempotency-Key', { orFalse: true }) header: unknown;
  @IsListOf(
    (method) => typeof method === 'string' && METHODS.includes(method.trim().toUpperCase()),
    1,
    "Write a list of HTTP methods, such as ['POST', 'PATCH'].",
  )
  methods: unknown;
  @IsBoolean(TRUE_OR_FALSE) required: unknown;
  @IsCount(0, 'Write a whole number, or 0 for no limit.') keyMaxLength: unknown;
  @IsBoolean(TRUE_OR_FALSE) hashKey: unknown;
  @IsDuration('INVALID_TTL') @Rule(ttlAdvice, 'INVALID_TTL') ttl: unknown;
  @IsDuration() lease: unknown;
  @IsDuration() maxRunTime: unknown;
  @IsFunction('(status) => status < 500') cacheable: unknown;
  @IsOneOf('reject', 'wait') onConflict: unknown;
  @Allow() wait: unknown;
  @IsDuration() retryAfter: unknown;
  @IsOneOf('retry', 'reject') onAbandoned: unknown;
  @IsOneOf('reject', 'proceed') onStoreError: unknown;
  @IsCount(0, BYTES) maxResponseSize: unknown;
  @IsCount(0, BYTES) maxRequestSize: unknown;
  @IsFunction('(order) => ({ ...order, url: sign(order.id) })') onReplay: unknown;
}

class SelectorSchema extends PolicySchema {
  @Rule(
    (value) =>
      typeof value !== 'function' &&
      value !== false &&
      "Write a function, such as () => cls.get('tenant'), or false.",
  )
  tenant: unknown;
  @IsSelector('user.id', false) scope: unknown;
  @IsSelector('body', true, false) fingerprint: unknown;
}

class HandlerSchema extends SelectorSchema {
  @IsSelector('body.id') key: unknown;
  @IsName('fulfil') process: unknown;
  @IsClass() type: unknown;
  @IsFunction('(result) => result.ok') recordIf: unknown;
}

class ServiceSchema extends PolicySchema {
  @Rule((value) => typeof value === 'function' && "Write the tenant's id itself, or false.")
  tenant: unknown;
  @Allow() scope: unknown;
  @Allow() fingerprint: unknown;
  @IsClass() type: unknown;
  @IsFunction('(result) => result.ok') recordIf: unknown;
}

class ExecuteSchema extends ServiceSchema {
  @IsName('fulfil') process: unknown;
}

class LookupSchema extends ServiceSchema {
  @IsString(LISTED_PROCESS) process: unknown;
  @IsOneOf('header', 'ref') from: unknown;
  @IsName('createOrder') field: unknown;
}

class ResolveSchema extends LookupSchema {
  @Matches(/^\s*[a-z]+\s+\//i, { message: "Write a method and a path, such as 'POST /orders'." })
  route: unknown;
}

class ForgetSchema extends LookupSchema {
  @IsOneOf(...STATES) ifState: unknown;
  @IsBoolean(TRUE_OR_FALSE) keepSteps: unknown;
}

class ListSchema {
  @IsOneOf(...STATES) state: unknown;
  @IsString(LISTED_PROCESS) process: unknown;
  @IsOneOf('header') from: unknown;
  @Allow() scope: unknown;
  @Allow() tenant: unknown;
}

class ModuleSchema extends SelectorSchema {
  @HasMethods(
    STORE_METHODS,
    'Write a store, such as new RedisStore(client), or add what is missing.',
  )
  store: unknown;
  @IsOneOf('decorated', 'all') routes: unknown;
  @IsHeader('Idempotency-Replayed') replayHeader: unknown;
  @Matches(/^(https?:\/)?\/[!#-;=?-~]+$/, {
    message: "Write a URL without spaces, such as 'https://example.com/docs/idempotency'.",
  })
  documentationUrl: unknown;
  @IsDuration() storeTimeout: unknown;
  @IsDuration() maxHoldTime: unknown;
  @IsCount(0, 'Write a whole number, or 0 to hold none.') maxHeldMessages: unknown;
  @HasMethods(['encode', 'decode'], 'Write jsonCodec(), v8Codec() or your own { encode, decode }.')
  codec: unknown;
  @Allow() transactions: unknown;
  @Allow() encryption: unknown;
  @IsListOf(
    (item) => typeof item === 'function',
    0,
    "Write a list of validators, such as [maxTtl('7d')].",
  )
  validators: unknown;
  @Allow() metrics: unknown;
  @IsFunction('(error, event) => report(error)') onError: unknown;
}

class StandaloneSchema extends ModuleSchema {
  @HasMethods(['warn', 'error'], 'Write a logger, such as console.') logger: unknown;
}

const SCHEMAS = {
  module: ModuleSchema,
  standalone: StandaloneSchema,
  handler: HandlerSchema,
  execute: ExecuteSchema,
  lookup: LookupSchema,
  resolve: ResolveSchema,
  forget: ForgetSchema,
  list: ListSchema,
} satisfies Record<string, Schema>;

export type Level = keyof typeof SCHEMAS;

export function checkOptions(level: Level, options: unknown, handler?: string): void {
  check(SCHEMAS[level], options, { handler, elsewhere: level === 'list' ? undefined : elsewhere });
  const { wait, transactions, encryption, metrics } = options as Record<string, unknown>;
  if (wait !== undefined) check(WaitSchema, wait, { handler, parent: 'wait' });
  if (transactions !== undefined) {
    check(TransactionsSchema, transactions, { parent: 'transactions' });
  }
  if (encryption !== undefined) {
    // Absent keys are an empty list, so that they are a fault rather than skipped.
    const isObject =
      typeof encryption === 'object' && encryption !== null && !Array.isArray(encryption);
    const given = isObject
      ? { ...encryption, keys: (encryption as { keys?: unknown }).keys ?? [] }
      : encryption;
    check(EncryptionSchema, given, { parent: 'encryption', isSecret: true });
  }
  if (metrics !== undefined) check(MetricsSchema, hooksOf(metrics), { parent: 'metrics' });
}

/** A service that implements the hooks has fields of its own, which are not options. */
function hooksOf(metrics: unknown): unknown {
  if (typeof metrics !== 'object' || metrics === null || isPlainObject(metrics)) return metrics;
  return Object.fromEntries(
    namesOf(MetricsSchema).map((name) => [name, Reflect.get(metrics, name)]),
  );
}

function elsewhere(name: string): string | undefined {
  if (namesOf(ModuleSchema).includes(name)) {
    return 'Write it in IdempotencyModule.forRoot() instead.';
  }
  if (namesOf(HandlerSchema).includes(name)) return 'Write it in @Idempotent() instead.';
  return undefined;
}

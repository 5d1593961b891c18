// Every option has one row here: how it is checked, its default, and how the snapshot shows it.
// To add an option, write it in its interface in options.ts. The compiler then asks for its row.
import { METHODS } from 'node:http';
import { isString, min } from 'class-validator';
import type { Codec } from '../codecs/codec.js';
import { encryptionKey } from '../codecs/encryption.js';
import type { Origin } from '../engine/call.js';
import { isPlainObject } from '../identity/fingerprint.js';
import type { Backoff } from '../time.js';
import { checkFields, inOrder, is, rule, type Rule, type Rules } from './check.js';
import { durationAdvice, durationInWords, toMilliseconds, type Duration } from './duration.js';
import type {
  EncryptionOptions,
  ExecuteOptions,
  FollowUpListOptions,
  ForgetOptions,
  IdempotencyOptions,
  IdempotentOptions,
  ListOptions,
  LookupOptions,
  MetricsHooks,
  OperationOptions,
  PolicyOptions,
  ResolveOptions,
  SelectorOptions,
  TransactionOptions,
  WaitOptions,
} from './options.js';

/** All that the library knows of one option. */
export interface OptionRow {
  readonly check: Rule;
  /** Turns a checked value into its setting, as '1h' into milliseconds. */
  readonly parse?: (value: never) => unknown;
  /** The setting if the option is left out. */
  readonly default?: unknown;
  /** The same, for a default that depends on the handler or on other options. */
  readonly defaultFor?: (target: OptionTarget, given: IdempotentOptions) => unknown;
  /** Why the option would have no effect on this target, or `false` if it has one. */
  readonly whyIdle?: (target: OptionTarget, settings: IdempotentOptions) => string | false;
  /** What the snapshot shows. Without this it shows the setting. It shows any function as 'function'. */
  readonly show?: (setting: never) => unknown;
}

/** The handler or service call that options apply to. */
export interface OptionTarget {
  readonly source: Origin['source'];
  /** A sender waits for its answer, and can act on a refusal. Not so for an event, a job or a webhook. */
  readonly hasWaitingSender?: boolean;
  /** A queue calls it, so a refusal may lose its message. */
  readonly takesEvents?: boolean;
  /** It is given its attempt, and so has the means to run again safely. */
  readonly takesAttempt?: boolean;
  /** Nobody receives its result, so none is kept. */
  readonly isEvent?: boolean;
}

type Table<Options> = { readonly [Name in keyof Options]-?: OptionRow };

const MEBIBYTE = 1024 * 1024;
const DEFAULT_TTL = '24h';
const DEFAULT_LEASE = '30s';
const HOUR = 3_600_000;
const TRY_AGAIN_STATUSES = new Set([408, 412, 425, 428, 429]);
const HEADER_NAME = /^[\w!#$%&'*+.^`|~-]+$/;
const DOTTED_PATH = /^[^.\s[\]]+(\.[^.\s[\]]+)*$/;
/** Below this, a ttl that is a bare number was probably meant as seconds. */
const LEAST_BARE_TTL = 1_000_000;

export function isCacheableByDefault(status: number): boolean {
  return status < 500 && !TRY_AGAIN_STATUSES.has(status);
}

const isBytes = is.count(0, 'Write a whole number of bytes, such as 1024 * 1024.');
const isKeyState = is.oneOf('running', 'abandoned', 'completed', 'failed');
/** It may be empty, as `list` shows it for a key from a header. */
const isListedProcess = rule(isString, "Write a name, such as 'fulfil'.");

const isTtl = inOrder(
  rule((ttl) => !Number.isNaN(toMilliseconds(ttl)), durationAdvice, 'INVALID_TTL'),
  rule(
    (ttl) => typeof ttl !== 'number' || ttl >= LEAST_BARE_TTL,
    (ttl) =>
      `A number is milliseconds, so this is ${durationInWords(toMilliseconds(ttl))}. ` +
      `Write '${String(ttl)}s' for seconds, or '${String(ttl)}ms' to confirm.`,
    'INVALID_TTL',
  ),
);

const HEADER_FIX = "Write a header name without spaces, such as 'Idempotency-Key', or false.";
const isKeyHeader = inOrder(
  rule((name) => !isString(name) || name.trim() !== '', HEADER_FIX, 'EMPTY_KEY_HEADER'),
  rule((name) => name === false || (isString(name) && HEADER_NAME.test(name)), HEADER_FIX),
);

function isSelector(example: string, ...flags: boolean[]): Rule {
  const choices = [`a dotted path such as '${example}'`, 'a function', ...flags];
  return rule(
    (value) =>
      typeof value === 'function' ||
      flags.includes(value as boolean) ||
      (isString(value) && DOTTED_PATH.test(value)),
    `Write ${choices.join(', or ')}.`,
  );
}

function isName(example: string): Rule {
  return is.matching(/\S/, `Write a name, such as '${example}'.`);
}

function duration(byDefault: Duration): {
  check: Rule;
  parse: typeof toMilliseconds;
  default: number;
} {
  return { check: is.duration, parse: toMilliseconds, default: toMilliseconds(byDefault) };
}

function hasClientWaiting({ source }: OptionTarget): boolean {
  return source === 'http' || source === 'graphql';
}

function idleOffRoutes({ source }: OptionTarget): string | false {
  return source !== 'http' && 'it is for HTTP routes';
}

function idleOnEvents({ isEvent = false }: OptionTarget): string | false {
  return isEvent && "an event's result is not kept";
}

const WAIT: Rules<WaitOptions> = {
  retries: is.count(0, 'Write a whole number, such as 5.'),
  interval: is.duration,
  multiplier: rule((value) => min(value, 1), 'Write a number of at least 1, such as 2.'),
};

function toBackoff({ retries = 5, interval = 100, multiplier = 2 }: WaitOptions): Backoff {
  return { retries, interval: toMilliseconds(interval), multiplier };
}

/** A message is redelivered when its worker dies, so a consumer waits until that worker's lease has lapsed. */
function defaultBackoff({ source }: OptionTarget, given: IdempotentOptions): Backoff {
  if (source !== 'message' && source !== 'method') return toBackoff({});
  const maxTotal = toMilliseconds(given.lease ?? DEFAULT_LEASE);
  return { ...toBackoff({ retries: Infinity }), maxInterval: 2000, maxTotal };
}

/** The sender of an event cannot choose a new key, so its retries get all the time for which the steps are kept. */
export function defaultUndoAfter(ttl: number, isEvent: boolean): number {
  return Math.ceil(isEvent ? ttl - Math.min(HOUR, ttl / 20) : Math.min(HOUR, ttl / 2));
}

const ENCRYPTION: Rules<EncryptionOptions> = {
  keys: is.listOf(
    (key) => encryptionKey(key) !== undefined,
    1,
    'Write a list of 32-byte keys, as Buffers, base64 or hex. Make one with: openssl rand -base64 32',
  ),
  plaintext: is.oneOf('write', 'read', 'refuse'),
};

const isEncryption: Rule = (encryption, name) => {
  const place = { parent: name, isSecret: true };
  checkFields(ENCRYPTION, encryption, place);
  // `checkFields` skips what is left out, but the keys are required.
  ENCRYPTION.keys((encryption as EncryptionOptions).keys, 'keys', place);
};

export const METRICS: Rules<MetricsHooks> = {
  onCacheHit: is.function('(event) => hits.inc()'),
  onCacheMiss: is.function('(event) => misses.inc()'),
  onCacheSkip: is.function('(event) => skips.inc()'),
  onLockContention: is.function('(event) => contention.inc()'),
  onError: is.function('(event) => errors.inc()'),
};

/** A service may implement the hooks. Its other fields are not options, so only the hooks are checked. */
const isMetrics: Rule = (metrics, name) => {
  const isService = typeof metrics === 'object' && metrics !== null && !isPlainObject(metrics);
  const hooks = isService
    ? Object.fromEntries(Object.keys(METRICS).map((hook) => [hook, Reflect.get(metrics, hook)]))
    : metrics;
  checkFields(METRICS, hooks, { parent: name });
};

const POLICY = {
  enabled: { check: is.boolean, default: true },
  strict: { check: is.boolean, default: false },
  // No default: left out, a call may still join the app's transaction, and with `false` it does not.
  transactional: { check: is.boolean, show: (isOn?: boolean) => isOn ?? false },
  header: {
    check: isKeyHeader,
    default: 'Idempotency-Key',
    whyIdle: ({ source }, { header, key }) => {
      if (header === false) return false;
      if (source === 'method' || source === 'service') return 'the call has no headers';
      return source === 'message' && key !== undefined && 'the key option replaces it';
    },
  },
  methods: {
    check: is.listOf(
      (method) => isString(method) && METHODS.includes(method.trim().toUpperCase()),
      1,
      "Write a list of HTTP methods, such as ['POST', 'PATCH'].",
    ),
    parse: (methods: string[]): readonly string[] =>
      methods.map((method) => method.trim().toUpperCase()),
    default: ['POST', 'PUT', 'PATCH', 'DELETE'],
    whyIdle: idleOffRoutes,
  },
  required: {
    check: is.boolean,
    defaultFor: ({ takesEvents }, { key }) => key !== undefined && !takesEvents,
    whyIdle: ({ source }, { required }) =>
      source === 'service' && !required && 'a service call always needs a key',
  },
  keyMaxLength: { check: is.count(0, 'Write a whole number, or 0 for no limit.'), default: 255 },
  hashKey: { check: is.boolean, default: false },
  ttl: { ...duration(DEFAULT_TTL), check: isTtl },
  lease: duration(DEFAULT_LEASE),
  maxRunTime: duration('1h'),
  undoAfter: {
    check: is.duration,
    parse: toMilliseconds,
    defaultFor: ({ source, takesEvents, hasWaitingSender }, { ttl = DEFAULT_TTL }) => {
      const isWebhook = source === 'http' && !hasWaitingSender;
      return defaultUndoAfter(toMilliseconds(ttl), takesEvents === true || isWebhook);
    },
  },
  cacheable: {
    check: is.function('(status) => status < 500'),
    default: isCacheableByDefault,
    whyIdle: ({ source }) =>
      source !== 'http' &&
      'only a route has a status (elsewhere, recordIf says which results are recorded)',
    show: (cacheable: unknown) => (cacheable === isCacheableByDefault ? 'default' : 'function'),
  },
  onConflict: {
    check: is.oneOf('reject', 'wait'),
    defaultFor: (target) => (hasClientWaiting(target) ? 'reject' : 'wait'),
  },
  wait: {
    check: is.objectOf(WAIT),
    parse: toBackoff,
    defaultFor: defaultBackoff,
    whyIdle: (_target, { onConflict }) =>
      onConflict === 'reject' && "duplicates wait only under onConflict: 'wait'",
    // JSON has no Infinity.
    show: ({ retries, ...rest }: Backoff) => (retries === Infinity ? rest : { retries, ...rest }),
  },
  retryAfter: duration('1s'),
  onAbandoned: {
    check: is.oneOf('retry', 'reject'),
    defaultFor: ({ hasWaitingSender, takesAttempt }, { transactional }) =>
      hasWaitingSender && !takesAttempt && !transactional ? 'reject' : 'retry',
  },
  onStoreError: { check: is.oneOf('reject', 'proceed'), default: 'reject' },
  maxResponseSize: { check: isBytes, default: MEBIBYTE, whyIdle: idleOnEvents },
  maxRequestSize: {
    check: isBytes,
    default: 10 * MEBIBYTE,
    whyIdle: (target, { fingerprint, key }) =>
      idleOffRoutes(target) ||
      (fingerprint !== true && !key && 'the fingerprint option leaves the body unread'),
  },
  onReplay: {
    check: is.function('(order) => ({ ...order, url: sign(order.id) })'),
    whyIdle: idleOnEvents,
  },
} satisfies Table<PolicyOptions>;

const SELECTORS = {
  tenant: {
    check: rule(
      (tenant) => typeof tenant === 'function' || tenant === false,
      "Write a function, such as () => cls.get('tenant'), or false.",
    ),
  },
  scope: {
    check: isSelector('user.id', false),
    show: (scope: unknown) => scope ?? 'default',
  },
  fingerprint: { check: isSelector('body', true, false), defaultFor: hasClientWaiting },
} satisfies Table<SelectorOptions>;

const OPERATION = {
  type: {
    check: rule(
      (type) => typeof type === 'function' && type.prototype !== undefined,
      'Write the class itself, such as Order. It also covers an array of them.',
    ),
    whyIdle: idleOnEvents,
    show: (type?: { name: string }) => type?.name,
  },
  recordIf: {
    check: is.function('(result) => result.ok'),
    whyIdle: ({ source }) =>
      source === 'http' && 'on a route, cacheable says which responses are recorded',
  },
} satisfies Table<OperationOptions>;

/** The snapshot lists the options in this order. */
export const HANDLER = {
  key: { check: isSelector('body.id') },
  process: { check: isName('fulfil') },
  ...SELECTORS,
  ...OPERATION,
  ...POLICY,
} satisfies Table<IdempotentOptions>;

/** The snapshot describes the store that is in use, and lists all hooks together. */
const notShown = (): undefined => undefined;

export const MODULE_ONLY = {
  store: {
    check: is.withMethods(
      ['claim', 'renew', 'complete', 'release', 'get', 'delete'],
      'Write a store, such as new RedisStore(client), or add what is missing.',
    ),
    show: notShown,
  },
  transactions: {
    check: is.objectOf({
      run: is.function('(work) => dataSource.transaction(work)'),
      current: is.function('() => storage.getStore()'),
    } satisfies Rules<TransactionOptions>),
    show: (given?: TransactionOptions) =>
      (['run', 'current'] as const).filter((name) => given?.[name] !== undefined),
  },
  routes: { check: is.oneOf('decorated', 'all'), default: 'decorated' },
  replayHeader: {
    check: is.matching(
      HEADER_NAME,
      "Write a header name without spaces, such as 'Idempotency-Replayed'.",
    ),
    default: 'Idempotency-Replayed',
  },
  documentationUrl: {
    check: is.matching(
      /^(https?:\/)?\/[!#-;=?-~]+$/,
      "Write a URL without spaces, such as 'https://example.com/docs/idempotency'.",
    ),
  },
  storeTimeout: duration('2s'),
  maxHoldTime: duration('10m'),
  maxHeldMessages: {
    check: is.count(0, 'Write a whole number, or 0 to hold none.'),
    default: 10_000,
  },
  codec: {
    check: is.withMethods(
      ['encode', 'decode'],
      'Write jsonCodec(), v8Codec() or your own { encode, decode }.',
    ),
    show: (codec?: Codec) => (codec ? (codec.name ?? 'custom') : 'json'),
  },
  encryption: {
    check: isEncryption,
    show: (given?: EncryptionOptions) =>
      given ? { keys: given.keys.length, plaintext: given.plaintext ?? 'refuse' } : false,
  },
  validators: {
    check: is.listOf(
      (validator) => typeof validator === 'function',
      0,
      "Write a list of validators, such as [maxTtl('7d')].",
    ),
    default: [],
    show: (validators: unknown[]) => validators.length,
  },
  metrics: { check: isMetrics, show: notShown },
  onError: { check: is.function('(error, event) => report(error)'), show: notShown },
} satisfies Table<Omit<IdempotencyOptions, keyof IdempotentOptions>>;

export const HANDLER_ROWS = Object.entries<OptionRow>(HANDLER);
export const MODULE_ROWS = Object.entries<OptionRow>(MODULE_ONLY);

const MODULE: Table<IdempotencyOptions> = { ...POLICY, ...SELECTORS, ...MODULE_ONLY };

/** A service call gives its tenant, scope and fingerprint as values, not as selectors. */
const EXECUTE: Table<ExecuteOptions> = {
  ...POLICY,
  ...OPERATION,
  process: HANDLER.process,
  tenant: {
    check: rule((id) => typeof id !== 'function', "Write the tenant's id itself, or false."),
  },
  scope: { check: is.anything },
  fingerprint: { check: is.anything },
};

const LOOKUP: Table<LookupOptions> = {
  ...EXECUTE,
  process: { check: isListedProcess },
  from: { check: is.oneOf('header', 'ref') },
  field: { check: isName('createOrder') },
};

/** The options that each method or decorator takes. */
export const LEVELS = {
  module: MODULE,
  standalone: {
    ...MODULE,
    logger: { check: is.withMethods(['warn', 'error'], 'Write a logger, such as console.') },
  },
  handler: HANDLER,
  execute: EXECUTE,
  lookup: LOOKUP,
  resolve: {
    ...LOOKUP,
    route: {
      check: is.matching(/^\s*[a-z]+\s+\//i, "Write a method and a path, such as 'POST /orders'."),
    },
  } satisfies Table<ResolveOptions>,
  forget: {
    ...LOOKUP,
    ifState: { check: isKeyState },
    keepSteps: { check: is.boolean },
  } satisfies Table<ForgetOptions>,
  list: {
    state: { check: isKeyState },
    process: { check: isListedProcess },
    from: { check: is.oneOf('header') },
    scope: { check: is.anything },
    tenant: { check: is.anything },
  } satisfies Table<ListOptions>,
  listFollowUps: {
    name: { check: isName('refund') },
    state: { check: is.oneOf('waiting', 'held', 'due', 'running', 'failed', 'overdue') },
  } satisfies Table<FollowUpListOptions>,
  erase: { scope: { check: is.anything }, tenant: { check: is.anything } },
};

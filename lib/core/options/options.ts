import type { IdempotencyEvent } from '../events/events.js';
import type { IdempotencyStore } from '../engine/store.js';
import type { Class, Codec } from '../engine/values.js';
import type { Duration } from './duration.js';
import type { ConfigValidator } from './validators.js';

/**
 * Picks a value out of a call. It is given the request on a route, the payload on a message
 * handler and the arguments object on a mutation, each followed by the `ExecutionContext`.
 * On any other method it is given the arguments. It may be async. Annotate the parameters that you use.
 */
export type Selector = (...args: never[]) => unknown;

/** The backoff of `onConflict: 'wait'`. */
export interface WaitOptions {
  /** Default 5. */
  retries?: number;
  /** The first pause. Default `'100ms'`. */
  interval?: Duration;
  /** How much longer each pause is than the one before. Default 2. */
  multiplier?: number;
}

/** Options of the module, of a handler and of a service call alike. */
export interface PolicyOptions {
  /** `false` runs everything and touches no store. Default `true`. */
  enabled?: boolean;
  /** Refuses what may give a wrong result, where otherwise a warning is logged. Default `false`. */
  strict?: boolean;
  /** Runs the work in a transaction, and writes its result in that transaction. Default `false`. */
  transactional?: boolean;
  /** The header that carries the key, or `false` to ignore headers. Default `'Idempotency-Key'`. */
  header?: string | false;
  /** The HTTP methods that are protected. Default POST, PUT, PATCH and DELETE. */
  methods?: readonly string[];
  /** Whether a call with no key is refused rather than run unprotected. Default `false`. */
  required?: boolean;
  /** The longest key, or 0 for no limit. Default 255. */
  keyMaxLength?: number;
  /** Keep only the key's SHA-256. With it, a key may be an object. Default `false`. */
  hashKey?: boolean;
  /** How long a result replays, from its completion. Default `'24h'`. */
  ttl?: Duration;
  /** How long a dead process blocks a key. Default `'30s'`. */
  lease?: Duration;
  /** When the lease of a hung operation is no longer renewed. Default `'1h'`. */
  maxRunTime?: Duration;
  /** Which HTTP statuses are recorded. Default: below 500, but not 408, 425 or 429. */
  cacheable?: (status: number) => boolean;
  /** What a duplicate of a running call does. Default `'reject'` for HTTP and GraphQL, else `'wait'`. */
  onConflict?: 'reject' | 'wait';
  /** The backoff of `'wait'`. Unless it is given, a decorated consumer waits for one lease. */
  wait?: WaitOptions;
  /** The pause that a retryable refusal asks for. Default `'1s'`. */
  retryAfter?: Duration;
  /** `'reject'` never reruns an attempt that died. Default `'retry'`. */
  onAbandoned?: 'retry' | 'reject';
  /** `'proceed'` runs unprotected when the claim fails. Default `'reject'`. */
  onStoreError?: 'reject' | 'proceed';
  /** Bytes. A larger result is delivered, and recorded as "done, result not kept". Default 1 MiB. */
  maxResponseSize?: number;
  /** Bytes that are buffered to fingerprint a body that no parser has read. Default 10 MiB. */
  maxRequestSize?: number;
  /**
   * May return a changed copy of what is about to be replayed, which on a route is a `ReplayedResponse`.
   * The record stays as it is. It may be async. Annotate the parameters that you use.
   */
  onReplay?(result: unknown, context?: CallContext): unknown;
}

/** What `onReplay` is given on a route. The names of the headers are in lower case. */
export interface ReplayedResponse {
  status: number;
  headers: Record<string, string | string[]>;
  body: Buffer;
}

/** Gives the tenant's id. It may be async. Provider methods and service calls have no `context`. */
export type TenantSelector = {
  // As a method, so that an app may annotate the parameter as Nest's ExecutionContext.
  select(context?: CallContext): unknown;
}['select'];

/** Options of one operation, for handlers and service calls. */
export interface OperationOptions {
  /** The class that a replayed value is revived as. */
  type?: Class;
  /** Outside HTTP, `false` frees the key and still returns the result. It may be async. Annotate its parameter. */
  recordIf?(result: unknown): boolean | PromiseLike<boolean>;
}

/** Options that read a call, for the module and for handlers. */
export interface SelectorOptions {
  /** Keeps tenants apart at every entry point, whatever the scope. `false` turns the module's off. */
  tenant?: TenantSelector | false;
  /** Whose key it is: a path, a function, or `false` for one namespace. Default: the signed-in user. */
  scope?: string | Selector | false;
  /** What a retry must repeat: a path, a function, all of it, or nothing. Default: on for HTTP and GraphQL. */
  fingerprint?: string | Selector | boolean;
}

/** Options of `@Idempotent()`. */
export interface IdempotentOptions extends PolicyOptions, SelectorOptions, OperationOptions {
  /** Where the key is: a dotted path or a function. On a route, the header wins over it. */
  key?: string | Selector;
  /** The namespace of keys that come from `key`. Pin it to survive a rename. Default `Class.method`. */
  process?: string;
}

/** Options of `IdempotencyService.execute` and `run`. */
export interface ExecuteOptions extends PolicyOptions, OperationOptions {
  /** The operation's name. One key used for two operations needs two names. Default `'default'`. */
  process?: string;
  /** Whose key it is, such as a user id. `undefined` is refused. Default `false`: one shared namespace. */
  scope?: unknown;
  /** Data that a retry must repeat. */
  fingerprint?: unknown;
  /** The tenant's id, or `false` for none. Default: what the module's `tenant` gives. */
  tenant?: unknown;
}

/** Says which key `inspect`, `resolve`, `forget` and `deriveKey` mean. */
export interface LookupOptions extends ExecuteOptions {
  /** `'header'` addresses a key that a route took from its header, and `'ref'` one from `list` or an event. */
  from?: 'header' | 'ref';
  /** Addresses a mutation's record: the field's alias, or else its name. */
  field?: string;
}

/** Options of record encryption. */
export interface EncryptionOptions {
  /** 32 bytes each, or their base64 or hex. The first seals, and any opens. */
  keys: readonly (string | Uint8Array)[];
  /** For turning it on in a live system: `'write'`, then `'read'`, then the default, `'refuse'`. */
  plaintext?: 'write' | 'read' | 'refuse';
}

/** Callbacks on the event stream. One that throws or rejects is logged, and reaches no request. */
export interface MetricsHooks {
  /** A replay. */
  onCacheHit?(event: IdempotencyEvent<'hit'>): unknown;
  /** A won claim. */
  onCacheMiss?(event: IdempotencyEvent<'miss'>): unknown;
  /** A status that is not `cacheable`. */
  onCacheSkip?(event: IdempotencyEvent<'skip'>): unknown;
  /** A duplicate of a running call. */
  onLockContention?(event: IdempotencyEvent<'contention'>): unknown;
  /** A store call that failed, or a record that could not be written or read. */
  onError?(event: IdempotencyEvent<'error'>): unknown;
}

/** The part of Nest's `ExecutionContext` that the middleware has too. In Nest, annotate the parameter to use the rest. */
export interface CallContext {
  getType(): string;
  getArgByIndex<T = unknown>(index: number): T;
  switchToHttp(): {
    getRequest<T = Record<string, unknown>>(): T;
    getResponse<T = Record<string, unknown>>(): T;
  };
}

/** How the library reaches the app's database transactions. */
export interface TransactionOptions {
  /** Opens a transaction, calls `work` with it, and commits if that resolves. Default: the store's own driver. */
  run?(work: (tx: unknown) => Promise<unknown>): PromiseLike<unknown>;
  /** The transaction that the caller is already in, or `undefined`. A call joins it. Provider methods and service calls have no `context`. */
  current?(context?: CallContext): unknown;
}

/** Options of `IdempotencyModule.forRoot()`. */
export interface IdempotencyOptions extends PolicyOptions, SelectorOptions {
  /** Default: a `MemoryStore`, which protects one process only. */
  store?: IdempotencyStore;
  /** Needed to use an ORM's transactions, or to join those that the app opens itself. */
  transactions?: TransactionOptions;
  /** `'all'` covers every HTTP route that has no `@SkipIdempotency()`. Default `'decorated'`. */
  routes?: 'decorated' | 'all';
  /** Set to `true` on replays. Default `'Idempotency-Replayed'`. */
  replayHeader?: string;
  /** Your API's page on idempotency. Refusals name it as their `type`, and in a `Link` header. */
  documentationUrl?: string;
  /** The deadline of one store call. Default `'2s'`. */
  storeTimeout?: Duration;
  /** How long a message waits in this process for the store to return. Default `'10m'`. */
  maxHoldTime?: Duration;
  /** How many messages may wait like that at once. Default 10,000. */
  maxHeldMessages?: number;
  /** Default `jsonCodec()`. */
  codec?: Codec;
  /** Seals records with AES-256-GCM. */
  encryption?: EncryptionOptions;
  /** Your own rules, for the module, each handler and each service call. */
  validators?: readonly ConfigValidator[];
  metrics?: MetricsHooks;
  /** Told of each store call that failed, and each record that could not be written or read. */
  onError?: (error: Error, event: IdempotencyEvent<'error'>) => unknown;
}

import type { IdempotencyEvent } from '../events/events.js';
import type { IdempotencyStore, KeyState, StoreInfo } from '../engine/store.js';
import type { Class, Codec } from '../codecs/codec.js';
import type { Duration } from './duration.js';

/**
 * A function that picks a value out of a call. It may be async. It is given the request on a route, the payload on
 * a message handler and the arguments object on a mutation, each followed by the `ExecutionContext`. On any other
 * method it is given the method's arguments. Annotate the parameters that you use, since TypeScript cannot infer
 * them.
 *
 * An object in the value is compared by its `toJSON()`, or else by its public fields, whatever its class. One with
 * hidden state, such as `#private` fields, is refused. If the function throws, the call fails before the work
 * starts, and an error of your own class, such as an `HttpException`, reaches the caller unchanged.
 *
 * On a consumer, an async function that rejects makes the message wait and be tried again. To reject an event on any
 * queue, throw an error of your own class from `key`, synchronously.
 */
export type Selector = (...args: never[]) => unknown;

/** How often a duplicate checks for the first call's result, under `onConflict: 'wait'`. */
export interface WaitOptions {
  /**
   * How many more times the duplicate checks before it is refused.
   * @default 5
   */
  retries?: number;
  /**
   * The first pause between checks.
   * @default '100ms'
   */
  interval?: Duration;
  /**
   * Each pause is this many times as long as the one before.
   * @default 2
   */
  multiplier?: number;
}

/** Options that can be set on the module, on a handler or on a service call. */
export interface PolicyOptions {
  /**
   * With `false`, every call runs and the store is not used. A `transactional` handler still gets its transaction,
   * `completeIn` does nothing, and `undo` and `afterCommit` throw.
   * @default true
   */
  enabled?: boolean;
  /**
   * Refuses a caller who has no scope, or no tenant where `tenant` is set. A remote caller gets
   * `IDEMPOTENCY_KEY_INVALID`, and a method or a service call throws `IDEMPOTENCY_MISUSE`. On a handler that
   * serves guests or belongs to no tenant, set `scope: false` or `tenant: false`.
   * @default false
   */
  strict?: boolean;
  /**
   * Runs the work in a database transaction and writes its result in the same transaction, so that both commit or
   * neither does. The store must be in that database.
   *
   * - The work rolls back if it throws, even a 402 that is then replayed, or sets a status such as 500.
   * - A call with no key gets a transaction too.
   * - A call that is made inside transactional work joins it with `true`. With `false`, its result outlives a
   *   rollback.
   * - If the app dies between a route's commit and its response, a retry is answered from the handler's return
   *   value. Name that value's class in `type` if the library cannot find it, or the retry gets a 410.
   * - If the handler has `@Transactional()` below `@Idempotent()`, set this too. It then joins the library's
   *   transaction, so choose the isolation level in `transactions.run`.
   * @default false
   */
  transactional?: boolean;
  /**
   * The header that carries the key, or `false` to ignore headers.
   * @default 'Idempotency-Key'
   */
  header?: string | false;
  /**
   * The HTTP methods that are protected. Requests with other methods pass through.
   * @default ['POST', 'PUT', 'PATCH', 'DELETE']
   */
  methods?: readonly string[];
  /**
   * With `true`, a call with no key is refused. With `false`, it runs unprotected.
   * @default true if `key` is set, except for events and jobs; otherwise false
   */
  required?: boolean;
  /**
   * The most characters that a key may have, or 0 for no limit. An event's longer key is hashed, and not refused.
   * @default 255
   */
  keyMaxLength?: number;
  /**
   * Keeps only the key's SHA-256, in the store and in events. A key may then be an object.
   * @default false
   */
  hashKey?: boolean;
  /**
   * How long a result is replayed, counted from when the work finished. A number is milliseconds, and
   * must be at least a million.
   * @default '24h'
   */
  ttl?: Duration;
  /**
   * How long a key stays blocked after its process has died. A live process renews the lease, so
   * the work may take longer than this.
   * @default '30s'
   */
  lease?: Duration;
  /**
   * After this long the work counts as hung, and its lease is no longer renewed. The work is not stopped, but its
   * key becomes abandoned. A response that has begun with a `cacheable` status counts as done instead, and retries
   * get a 410.
   * @default '1h'
   */
  maxRunTime?: Duration;
  /**
   * How long work that threw or died waits for a retry, before its steps are undone. Each retry that fails starts
   * the wait again, but a retry can finish the work only within `ttl`. Keep it above the longest that a step's
   * effect can take: one that lands after its undo, with no process left to see it, stays.
   * @default '1h', or half of `ttl` if that is less. For an event, a job or a webhook, nearly all of `ttl`
   */
  undoAfter?: Duration;
  /**
   * Says which HTTP statuses are recorded and replayed. Any other status frees the key, so that a
   * retry runs the handler again.
   * @default statuses below 500, except 408, 412, 425, 428 and 429
   */
  cacheable?: (status: number) => boolean;
  /**
   * What a duplicate does while the first call still runs: `'reject'` refuses it at once, and
   * `'wait'` waits for the first call's result.
   * @default 'reject' for HTTP, GraphQL and `@IdempotentJob()`, otherwise 'wait'
   */
  onConflict?: 'reject' | 'wait';
  /**
   * How long a duplicate waits under `onConflict: 'wait'`. If this is not set, a decorated message
   * handler or method waits for one `lease`.
   * @default `{ retries: 5, interval: '100ms', multiplier: 2 }`
   */
  wait?: WaitOptions;
  /**
   * How long a refused caller is told to wait before it retries, as in the `Retry-After` header.
   * @default '1s'
   */
  retryAfter?: Duration;
  /**
   * What a retry does if the earlier attempt died, perhaps after its effect: `'retry'` runs the work again, and
   * `'reject'` refuses with `IDEMPOTENCY_OUTCOME_UNKNOWN`. It does not apply to work that threw.
   * @default 'reject' for a route, a mutation or a request message that is not `transactional` and does not take its attempt; otherwise 'retry'
   */
  onAbandoned?: 'retry' | 'reject';
  /**
   * What happens if the store fails before the work starts: `'reject'` refuses the call, and `'proceed'` runs it
   * unprotected. Such a call stores no steps, and fails at its first `undo` or `afterCommit`. Even under
   * `'proceed'`, a call is refused if it is a known duplicate, or if the store still answers and is only
   * overloaded.
   * @default 'reject'
   */
  onStoreError?: 'reject' | 'proceed';
  /**
   * The largest result that is kept, in bytes. A larger one still reaches its caller, and retries
   * get `IDEMPOTENCY_RESULT_UNAVAILABLE`.
   * @default 1048576 (1 MiB)
   */
  maxResponseSize?: number;
  /**
   * The largest request body, in bytes, that is buffered for the fingerprint when no parser has
   * read it. A larger one gets a 413.
   * @default 10485760 (10 MiB)
   */
  maxRequestSize?: number;
  /**
   * Changes a result before it is replayed: return the changed copy. On a route it is given a `ReplayedResponse`.
   * The stored record does not change. It may be async. Annotate the parameters that you use.
   *
   * - Return `undefined` to change nothing. If it throws, that call fails, and the key stays done.
   * - On a route, recorded errors come here too, so check the status. The `body` that you return may be text.
   * - Elsewhere it is given the value, or each value of a stream. It is not called for steps or events.
   * - If the first response was never sent, as after a timeout, `body` is the JSON of the handler's value, before
   *   any interceptor. If that value holds a class instance and you change the body, the client gets a 410.
   * - If it signs the caller in, anyone who repeats the key and the body is signed in too. So keep the password in
   *   that body, and the `ttl` short.
   * @default results are replayed unchanged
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
  /**
   * The class of the result, so that a replayed value is an instance of it too. It covers each item of a list,
   * but not the values of steps. The class may be renamed. If you remove the option, the default codec cannot read
   * the results that were stored with it.
   * @default the class, where the library can find it
   */
  type?: Class;
  /**
   * For work that returns its failures: return `true` to record a result. Anything falsy frees the key, so that a
   * retry runs again. The caller still gets the result. It may be async. Annotate its parameter. Routes use
   * `cacheable` instead.
   *
   * - Freeing the key rolls back a transaction that the library opened. If the call has joined your own
   *   transaction, roll that back yourself, or the retry repeats its writes.
   * - It does not apply to steps, so a step that fails must throw. A stream is recorded if every value passes.
   * - If it throws, the call fails and rolls back. With no transaction, the result is still recorded.
   * @default every result is recorded
   */
  recordIf?(result: unknown): boolean | PromiseLike<boolean>;
}

/** Options that pick values out of a call, for the module and for handlers. */
export interface SelectorOptions {
  /**
   * Gives the tenant's id, so that two tenants never share a key, whatever their `scope`. On a handler, `false`
   * turns off the module's function. Return the id, and not the tenant object. If it returns nothing, the key has
   * no tenant, and a warning is logged.
   *
   * Without it, the library compares the tenant ids that it recognises in a call, such as `request.user.orgId`. A
   * request with other ids is refused, and an event with other ids runs as other work. A tenant from this
   * function, or `false`, turns that off. Adding a function changes where keys are stored, and what `deriveKey` gives.
   * Without one, two tenants that send the same key can get the same derived key.
   * @default no tenants
   */
  tenant?: TenantSelector | false;
  /**
   * Who a key belongs to, as a dotted path or a function. With `false`, all callers share their keys. Use an id
   * that lasts, and not a token. If it returns nothing, or a list with a missing member, a request has no scope,
   * and its credentials are compared instead. A message or a method call is refused, and an event may run
   * unprotected.
   *
   * The module's `scope` is given the request on a mutation too. Consumers also use it, and share their keys if it
   * returns nothing, so give each its own if it is written for requests. Service calls do not use it.
   * Unless it is set, a header such as `X-User-Id` is compared too, since `request.user` may be a gateway.
   * @default the `id`, `sub`, `userId` or `_id` of `request.user` for HTTP and GraphQL, otherwise none
   */
  scope?: string | Selector | false;
  /**
   * The data that a retry must repeat, or be refused with `IDEMPOTENCY_KEY_REUSED`. Give a dotted path, a
   * function, `true` for the whole request or payload, or `false` for none of it.
   *
   * - If the path or function gives `undefined`, the call is refused, unless it is a request with no body and no
   *   query. Return `null` if there is nothing to compare.
   * - For a key from the header, the method and the path are always compared.
   * - With `true`, a JSON integer above 2^53 is compared by its digits. If the body is over `maxRequestSize`, or
   *   does not come over HTTP/1, that needs Nest's `rawBody: true`.
   * - A path or a function on the module applies only to routes.
   * @default true for HTTP and GraphQL, otherwise false, but a message whose sender waits for a reply must repeat its payload
   */
  fingerprint?: string | Selector | boolean;
}

/** Options of `@Idempotent()`. */
export interface IdempotentOptions extends PolicyOptions, SelectorOptions, OperationOptions {
  /**
   * Where the key is, as a dotted path such as `'body.id'` or a function. If a request to a route also has the
   * header, the header is used. The key is text, a number or a list of those. One that is made from a missing id,
   * such as `order:undefined`, is refused, or with `required: false` counts as no key.
   * @default the key is read from the header
   */
  key?: string | Selector;
  /**
   * The operation's name, under which its keys are stored. A consumer or a provider's method needs one, unless its
   * store is in memory. Handlers that you give the same name share their keys, and changing the name forgets them.
   * A route's default looks like `POST /orders/:` for `/orders/:id`, with no global prefix. Keys from a route's
   * header are not stored under it.
   * @default a route's method and path, or a mutation's field
   */
  process?: string;
}

/** Options of `IdempotencyService.execute` and `run`. */
export interface ExecuteOptions extends PolicyOptions, OperationOptions {
  /**
   * Required. The operation's name. Two operations that use the same key need different names, or
   * one replays the other's result.
   */
  process: string;
  /**
   * Who the key belongs to, such as a user id. If it is given as `undefined` or empty, the call
   * throws, so that a missing id cannot make two users share their keys.
   * @default false: all callers share their keys
   */
  scope?: unknown;
  /**
   * The data that a retry must repeat, or be refused with `IDEMPOTENCY_KEY_REUSED`.
   * @default nothing is compared
   */
  fingerprint?: unknown;
  /**
   * The tenant's id, or `false` for no tenant.
   * @default what the module's `tenant` function gives
   */
  tenant?: unknown;
}

/**
 * Says which key `inspect`, `resolve`, `forget` and `deriveKey` mean.
 *
 * Without a ref, give the `tenant`, `scope` and `hashKey` that the call had, and its `process` or
 * `from: 'header'`. A `fingerprint` is ignored. A ref is no secret and can be guessed, so in a route that serves
 * one tenant or user, pass that `tenant` or `scope` with it: another's ref is then refused.
 */
export interface LookupOptions extends Omit<ExecuteOptions, 'process'> {
  /**
   * The operation's name, as the handler or the service call has it.
   * @default 'default'
   */
  process?: string;
  /**
   * Where the key came from: `'header'` if a route took it from its header, and `'ref'` if it is a
   * `ref` from `list` or an event.
   * @default a key that is stored under `process`
   */
  from?: 'header' | 'ref';
  /**
   * For a GraphQL mutation's key: the field's name. For a key from the header, its alias if it has one.
   * @default none: the key is not a mutation's
   */
  field?: string;
}

/** Options of `IdempotencyService.list`. A filter that is left out matches every key. */
export interface ListOptions {
  /**
   * Only the keys in this state.
   * @default every state
   */
  state?: KeyState | 'failed';
  /**
   * Only this operation's keys. A key that a route took from its header belongs to none.
   * @default every process
   */
  process?: string;
  /**
   * `'header'` gives only the keys that routes took from their header.
   * @default keys from anywhere
   */
  from?: 'header';
  /**
   * Only this caller's keys, or with `false` those that have no scope. `undefined` is refused.
   * @default every scope
   */
  scope?: unknown;
  /**
   * Only this tenant's keys, or with `false` those that have no tenant. `undefined` is refused.
   * @default every tenant, whatever the module's `tenant` gives
   */
  tenant?: unknown;
}

/** Options of `listFollowUps()`. */
export interface FollowUpListOptions {
  /**
   * Only follow-ups of this name.
   * @default any
   */
  name?: string;
  /**
   * Only the follow-ups in this state:
   * - `waiting`: an undo whose work may yet commit.
   * - `held`: an undo past the point of no return, which waits for you to settle its key.
   * - `due` or `running`: it is about to run, or runs.
   * - `failed`: it has thrown, and will come again.
   * - `overdue`: it fell due over five minutes ago.
   * @default any
   */
  state?: 'waiting' | 'held' | 'due' | 'running' | 'failed' | 'overdue';
}

/** Whose results `IdempotencyService.erase` removes. At least one of the two must be an id. */
export type EraseOptions = Pick<ListOptions, 'scope' | 'tenant'>;

/** Options of `IdempotencyService.resolve`. */
export interface ResolveOptions extends LookupOptions {
  /**
   * For a key from a header that the store does not have: the only route on which it replays, such as
   * `'POST /orders'`. Write the path as it is declared, or as the client sends it.
   * @default none, which is refused for such a key
   */
  route?: string;
}

/** Options of `IdempotencyService.forget`. */
export interface ForgetOptions extends LookupOptions {
  /**
   * Removes the key only if it is in this state. The key is checked and removed in one step. Removing a
   * `'running'` key does not stop its work, which may then happen twice.
   * @default any state
   */
  ifState?: KeyState | 'failed';
  /**
   * Keeps the finished steps, so that the next run skips them. A step that was interrupted runs again.
   * @default false
   */
  keepSteps?: boolean;
}

/** Options of record encryption. */
export interface EncryptionOptions {
  /**
   * Required. Keys of 32 bytes each, as bytes, base64 or hex. The first encrypts new records, and
   * all are tried to decrypt.
   */
  keys: readonly (string | Uint8Array)[];
  /**
   * What to do about unencrypted records. `'write'` still writes them, `'read'` only reads them,
   * and `'refuse'` does neither. To turn encryption on in a live system, deploy the three in that
   * order.
   * @default 'refuse'
   */
  plaintext?: 'write' | 'read' | 'refuse';
}

/**
 * Callbacks for events. If one throws or rejects, the error is logged and no request is affected.
 */
export interface MetricsHooks {
  /**
   * Called when a result is replayed.
   * @default none
   */
  onCacheHit?(event: IdempotencyEvent<'hit'>): unknown;
  /**
   * Called when a call gets its key, so that the work runs.
   * @default none
   */
  onCacheMiss?(event: IdempotencyEvent<'miss'>): unknown;
  /**
   * Called when a response is not recorded, because its status is not `cacheable`.
   * @default none
   */
  onCacheSkip?(event: IdempotencyEvent<'skip'>): unknown;
  /**
   * Called when a duplicate arrives while the first call still runs.
   * @default none
   */
  onLockContention?(event: IdempotencyEvent<'contention'>): unknown;
  /**
   * Called when a store call fails, or a record cannot be written or read.
   * @default none
   */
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
  /**
   * Opens a transaction, calls `work` with it, and commits if `work` resolves. Return its promise.
   *
   * - It may call `work` again, as after a serialization failure. Pipes and guards do not run again, so load what
   *   you change inside the handler.
   * - It is also called once at start-up, to check that the store is in the same database.
   * - With a library that is not known, give `work` an object with `query(sql, parameters)`, or a `SqlFunction`.
   * - A handler that opens a second transaction from the same pool can deadlock that pool under load.
   * - ORMs' built-in logs do not print the stored result, but a query listener or a logger of your own may.
   * @default a transaction of @nestjs-cls/transactional or typeorm-transactional, or else of the store's own driver
   */
  run?(work: (tx: unknown) => Promise<unknown>): PromiseLike<unknown>;
  /**
   * Gives the transaction that the caller is already in, or `undefined`. A protected call joins that transaction.
   * Provider methods and service calls have no `context`.
   *
   * - If the store cannot join that transaction, the call is refused. If the call fails and your code commits
   *   anyway, its writes stay and its key is free.
   * - On PostgreSQL, and on MariaDB with `innodb_snapshot_isolation`, the call fails if the transaction is
   *   REPEATABLE READ or SERIALIZABLE and has run a query before it.
   * - The key is in use until the transaction ends, so on PostgreSQL set `idle_in_transaction_session_timeout`.
   * - The library polls for each call until its transaction ends, so do not make hundreds in one.
   * @default only those of @nestjs-cls/transactional and typeorm-transactional are found
   */
  current?(context?: CallContext): unknown;
}

/** Options of `IdempotencyModule.forRoot()`. */
export interface IdempotencyOptions extends PolicyOptions, SelectorOptions {
  /**
   * Where keys and results are kept.
   * @default a new `MemoryStore`, which protects one process only, and is refused in production
   */
  store?: IdempotencyStore;
  /**
   * Set this to use an ORM's transactions, or to join those that the app opens itself.
   *
   * With @nestjs-cls/transactional or typeorm-transactional, a call writes its result in the transaction that it
   * is in. If it cannot, as on Redis or in a read-only transaction, the result is written after the commit, and a
   * crash in between abandons the key. `transactional: true` makes such a call fail instead.
   *
   * The library does not see a `TransactionHost` of a lazily loaded module, or one that is used while Nest is
   * still making providers. If typeorm-transactional is bundled, it sees only DataSources that are providers. If the
   * result is written after the commit, the library also misses a savepoint that you roll back with SQL or a query
   * runner, and a MySQL deadlock that you catch. The key then stays done.
   * @default the app's transaction library if it is known, or else the store's own driver
   */
  transactions?: TransactionOptions;
  /**
   * Which HTTP routes are protected: those with `@Idempotent()`, or with `'all'` every route that
   * has no `@SkipIdempotency()`.
   * @default 'decorated'
   */
  routes?: 'decorated' | 'all';
  /**
   * The response header that is set to `true` on a replay.
   * @default 'Idempotency-Replayed'
   */
  replayHeader?: string;
  /**
   * The URL of your API's page on idempotency. Refusals give it as their `type`, and in a `Link`
   * header.
   * @default none: `type` is 'about:blank'
   */
  documentationUrl?: string;
  /**
   * How long one store call may take before it counts as failed. Time in the library's own queue does not count,
   * so a burst of calls waits its turn. If that queue keeps growing, new calls wait only this long, and are then
   * refused.
   * @default '2s'
   */
  storeTimeout?: Duration;
  /**
   * How long a message may wait in this process to be tried again, as when the store is down. On RabbitMQ, keep
   * it below the broker's `consumer_timeout`. A new message may overtake those that wait, except on a Kafka
   * partition, in an SQS FIFO group and mostly on a JetStream subject.
   * @default '10m'
   */
  maxHoldTime?: Duration;
  /**
   * How many events that no broker would redeliver may wait in this process at once. Any more run unprotected.
   * @default 10000
   */
  maxHeldMessages?: number;
  /**
   * Turns returned values into bytes for the store, and back. If you change it, the values that are already stored
   * become unreadable, and their retries are refused.
   * @default jsonCodec()
   */
  codec?: Codec;
  /**
   * Encrypts stored results with AES-256-GCM.
   * @default results are not encrypted
   */
  encryption?: EncryptionOptions;
  /**
   * Your own rules for options. They check the module, each handler and each service call.
   * @default []
   */
  validators?: readonly ConfigValidator[];
  /**
   * Callbacks for counting replays, first runs, duplicates and errors.
   * @default none
   */
  metrics?: MetricsHooks;
  /**
   * Called when a store call fails, or a record cannot be written or read. The error is logged
   * either way.
   * @default none
   */
  onError?: (error: Error, event: IdempotencyEvent<'error'>) => unknown;
}

/**
 * Your own rule for options. It fails by returning `false`, a message or an error, or by throwing.
 */
export type ConfigValidator = (
  config: ConfigSnapshot,
) => boolean | string | Error | undefined | void;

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
  readonly undoAfter: number;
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

// No Nest here, since createIdempotency() is this same service. The module makes it injectable.
import type { Observable } from 'rxjs';
import { CallAttempt, type Attempt } from './engine/attempt.js';
import type { Call } from './engine/call.js';
import { runFunction, singleValue, type RunResult } from './engine/operation.js';
import { misuse } from './errors.js';
import type { IdempotencyEvent } from './events/events.js';
import type { FollowUpCall, FollowUpFunction } from './follow-ups/runner.js';
import { buildServiceCall, checkLookupAddress, serviceOrigin } from './service-call.js';
import { isNothing } from './identity/selectors.js';
import { erase, type Erasure } from './admin/erase.js';
import { listFollowUps, type ListedFollowUp } from './admin/follow-up-list.js';
import { findEventKey, listKeys, type ListedKey } from './admin/key-list.js';
import type { Inspection } from './admin/lookup.js';
import { ping } from './admin/ping.js';
import type {
  CallContext,
  EraseOptions,
  ExecuteOptions,
  FollowUpListOptions,
  ForgetOptions,
  IdempotentOptions,
  ListOptions,
  LookupOptions,
  ResolveOptions,
} from './options/options.js';
import { checkOptions, type Settings } from './options/settings.js';
import type { ConfigSnapshot } from './options/snapshot.js';
import type { ProtectedHandler, Runtime } from './runtime.js';
import { mount } from './http/plain-route.js';
import { createPlugin, type IdempotencyPlugin } from './http/platforms/fastify-plugin.js';
import { createMiddleware, type IdempotencyMiddleware } from './http/platforms/middleware.js';
import { encodeResolution, type Resolution } from './http/response/resolution.js';

/**
 * Any non-empty text, a number or a list of those. With `hashKey`, an object too. A key that is made from a
 * missing id, such as `order:undefined` or the all-zero UUID, is refused. So is a number above 2^53, which may
 * have been rounded.
 */
export type IdempotencyKey = string | number | bigint | object;

/** @internal */
export interface ServiceSource {
  readonly runtime: Runtime;
  willReplay(context: CallContext): Promise<boolean>;
}

/**
 * Runs any operation once per key, and shows what the module is doing.
 *
 * The methods that find and settle keys check no permissions. If the store fails, they reject with
 * `IDEMPOTENCY_STORE_UNAVAILABLE`. Under `enabled: false` they find nothing and change nothing.
 */
export class IdempotencyService {
  /**
   * The module's options with their defaults filled in. It is frozen, and durations are in
   * milliseconds.
   *
   * @example
   * ```ts
   * console.log(idempotency.config.ttl); // 86400000
   * console.log(idempotency.config.toString()); // one line for each option
   * ```
   */
  readonly config: ConfigSnapshot;
  /**
   * What happens to each key, from every route, consumer and service call. It completes at shutdown. An error that
   * a subscriber throws is unhandled, as anywhere in RxJS.
   *
   * @example
   * ```ts
   * idempotency.events$.subscribe((event) => {
   *   if (event.type === 'takeover') console.warn(`An attempt at ${event.process} died.`);
   * });
   * ```
   */
  readonly events$: Observable<IdempotencyEvent>;
  private readonly runtime: Runtime;

  /** @internal */
  constructor(private readonly source: ServiceSource) {
    const { runtime } = source;
    this.runtime = runtime;
    this.config = runtime.configuration.snapshot;
    this.events$ = runtime.hub.events.asObservable();
  }

  /**
   * Every route, message handler, mutation and method that is protected, with its options.
   *
   * @example
   * ```ts
   * for (const { name, config } of idempotency.handlers) console.log(name, config.ttl);
   * ```
   */
  get handlers(): ProtectedHandler[] {
    return this.runtime.handlers.map((handler) => ({ ...handler }));
  }

  /**
   * Runs `operation` once for this key and returns its result. Later calls with the key get the
   * same result without running it. If it throws, the key is freed and the next call runs it again.
   *
   * A refused call throws an `IdempotencyError`. A route or a message handler that lets it through answers with that
   * refusal, except an undecorated handler in a hybrid app without `inheritAppConfig`.
   *
   * @example
   * ```ts
   * const shipment = await idempotency.execute(order.id, () => fulfil(order), { process: 'fulfil' });
   * ```
   */
  async execute<T, Tx = unknown>(
    key: IdempotencyKey,
    operation: (attempt: Attempt<Tx>) => T | Promise<T>,
    options: ExecuteOptions,
  ): Promise<T> {
    return (await this.run(key, operation, options)).value;
  }

  /**
   * Like `execute`, and also says whether the value is a replay.
   *
   * @example
   * ```ts
   * const { value, replayed } = await idempotency.run(order.id, () => fulfil(order), {
   *   process: 'fulfil',
   * });
   * ```
   */
  async run<T, Tx = unknown>(
    key: IdempotencyKey,
    operation: (attempt: Attempt<Tx>) => T | Promise<T>,
    options: ExecuteOptions,
  ): Promise<RunResult<T>> {
    if (typeof operation !== 'function') {
      throw misuse(
        'The operation must be a function, such as () => this.fulfil(order). A promise has already started.',
      );
    }
    const settings = this.runtime.configuration.resolveCall('execute', options ?? {});
    if ('fingerprint' in options && isNothing(options.fingerprint)) {
      throw misuse(
        'The fingerprint is undefined, or has only undefined in it, so it compares nothing. Give the data that a retry must repeat, or false.',
      );
    }
    let call: Call | undefined;
    try {
      const made = (call = await buildServiceCall(key, settings, options, this.runtime.log));
      const { value, replayed } = await this.runtime.engine.runOnce(call, {
        name: call.origin.process,
        settings,
        run: (execution) =>
          runFunction(made, execution, () => operation(execution.attempt as Attempt<Tx>)),
      });
      return { value: singleValue(value) as T, replayed };
    } catch (error) {
      this.runtime.hub.refused(error, serviceOrigin(options), call);
      throw error;
    }
  }

  /**
   * Registers a follow-up, for a step's `undo` or for `afterCommit`. It runs at least once, and again
   * until it returns, so it must be safe to repeat. In Nest, `@FollowUp()` does the same.
   *
   * @example
   * ```ts
   * idempotency.followUp('paid', ({ data, key }) => queue.add('paid', data, { jobId: key }));
   * ```
   */
  followUp<Data = unknown>(name: string, run: (call: FollowUpCall<Data>) => unknown): void {
    this.runtime.followUps.register(name, run as FollowUpFunction);
  }

  /**
   * Runs the follow-ups that are due now, and waits for those under way in this instance. Instances do
   * this by themselves, so it is for serverless apps and tests. One that throws comes again later.
   *
   * @example
   * ```ts
   * export const everyMinute = () => idempotency.runFollowUps();
   * ```
   */
  runFollowUps(): Promise<void> {
    return this.runtime.followUps.runDue();
  }

  /**
   * For a guard: whether this very request, from this caller, has a recorded result. After `true` the handler
   * cannot run, so the guard may let the request pass. It works on routes, message handlers and mutations.
   *
   * - Call it after the guards that set the user and the tenant, and never skip those. If a later guard changes
   *   either, the call gets a 422.
   * - It is `false` where it cannot know: the first request still runs, its result was not kept, the store is
   *   down, nothing has parsed the body yet, or the caller has no scope.
   * - It runs your selectors and reads the store. A rate limiter that skips replays by it does not limit them at
   *   all.
   *
   * @example
   * ```ts
   * async canActivate(context: ExecutionContext) {
   *   return (await this.idempotency.willReplay(context)) || this.ownsOrder(context);
   * }
   * ```
   */
  willReplay(context: CallContext): Promise<boolean> {
    return this.source.willReplay(context);
  }

  /**
   * The keys in the store, in no order and without their steps. It reads them a page at a time.
   *
   * It may read the whole store whatever the filter, so call it from a job or an admin route. A key that is added
   * or removed meanwhile may be missed, and Redis may give one twice. A very long key is stored as a hash, and
   * only the filter `state` finds it. Such an entry has no `key`, and may be just a step, so do not settle it
   * automatically.
   *
   * @example
   * ```ts
   * for await (const { ref, key } of idempotency.list({ state: 'abandoned' })) console.log(ref, key);
   * ```
   */
  async *list(options: ListOptions = {}): AsyncIterableIterator<ListedKey> {
    checkOptions('list', options);
    if (this.config.enabled) yield* listKeys(this.runtime, options);
  }

  /**
   * The follow-ups that have yet to succeed, in no order and without their data. It lists those of all tenants.
   *
   * @example
   * ```ts
   * for await (const { name, ref } of idempotency.listFollowUps({ state: 'overdue' })) console.log(name, ref);
   * ```
   */
  async *listFollowUps(options: FollowUpListOptions = {}): AsyncIterableIterator<ListedFollowUp> {
    checkOptions('listFollowUps', options);
    if (this.config.enabled) yield* listFollowUps(this.runtime, options);
  }

  /**
   * What the store knows of a key, or undefined. It changes nothing.
   *
   * @example
   * ```ts
   * const found = await idempotency.inspect('order-789', { process: 'fulfil' });
   * console.log(found?.state, found?.steps);
   * ```
   */
  async inspect(key: IdempotencyKey, options: LookupOptions = {}): Promise<Inspection | undefined> {
    const settings = this.runtime.configuration.resolveCall('lookup', options);
    const call = await this.find(key, settings, options);
    return settings.enabled ? this.runtime.lookup.inspect(call, settings.type) : undefined;
  }

  /**
   * Records the result of a key that is abandoned, failed or absent, and says whether it did. It never touches a
   * running or completed key. An absent key's result replays for any call with that key and scope, or if it is
   * from a header, for any request to its `route`.
   *
   * - `{ value }` is what the handler would have returned, and on a route it passes through your interceptors.
   *   Plain data is sent with all its fields. If you name its class in `type`, the handler must too.
   * - `{ response }` is for routes, and is sent as it is.
   * - The result is kept for `ttl`, or for the time that the key had left if that is longer.
   * - A success cancels the key's undos. A `response` with a status of 400 or more runs them. Work that has
   *   stopped past its point of no return counts as failed.
   * - It takes no part in a transaction. A script must have the app's `encryption` and `codec`.
   * - It returns `false` while the key's transaction is open or one of its steps still runs. It cannot see a
   *   process that is only paused, whose effects outside a transaction may still happen.
   *
   * @example
   * ```ts
   * await idempotency.resolve(ref, { value: receipt }, { from: 'ref' });
   * ```
   */
  async resolve(
    key: IdempotencyKey,
    result: Resolution,
    options: ResolveOptions = {},
  ): Promise<boolean> {
    const settings = this.runtime.configuration.resolveCall('resolve', options);
    checkLookupAddress(key, options);
    const call = await this.find(key, settings, options);
    const record = encodeResolution(result, this.runtime.values, call, settings.type);
    return settings.enabled && this.runtime.settler.resolve(call, record, options);
  }

  /**
   * Removes a key, so that the next call runs again. Its steps go too, unless `keepSteps` is set. False if nothing
   * was removed, as for a key that is undone or has an undo pending.
   *
   * - Without `ifState` it checks nothing, so it can remove the key of a retry that is running. If the key's
   *   transaction may still commit, PostgreSQL and MySQL wait for that. MongoDB does not, so a retry repeats the work.
   * - A key with an undo pending is removed only with `keepSteps`, or past its point of no return, where its undos
   *   are dropped.
   * - A provider that was sent a derived key gets the same one from the next run, and may not act again.
   * - If it rejects, the key may be gone and its steps not. Call it again, without `ifState`, before the client
   *   retries.
   *
   * @example
   * ```ts
   * await idempotency.forget(ref, { from: 'ref', ifState: 'abandoned', keepSteps: true });
   * ```
   */
  async forget(key: IdempotencyKey, options: ForgetOptions = {}): Promise<boolean> {
    const settings = this.runtime.configuration.resolveCall('forget', options);
    if (options.ifState) checkLookupAddress(key, options);
    const call = await this.find(key, settings, options);
    return settings.enabled && this.runtime.settler.forget(call, options);
  }

  /**
   * Removes the results and step values of one caller or tenant. Each finished key stays done, so no retry runs
   * again. It counts what it has erased, and what it has had to leave.
   *
   * - `scope` alone erases that caller in every tenant. Results with no scope can be erased only by their
   *   `tenant`. That matches only keys that were stored under the `tenant` option.
   * - Settle failed and abandoned keys first. A retry that reaches an erased step gets
   *   `IDEMPOTENCY_OUTCOME_UNKNOWN`.
   * - Keys, the names of steps and the hashes of requests stay.
   * - It may read the whole store. If it rejects, call it again.
   *
   * @example
   * ```ts
   * const { erased, running } = await idempotency.erase({ tenant: shop.id, scope: user.id });
   * ```
   */
  async erase(owner: EraseOptions): Promise<Erasure> {
    checkOptions('erase', owner ?? {});
    return erase(this.runtime, owner ?? {});
  }

  /**
   * What `attempt.deriveKey(name)` gives for this key. It reads the store only for an event's key.
   *
   * @example
   * ```ts
   * const charge = await provider.find(await idempotency.deriveKey(ref, 'charge', { from: 'ref' }));
   * ```
   */
  async deriveKey(key: IdempotencyKey, name: string, options: LookupOptions = {}): Promise<string> {
    const settings = this.runtime.configuration.resolveCall('lookup', options);
    checkLookupAddress(key, options);
    const call = await this.find(key, settings, options);
    return new CallAttempt(call).deriveKey(name);
  }

  /**
   * Rejects unless the store takes a write within `storeTimeout`.
   *
   * @example
   * ```ts
   * const isReady = await idempotency.ping().then(() => true, () => false);
   * ```
   */
  async ping(): Promise<void> {
    const settings = this.runtime.configuration.resolveCall('lookup', {});
    if (settings.enabled) await ping(this.runtime.engine, settings);
  }

  /**
   * Middleware that protects routes of Express or node:http. Put it after the body parser and the
   * sign-in. The attempt is at `request.idempotency`. {@link IdempotencyMiddleware} has its limits.
   *
   * @example
   * ```ts
   * app.post('/orders', express.json(), signIn, idempotency.middleware({ required: true }), createOrder);
   * ```
   */
  middleware(options: IdempotentOptions = {}): IdempotencyMiddleware {
    const logError = (message: string): void => this.runtime.log.error('middleware', message);
    return createMiddleware(mount(this.runtime, 'middleware', options).protect, logError);
  }

  /**
   * A plugin that protects the routes of the Fastify instance that registers it. Await `register()`
   * before you declare them. {@link IdempotencyPlugin} has its limits.
   *
   * @example
   * ```ts
   * await fastify.register(idempotency.fastify({ required: true }));
   * fastify.post('/orders', createOrder);
   * ```
   */
  fastify(options: IdempotentOptions = {}): IdempotencyPlugin {
    return createPlugin(mount(this.runtime, 'fastify', options));
  }

  private async find(
    key: IdempotencyKey,
    settings: Settings,
    options: LookupOptions,
  ): Promise<Call> {
    const call = await buildServiceCall(key, settings, options, this.runtime.log);
    return options.from ? call : findEventKey(this.runtime, call);
  }
}

// No Nest here, since createIdempotency() is this same service. The module makes it injectable.
import type { Observable } from 'rxjs';
import type { Attempt } from './core/engine/attempt.js';
import type { Call } from './core/engine/call.js';
import type { Inspection } from './core/engine/lookup.js';
import type { RunResult } from './core/engine/work.js';
import { misuse } from './core/errors.js';
import type { IdempotencyEvent } from './core/events/events.js';
import { serviceCall } from './core/identity/service-call.js';
import { CallSettings } from './core/options/call-settings.js';
import { isPromise, type MaybeAsync } from './core/maybe-async.js';
import type {
  CallContext,
  ExecuteOptions,
  IdempotentOptions,
  LookupOptions,
} from './core/options/options.js';
import type { Settings } from './core/options/settings.js';
import type { ConfigSnapshot } from './core/options/snapshot.js';
import type { ProtectedHandler, Runtime } from './core/runtime.js';
import { refuseCall } from './core/strict.js';
import { mount } from './http/mount.js';
import { pluginOf, type IdempotencyPlugin } from './http/platforms/fastify-plugin.js';
import { middlewareOf, type IdempotencyMiddleware } from './http/platforms/middleware.js';

/** Any non-empty text or a number. With `hashKey`, an object too. */
export type IdempotencyKey = string | number | bigint | object;

/** @internal */
export interface ServiceSource {
  readonly runtime: Runtime;
  willReplay(context: CallContext): Promise<boolean>;
}

/** Runs any operation once per key, and shows what the module is doing. */
export class IdempotencyService {
  /** The module's options, frozen, with durations in milliseconds. */
  readonly config: ConfigSnapshot;
  /** What happens to each key, from every entry point. It completes at shutdown. */
  readonly events$: Observable<IdempotencyEvent>;
  private readonly runtime: Runtime;
  private readonly settings: CallSettings;

  /** @internal */
  constructor(private readonly source: ServiceSource) {
    const { runtime } = source;
    this.runtime = runtime;
    this.config = runtime.configuration.snapshot;
    this.events$ = runtime.hub.events.asObservable();
    this.settings = new CallSettings(runtime.configuration);
  }

  /** Every route, message handler, mutation and method that is protected. */
  get handlers(): ProtectedHandler[] {
    return this.runtime.handlers.map((handler) => ({ ...handler }));
  }

  /** Runs `operation` once per key and gives its result, then and on every later call. An error frees the key. */
  async execute<T, Tx = unknown>(
    key: IdempotencyKey,
    operation: (attempt: Attempt<Tx>) => T | Promise<T>,
    options?: ExecuteOptions,
  ): Promise<T> {
    return (await this.run(key, operation, options)).value;
  }

  /** Like `execute`, and also says whether the value is a replay. */
  async run<T, Tx = unknown>(
    key: IdempotencyKey,
    operation: (attempt: Attempt<Tx>) => T | Promise<T>,
    options: ExecuteOptions = {},
  ): Promise<RunResult<T>> {
    if (typeof operation !== 'function') {
      throw misuse(
        'The operation must be a function, such as () => this.fulfil(order). A promise has already started.',
      );
    }
    const settings = this.settings.resolve('execute', options);
    const pending = this.callOf(key, settings, options);
    const call = isPromise(pending) ? await pending : pending;
    return this.runtime.executor.execute(
      call,
      (attempt) => operation(attempt as Attempt<Tx>),
      settings,
      call.origin.process,
    );
  }

  /**
   * For a guard: whether this very request, from this caller, has a recorded result. After `true` the
   * handler cannot run, so the guard may let the request pass. It is `false` where it cannot know.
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

  /** What the store knows of a key, or undefined. It changes nothing. */
  async inspect(key: IdempotencyKey, options: LookupOptions = {}): Promise<Inspection | undefined> {
    const settings = this.settings.resolve('lookup', options);
    const call = await this.callOf(key, settings, options);
    return settings.enabled ? this.runtime.lookup.inspect(call, settings.type) : undefined;
  }

  /** Removes a key and its steps, so that the next call runs again. False if there was nothing to remove. */
  async forget(key: IdempotencyKey, options: LookupOptions = {}): Promise<boolean> {
    const settings = this.settings.resolve('lookup', options);
    const call = await this.callOf(key, settings, options);
    return settings.enabled && this.runtime.lookup.forget(call);
  }

  /** Middleware that protects routes of Express or node:http. The attempt is at `request.idempotency`. */
  middleware(options: IdempotentOptions = {}): IdempotencyMiddleware {
    const logError = (message: string): void => this.runtime.log.error('middleware', message);
    return middlewareOf(mount(this.runtime, 'middleware', options), logError);
  }

  /** A plugin that protects the routes of the Fastify instance that registers it. */
  fastify(options: IdempotentOptions = {}): IdempotencyPlugin {
    const protect = mount(this.runtime, 'fastify', options);
    const { configuration, log } = this.runtime;
    return pluginOf(protect, configuration.isStrict([options]) ? refuseCall : log.warnOnce);
  }

  private callOf(
    key: IdempotencyKey,
    settings: Settings,
    options: LookupOptions,
  ): MaybeAsync<Call> {
    return serviceCall(key, settings, options, this.runtime.log.warnOnce);
  }
}

import type { IdempotencyStore } from './engine/store.js';
import type { IdempotencyLogger } from './events/quiet-log.js';
import { IdempotencyConfigError } from './options/config.error.js';
import type { IdempotencyOptions } from './options/options.js';
import { checkOptions } from './options/settings.js';
import { Runtime } from './runtime.js';
import { IdempotencyService } from './idempotency.service.js';
import { MemoryStore } from './stores/memory.store.js';

/** Options of `createIdempotency()`: the module's, and where to log. */
export interface CreateIdempotencyOptions extends IdempotencyOptions {
  /**
   * Where the library logs.
   * @default the console, for warnings and errors only
   */
  logger?: IdempotencyLogger;
}

/** What `createIdempotency()` gives. */
export interface Idempotency extends IdempotencyService {
  /**
   * Waits for running calls to store their results, and then refuses new ones. A hung call is given
   * 10 seconds. The store's client stays open, so close it afterwards.
   *
   * @example
   * ```ts
   * await idempotency.close();
   * await redis.quit();
   * ```
   */
  close(): Promise<void>;
}

const CONSOLE: IdempotencyLogger = {
  warn: (message) => console.warn(`[idempotency] ${message}`),
  error: (message) => console.error(`[idempotency] ${message}`),
};

/**
 * The library without Nest. Where Nest would pass an `ExecutionContext`, your functions get a
 * `CallContext`, so one function works in both kinds of app, and both can share a store.
 *
 * There is no boot to stop, so if the store could let work run twice, each call is refused instead.
 * To give `request.idempotency` a type, add `idempotency: Attempt` to the interface `Request` of
 * 'express-serve-static-core', or to `FastifyRequest`.
 *
 * @example
 * ```ts
 * const idempotency = createIdempotency({ store });
 * app.use(express.json(), idempotency.middleware({ ttl: '1h' }));
 * ```
 */
export function createIdempotency(options: CreateIdempotencyOptions = {}): Idempotency {
  checkOptions('standalone', options);
  if (options.routes === 'all') {
    const fix = 'It has no effect without Nest. Mount middleware() on the whole app instead.';
    throw new IdempotencyConfigError('INVALID_OPTION', { option: 'routes', value: 'all', fix });
  }
  const runtime = new Runtime(options, storeOf(options), options.logger ?? CONSOLE);
  void runtime.start();
  const willReplay = (): Promise<boolean> => {
    runtime.log.warnOnce(
      'willReplay() is for the guards of a Nest handler, and is always false without Nest. Put the middleware before whatever a replay should skip.',
    );
    return Promise.resolve(false);
  };
  const service = new IdempotencyService({ runtime, willReplay });
  return Object.assign(service, { close: () => runtime.drain().then(() => runtime.close()) });
}

export function storeOf({ store }: IdempotencyOptions): IdempotencyStore {
  return store ?? new MemoryStore();
}

import { Inject, Injectable } from '@nestjs/common';
import type { Observable } from 'rxjs';
import { CallSettings } from './core/options/call-settings.js';
import type { ExecuteOptions, LookupOptions } from './core/options/options.js';
import type { Settings } from './core/options/settings.js';
import type { ConfigSnapshot } from './core/options/snapshot.js';
import { CallAttempt, type Attempt } from './core/engine/attempt.js';
import type { Call, Origin } from './core/engine/call.js';
import { misuse } from './core/errors.js';
import type { IdempotencyEvent } from './core/events/events.js';
import type { Executor, Inspection, RunResult } from './core/engine/executor.js';
import { doubtsOf, fingerprintOf, type Doubts } from './core/identity/fingerprint.js';
import { HEADER_PROCESS, keyText, scopeText, storeKeyOf, subKeyOf } from './core/identity/keys.js';
import { HandlerRegistry } from './nest/discovery/registry.js';

/** Any non-empty text or a number. With `hashKey`, an object too. */
export type IdempotencyKey = string | number | bigint | object;

/** A protected handler and the options in effect on it. */
export interface ProtectedHandler extends Origin {
  /** `Class.method` */
  readonly name: string;
  readonly config: ConfigSnapshot;
}

/** Runs any operation once per key, and shows what the module is doing. */
@Injectable()
export class IdempotencyService {
  /** The module's options, frozen, with durations in milliseconds. */
  readonly config: ConfigSnapshot;
  /** What happens to each key, from every entry point. It completes at shutdown. */
  readonly events$: Observable<IdempotencyEvent>;
  private readonly executor: Executor;
  private readonly settings: CallSettings;
  private readonly warn = (message: string): void => this.registry.runtime.log.warnOnce(message);

  /** @internal */
  constructor(@Inject(HandlerRegistry) private readonly registry: HandlerRegistry) {
    const { configuration, hub, executor } = registry.runtime;
    this.config = configuration.snapshot;
    this.events$ = hub.events.asObservable();
    this.executor = executor;
    this.settings = new CallSettings(configuration, this.warn);
  }

  /** Every route, message handler, mutation and method that is protected. */
  get handlers(): ProtectedHandler[] {
    return this.registry.handlers.map(({ name, origin, snapshot }) => ({
      name,
      ...origin,
      config: snapshot,
    }));
  }

  /** Runs `operation` once per key and gives its result, then and on every later call. An error frees the key. */
  async execute<T>(
    key: IdempotencyKey,
    operation: (attempt: Attempt) => T | Promise<T>,
    options?: ExecuteOptions,
  ): Promise<T> {
    return (await this.run(key, operation, options)).value;
  }

  /** Like `execute`, and also says whether the value is a replay. */
  async run<T>(
    key: IdempotencyKey,
    operation: (attempt: Attempt) => T | Promise<T>,
    options: ExecuteOptions = {},
  ): Promise<RunResult<T>> {
    if (typeof operation !== 'function') {
      throw misuse(
        'The operation must be a function, such as () => this.fulfil(order). A promise has already started.',
      );
    }
    const settings = this.settings.resolve('execute', options);
    const call = callOf(key, settings, options, this.warn);
    if (!settings.enabled) {
      return { value: await operation(new CallAttempt(call)), replayed: false };
    }
    return this.executor.execute(call, operation, settings);
  }

  /** What the store knows of a key, or undefined. It changes nothing. */
  async inspect(key: IdempotencyKey, options: LookupOptions = {}): Promise<Inspection | undefined> {
    const settings = this.settings.resolve('lookup', options);
    const call = callOf(key, settings, options, this.warn);
    return settings.enabled ? this.executor.inspect(call, settings.type) : undefined;
  }

  /** Removes a key and its steps, so that the next call runs again. False if there was nothing to remove. */
  async forget(key: IdempotencyKey, options: LookupOptions = {}): Promise<boolean> {
    const settings = this.settings.resolve('lookup', options);
    const call = callOf(key, settings, options, this.warn);
    return settings.enabled && this.executor.forget(call);
  }
}

function callOf(
  given: unknown,
  settings: Settings,
  options: LookupOptions,
  warn: (message: string) => void,
): Call {
  const { process = 'default', from, field } = options;
  const doubts = doubtsOf(process, warn);
  const key = keyText(given, settings, doubts);
  const storeKey = storeKeyOf(
    scopeOf(options, doubts),
    from === 'header' ? HEADER_PROCESS : process,
    key,
  );
  return {
    key,
    storeKey: field === undefined ? storeKey : subKeyOf(storeKey, 'field', field),
    fingerprint: fingerprintOfData(options, doubts),
    policy: settings,
    origin: { source: 'service', process },
  };
}

function fingerprintOfData({ fingerprint }: LookupOptions, doubts: Doubts): string {
  if (fingerprint === true) {
    throw misuse(
      'fingerprint: true compares nothing in a service call. Give the data itself, such as the order.',
    );
  }
  return fingerprint === undefined || fingerprint === false
    ? ''
    : fingerprintOf([fingerprint], doubts);
}

function scopeOf(options: LookupOptions, doubts: Doubts): string | undefined {
  // `scope: user.id` for a user with no id must not fall into the shared namespace.
  if (!('scope' in options) || options.scope === false) return undefined;
  const scope = scopeText(options.scope, doubts);
  if (scope === undefined) {
    throw misuse('The scope names nobody. Give an id, or false for the shared namespace.');
  }
  return scope;
}

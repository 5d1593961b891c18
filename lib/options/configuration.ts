import type { Origin } from '../engine/call.js';
import { isTransactional, storeNameOf, type IdempotencyStore } from '../engine/store.js';
import { IdempotencyConfigError } from './config.error.js';
import type { OptionTarget } from './option-table.js';
import type { IdempotencyOptions, IdempotentOptions, LookupOptions } from './options.js';
import {
  checkOptions,
  merge,
  refuseIdleOptions,
  resolveModuleSettings,
  resolveSettings,
  type ModuleSettings,
  type Settings,
} from './settings.js';
import { takeSnapshot, type ConfigSnapshot } from './snapshot.js';
import { enforce } from './validators.js';

export interface Resolved {
  readonly settings: Settings;
  /** The options that the app wrote, merged, and with no defaults. */
  readonly given: IdempotentOptions;
  readonly snapshot: ConfigSnapshot;
}

/** The handler that options are resolved for. */
export interface Subject extends Omit<OptionTarget, 'source'> {
  readonly name?: string;
  readonly defaultProcess?: string;
  /** Its work can reach its attempt without asking for it, as behind the middleware. */
  readonly isGivenAttempt?: boolean;
}

/** The module's options, and what they become under a handler's or a call's own. */
export class Configuration {
  readonly replayHeader: string;
  readonly storeTimeout: number;
  readonly holdLimits: { readonly time: number; readonly messages: number };
  readonly snapshot: ConfigSnapshot;
  private readonly module: ModuleSettings;
  private readonly inherited: InheritedOptions;

  constructor(
    readonly options: IdempotencyOptions,
    private readonly store: IdempotencyStore,
  ) {
    this.module = resolveModuleSettings(options);
    this.inherited = inheritedOptions(options);
    this.replayHeader = this.module.replayHeader;
    this.storeTimeout = this.module.storeTimeout;
    this.holdLimits = { time: this.module.maxHoldTime, messages: this.module.maxHeldMessages };
    this.snapshot = this.resolve('http', [], { hasWaitingSender: true }).snapshot;
  }

  /** Lays a handler's checked options over the module's, and runs the app's validators on the result. */
  resolve(source: Origin['source'], layers: IdempotentOptions[], subject: Subject = {}): Resolved {
    const all = [source === 'http' ? this.inherited.onRoutes : this.inherited.elsewhere, ...layers];
    const settings = resolveSettings(source, all, subject);
    this.checkStore(settings, subject.name);
    const snapshot = takeSnapshot(this.store, this.module, settings, subject);
    enforce(this.module.validators, snapshot);
    return { settings, given: merge(all), snapshot };
  }

  /** The same for a call of a service method, whose options have not been checked yet. */
  resolveCall(
    level: 'execute' | 'lookup' | 'resolve' | 'forget',
    options: LookupOptions,
  ): Settings {
    checkOptions(level, options);
    // The hooks are read by name, since they may be methods of a class.
    const { process = 'default', recordIf, onReplay } = options;
    const own = merge([options, { process, recordIf, onReplay }]) as IdempotentOptions;
    // The call's tenant, scope and fingerprint are values, so they must not be taken for selectors.
    Object.assign(own, { tenant: undefined, scope: false, fingerprint: false });
    const settings = resolveSettings('service', [this.inherited.elsewhere, own]);
    this.checkStore(settings);
    const { validators } = this.module;
    if (validators.length > 0) enforce(validators, takeSnapshot(this.store, this.module, settings));

    // A lookup is often given the options of the call that it looks for, so they may be idle there.
    if (level === 'execute') {
      if (options.process === undefined) throw missingProcess();
      refuseIdleOptions(options, `a service call of ${process}`, [{ source: 'service', settings }]);
    }
    return settings;
  }

  /** Throws if the store cannot do what the settings ask for. */
  private checkStore({ enabled, transactional }: Settings, handler?: string): void {
    const { store, options } = this;
    // A disabled handler writes no record, so it needs only a way to open the transaction.
    if (transactional && !isTransactional(store) && (enabled || !options.transactions?.run)) {
      const fix = `${storeNameOf(store)} cannot join a transaction. Use a store in your database, such as PostgresStore.`;
      const fault = { option: 'transactional', value: true, handler, fix };
      throw new IdempotencyConfigError('INVALID_OPTION', fault);
    }
    const isDefault = !options.store && storeNameOf(store) === 'MemoryStore';
    if (enabled && isDefault && process.env.NODE_ENV === 'production') {
      const fix =
        'The default MemoryStore forgets its keys on a restart, and other instances do not see them. ' +
        'In production, set store to a RedisStore or a PostgresStore. Write store: new MemoryStore() if this is intended.';
      throw new IdempotencyConfigError('INVALID_OPTION', {
        option: 'store',
        value: undefined,
        fix,
      });
    }
  }
}

/** The module's options, without those that would be wrong on a handler or a call. */
interface InheritedOptions {
  readonly onRoutes: IdempotentOptions;
  readonly elsewhere: IdempotentOptions;
}

function inheritedOptions(options: IdempotencyOptions): InheritedOptions {
  // On a call, `false` says that its effect is outside the database. A module cannot know that of all calls.
  const onRoutes = { ...options, transactional: options.transactional || undefined };
  // The module's selector reads a request. In a message it would find nothing, so all would look the same.
  const fingerprint = typeof options.fingerprint === 'boolean' ? options.fingerprint : undefined;
  return { onRoutes, elsewhere: { ...onRoutes, fingerprint } };
}

function missingProcess(): IdempotencyConfigError {
  const fix =
    "Two operations with no name would replay each other's results. Write one, such as process: 'refund'. " +
    "If the store already has this call's keys, keep them with process: 'default'.";
  return new IdempotencyConfigError('INVALID_OPTION', { option: 'process', value: undefined, fix });
}

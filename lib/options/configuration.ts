import type { Origin } from '../engine/call.js';
import type { HoldLimits } from '../engine/holds.js';
import {
  isTransactional,
  storeNameOf,
  type IdempotencyStore,
  type StoreInfo,
} from '../engine/store.js';
import { IdempotencyConfigError } from './config.error.js';
import { toMilliseconds } from './duration.js';
import type { IdempotencyOptions, IdempotentOptions, Selector } from './options.js';
import {
  isCacheableByDefault,
  merge,
  resolveSettings,
  type Settings,
  type Traits,
} from './settings.js';
import { snapshotOf, type ConfigSnapshot } from './snapshot.js';
import { enforce } from './validators.js';

export const METRICS_HOOKS = {
  hit: 'onCacheHit',
  miss: 'onCacheMiss',
  skip: 'onCacheSkip',
  contention: 'onLockContention',
  error: 'onError',
} as const;

export interface Resolved {
  readonly settings: Settings;
  readonly given: IdempotentOptions;
  readonly snapshot: ConfigSnapshot;
}

/** The handler that options are resolved for. */
export interface Subject extends Traits {
  readonly name?: string;
  readonly defaultProcess?: string;
}

/** The module's options, and what they become under a handler's or a call's own. */
export class Configuration {
  readonly replayHeader: string;
  readonly storeTimeout: number;
  readonly holdLimits: HoldLimits;
  readonly snapshot: ConfigSnapshot;

  constructor(
    readonly options: IdempotencyOptions,
    private readonly store: IdempotencyStore,
  ) {
    this.replayHeader = options.replayHeader ?? 'Idempotency-Replayed';
    this.storeTimeout = toMilliseconds(options.storeTimeout ?? '2s');
    this.holdLimits = {
      time: toMilliseconds(options.maxHoldTime ?? '10m'),
      messages: options.maxHeldMessages ?? 10_000,
    };
    this.snapshot = this.resolve('http', [], { hasWaitingSender: true }).snapshot;
  }

  /** Lays checked options over the module's, and runs the app's validators on the result. */
  resolve(source: Origin['source'], layers: IdempotentOptions[], subject: Subject = {}): Resolved {
    // What it picks from a request, it would not find elsewhere, and all calls would look the same.
    const picksFromRequest = source !== 'http' && typeof this.options.fingerprint !== 'boolean';
    const base = {
      ...this.options,
      ...(picksFromRequest && { fingerprint: undefined }),
      // On a call, `false` says that its effect is outside the database. A module cannot know that of all calls.
      transactional: this.options.transactional || undefined,
    };
    const settings = resolveSettings(source, [base, ...layers], subject);
    if (settings.transactional) this.checkTransactional(settings, subject.name);
    if (settings.enabled) this.checkDefaultStore();
    const snapshot = this.describe(settings, subject);
    enforce(this.options.validators ?? [], snapshot);
    return { settings, given: merge([base, ...layers]), snapshot };
  }

  private checkDefaultStore(): void {
    const isDefault = !this.options.store && storeNameOf(this.store) === 'MemoryStore';
    if (!isDefault || process.env.NODE_ENV !== 'production') return;
    const fix =
      'The default MemoryStore forgets its keys on a restart, and other instances do not see them. ' +
      'In production, write a RedisStore or a PostgresStore, or store: new MemoryStore() if this is intended.';
    throw new IdempotencyConfigError('INVALID_OPTION', { option: 'store', value: undefined, fix });
  }

  private checkTransactional({ enabled }: Settings, handler?: string): void {
    const { store } = this;
    // A disabled handler writes no record, so it needs only a way to open the transaction.
    if (isTransactional(store) || (!enabled && this.options.transactions?.run)) return;
    const fix = `${storeNameOf(store)} cannot join a transaction. Use a store in your database, such as PostgresStore.`;
    throw new IdempotencyConfigError('INVALID_OPTION', {
      option: 'transactional',
      value: true,
      handler,
      fix,
    });
  }

  private describe(settings: Settings, { name: handler, defaultProcess }: Subject): ConfigSnapshot {
    const { routes = 'decorated', codec, encryption, metrics, onError, validators } = this.options;
    const { transactions } = this.options;
    const { wait } = settings;
    return snapshotOf({
      handler,
      store: infoOf(this.store),
      routes,
      ...settings,
      transactional: settings.transactional ?? false,
      transactions: (['run', 'current'] as const).filter(
        (name) => transactions?.[name] !== undefined,
      ),
      key: label(settings.key),
      process: settings.process ?? defaultProcess,
      tenant: settings.tenant && 'function',
      scope: label(settings.scope ?? 'default'),
      fingerprint: label(settings.fingerprint),
      cacheable: settings.cacheable === isCacheableByDefault ? 'default' : 'function',
      recordIf: settings.recordIf && 'function',
      onReplay: settings.onReplay && 'function',
      wait: { ...wait, retries: Number.isFinite(wait.retries) ? wait.retries : undefined },
      type: settings.type?.name,
      replayHeader: this.replayHeader,
      documentationUrl: this.options.documentationUrl,
      storeTimeout: this.storeTimeout,
      maxHoldTime: this.holdLimits.time,
      maxHeldMessages: this.holdLimits.messages,
      codec: codec ? (codec.name ?? 'custom') : 'json',
      encryption: encryption
        ? { keys: encryption.keys.length, plaintext: encryption.plaintext ?? 'refuse' }
        : false,
      hooks: [
        ...Object.values(METRICS_HOOKS)
          .filter((name) => metrics?.[name] !== undefined)
          .map((name) => `metrics.${name}`),
        ...(onError ? ['onError'] : []),
      ],
      validators: validators?.length ?? 0,
    });
  }
}

function label<T>(option: T | Selector): T | 'function' {
  return typeof option === 'function' ? 'function' : option;
}

/** A store that says nothing of itself is taken to keep the contract across processes. */
function infoOf(store: IdempotencyStore): StoreInfo {
  const { shared = true, atomic = true, prefix } = store.info ?? {};
  return { type: storeNameOf(store), shared, atomic, prefix };
}

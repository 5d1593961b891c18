import type { Origin } from '../engine/call.js';
import type { HoldLimits } from '../engine/holds.js';
import {
  isTransactional,
  storeNameOf,
  type IdempotencyStore,
  type StoreInfo,
} from '../engine/store.js';
import { refuseOptions, type WarnOrRefuse } from '../strict.js';
import { IdempotencyConfigError } from './config.error.js';
import { durationInWords, toMilliseconds } from './duration.js';
import { looksMinified } from './minified.js';
import type { IdempotencyOptions, IdempotentOptions, Selector } from './options.js';
import { isCacheableByDefault, merge, resolveSettings, type Settings } from './settings.js';
import { snapshotOf, type ConfigSnapshot } from './snapshot.js';
import { enforce } from './validators.js';

export const METRICS_HOOKS = {
  hit: 'onCacheHit',
  miss: 'onCacheMiss',
  skip: 'onCacheSkip',
  contention: 'onLockContention',
  error: 'onError',
} as const;

/** Below this, a `ttl` was probably meant as seconds. */
const SUSPICIOUS_TTL = 1_000_000;

type Strictness = Pick<IdempotentOptions, 'strict' | 'enabled'>;

export interface Resolved {
  readonly settings: Settings;
  readonly snapshot: ConfigSnapshot;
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
    private readonly warn: (message: string) => void,
  ) {
    this.replayHeader = options.replayHeader ?? 'Idempotency-Replayed';
    this.storeTimeout = toMilliseconds(options.storeTimeout ?? '2s');
    this.holdLimits = {
      time: toMilliseconds(options.maxHoldTime ?? '10m'),
      messages: options.maxHeldMessages ?? 10_000,
    };
    this.snapshot = this.resolve('http', []).snapshot;
  }

  /** Lays checked options over the module's, and runs the app's validators on the result. */
  resolve(source: Origin['source'], layers: IdempotentOptions[], handler?: string): Resolved {
    // What it picks from a request, it would not find elsewhere, and all calls would look the same.
    const picksFromRequest = source !== 'http' && typeof this.options.fingerprint !== 'boolean';
    const base = picksFromRequest ? { ...this.options, fingerprint: undefined } : this.options;
    const settings = resolveSettings(source, [base, ...layers]);
    if (settings.transactional) this.checkTransactional(settings, handler);
    const snapshot = this.describe(settings, handler);
    enforce(this.options.validators ?? [], snapshot);

    const warnOrRefuse = this.warnOrRefuse(layers, handler);
    if (this.isStrict(layers)) this.storeWarnings().forEach(warnOrRefuse);
    for (const { ttl } of layers.length > 0 ? layers : [this.options]) {
      if (typeof ttl !== 'number' || ttl >= SUSPICIOUS_TTL) continue;
      warnOrRefuse(
        `ttl: ${ttl}${handler ? ` on ${handler}` : ''} is read as milliseconds, which is ` +
          `${durationInWords(Math.round(ttl))}. Write '${ttl}s' for seconds, or '${ttl}ms' to confirm.`,
      );
    }
    return { settings, snapshot };
  }

  /** Where nothing is protected, nothing is refused. */
  isStrict(layers: readonly Strictness[] = []): boolean {
    const { strict = false, enabled = true } = merge<Strictness>([this.options, ...layers]);
    return strict && enabled;
  }

  /** For what is known at boot of the module, or of a handler with these options. */
  warnOrRefuse(layers: readonly Strictness[] = [], handler?: string): WarnOrRefuse {
    return this.isStrict(layers) ? (warning) => refuseOptions(warning, handler) : this.warn;
  }

  /** How the store and the codec may lose records. */
  storeWarnings(): string[] {
    const { store, codec } = this.options;
    const warnings = (codec?.classes ?? [])
      .filter(({ name }) => looksMinified(name))
      .map(
        ({ name }) =>
          `The codec stores the class ${name} under that name, which looks minified. After the next ` +
          'build it may name another class. Have the minifier keep class names.',
      );
    const isDefaultStore = !store && storeNameOf(this.store) === 'MemoryStore';
    if (isDefaultStore && process.env.NODE_ENV === 'production') {
      warnings.unshift(
        'The default MemoryStore forgets its keys on a restart, and other instances do not see them. ' +
          'Set store to a RedisStore or a PostgresStore, or to new MemoryStore() if this is intended.',
      );
    }
    return warnings;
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

  private describe(settings: Settings, handler?: string): ConfigSnapshot {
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
      process: settings.process ?? handler,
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

import type {
  BeforeApplicationShutdown,
  OnApplicationBootstrap,
  OnApplicationShutdown,
} from '@nestjs/common';
import { CodecValues } from './codecs/codec-values.js';
import { Encryption } from './codecs/encryption.js';
import { jsonCodec } from './codecs/json.codec.js';
import { Configuration } from './options/configuration.js';
import { durationInWords } from './options/duration.js';
import { encryptionKey } from './options/encryption-key.js';
import { looksMinified } from './options/minified.js';
import type { EncryptionOptions, IdempotencyOptions } from './options/options.js';
import { Engine } from './engine/engine.js';
import { Executor } from './engine/executor.js';
import type { IdempotencyStore } from './engine/store.js';
import { StoreGateway } from './engine/store-gateway.js';
import { MemoryStore } from '../stores/memory.store.js';
import { EventHub } from './events/event-hub.js';
import { QuietLog } from './events/quiet-log.js';

/** How long shutdown waits, in all, for running attempts to store their results. */
const SHUTDOWN_GRACE = 10_000;

/** One app's engine, put together from its options and tied to its life cycle. */
export class Runtime
  implements OnApplicationBootstrap, BeforeApplicationShutdown, OnApplicationShutdown
{
  readonly log = new QuietLog();
  readonly configuration: Configuration;
  readonly hub: EventHub;
  readonly executor: Executor;
  private graceLeft = SHUTDOWN_GRACE;

  constructor(
    private readonly options: IdempotencyOptions,
    private readonly store: IdempotencyStore,
  ) {
    this.configuration = new Configuration(options, store, (message) => this.log.warnOnce(message));
    this.hub = new EventHub(this.log, options);
    const envelope = options.encryption && encryptionOf(options.encryption);
    const gateway = new StoreGateway(store, this.configuration.storeTimeout, this.hub, envelope);
    this.executor = new Executor(
      new Engine(gateway),
      new CodecValues(options.codec ?? jsonCodec(), this.hub),
    );
  }

  onApplicationBootstrap(): void {
    const { enabled, store, ttl } = this.configuration.snapshot;
    if (!enabled) return this.log.info('Disabled: everything runs, and the store is not used.');

    const prefix = store.prefix === undefined ? '' : ` under ${JSON.stringify(store.prefix)}`;
    const reach = store.shared && store.atomic ? '' : ' It is safe within one process only.';
    this.log.info(
      `Results are kept in ${store.type}${prefix} for ${durationInWords(ttl)}.${reach}`,
    );

    if (
      !this.options.store &&
      this.store instanceof MemoryStore &&
      process.env.NODE_ENV === 'production'
    ) {
      this.log.warnOnce(
        'The default MemoryStore forgets its keys on a restart, and other instances do not see them. ' +
          'Set store to a RedisStore or a PostgresStore, or to new MemoryStore() if this is intended.',
      );
    }
    for (const { name } of this.options.codec?.classes ?? []) {
      if (!looksMinified(name)) continue;
      this.log.warnOnce(
        `The codec stores the class ${name} under that name, which looks minified. After the next ` +
          'build it may name another class. Have the minifier keep class names.',
      );
    }
    // Not awaited: a store that is down must not hold up the boot.
    this.store.check?.().then(
      (warnings) => warnings.forEach((warning) => this.log.warnOnce(warning)),
      () => undefined,
    );
  }

  /** Apps close their clients in the next phase, so the results are stored in this one. */
  async beforeApplicationShutdown(): Promise<void> {
    const startedAt = performance.now();
    await this.executor.engine.drain(this.graceLeft);
    this.graceLeft = Math.max(0, this.graceLeft - (performance.now() - startedAt));
  }

  async onApplicationShutdown(): Promise<void> {
    await this.executor.engine.close(this.graceLeft);
    await this.store.onShutdown?.();
    this.hub.events.complete();
  }
}

function encryptionOf({ keys, plaintext = 'refuse' }: EncryptionOptions): Encryption {
  return new Encryption(keys.map(encryptionKey) as [Buffer, ...Buffer[]], plaintext);
}

import { CodecValues } from './codecs/codec-values.js';
import { Encryption } from './codecs/encryption.js';
import { jsonCodec } from './codecs/json.codec.js';
import type { Origin } from './engine/call.js';
import { Engine } from './engine/engine.js';
import { Executor } from './engine/executor.js';
import { Holds } from './engine/holds.js';
import { Shutdown } from './engine/shutdown.js';
import type { IdempotencyStore, StoreWarning } from './engine/store.js';
import { StoreGateway } from './engine/store-gateway.js';
import { Pauses, settlesWithin } from './engine/timers.js';
import type { Transactor } from './engine/transactor.js';
import { EventHub } from './events/event-hub.js';
import { QuietLog, type IdempotencyLogger } from './events/quiet-log.js';
import { doubtsOf } from './identity/fingerprint.js';
import type { HandlerRules } from './identity/selectors.js';
import { Lookup } from './on-call/lookup.js';
import { Repair } from './on-call/repair.js';
import { StepIndex } from './on-call/step-index.js';
import { Configuration } from './options/configuration.js';
import { durationInWords } from './options/duration.js';
import { encryptionKey } from './options/encryption-key.js';
import type {
  EncryptionOptions,
  IdempotencyOptions,
  IdempotentOptions,
} from './options/options.js';
import type { ConfigSnapshot } from './options/snapshot.js';
import { refuseCall, refuseOptions } from './strict.js';

/** A protected handler and the options in effect on it. */
export interface ProtectedHandler extends Origin {
  /** `Class.method` */
  readonly name: string;
  readonly config: ConfigSnapshot;
}

/** One app's engine, put together from its checked options. */
export class Runtime {
  readonly log: QuietLog;
  readonly configuration: Configuration;
  readonly hub: EventHub;
  readonly executor: Executor;
  readonly gateway: StoreGateway;
  readonly lookup: Lookup;
  readonly repair: Repair;
  readonly holds: Holds;
  readonly pauses = new Pauses();
  readonly handlers: ProtectedHandler[] = [];
  private readonly shutdown: Shutdown;
  private storeCheck?: Promise<StoreWarning[]>;

  constructor(
    private readonly options: IdempotencyOptions,
    readonly store: IdempotencyStore,
    readonly transactor: Transactor,
    logger: IdempotencyLogger,
  ) {
    this.log = new QuietLog(logger);
    this.configuration = new Configuration(options, store, this.log.warnOnce);
    this.hub = new EventHub(this.log, options);
    const { storeTimeout } = this.configuration;
    const envelope = options.encryption && encryptionOf(options.encryption);
    const gateway = new StoreGateway(store, storeTimeout, this.hub, this.pauses, envelope);
    const values = new CodecValues(options.codec ?? jsonCodec(), this.hub);
    this.shutdown = new Shutdown(gateway);
    const engine = new Engine(gateway, this.shutdown);
    this.executor = new Executor(engine, gateway, this.shutdown, transactor, values);
    const index = new StepIndex(gateway, values);
    this.gateway = gateway;
    this.lookup = new Lookup(gateway, values, index);
    this.repair = new Repair(gateway, index);
    this.holds = new Holds(gateway, this.configuration.holdLimits);
  }

  /** Lays a handler's checked options over the module's. */
  rulesFor(
    name: string,
    { source, route }: Omit<Origin, 'process'>,
    layers: IdempotentOptions[],
  ): HandlerRules & { snapshot: ConfigSnapshot } {
    const { settings, snapshot } = this.configuration.resolve(source, layers, name);
    const isStrict = this.configuration.isStrict(layers);
    if (isStrict && settings.key !== undefined && settings.process === undefined) {
      refuseOptions(
        'Its keys would be stored under its name, and a rename would forget them. Set process, such as ' +
          `process: 'refund'. If it has live keys, keep them with process: '${name}'.`,
        name,
      );
    }
    const warnOrRefuse = isStrict ? refuseCall : this.log.warnOnce;
    return {
      name,
      origin: { source, process: settings.process ?? name, ...(route && { route }) },
      settings,
      snapshot,
      header: settings.header === false ? undefined : settings.header.toLowerCase(),
      hasModuleScope: settings.scope === this.options.scope,
      doubts: doubtsOf(name, warnOrRefuse),
      warnOnce: this.log.warnOnce,
      warnOrRefuse,
    };
  }

  /** Says in the log what is in effect, and what looks unsafe. */
  announce(): void {
    const { enabled, store, ttl } = this.configuration.snapshot;
    if (!enabled) return this.log.info('Disabled: everything runs, and the store is not used.');

    const prefix = store.prefix === undefined ? '' : ` under ${JSON.stringify(store.prefix)}`;
    const reach = store.shared && store.atomic ? '' : ' It is safe within one process only.';
    this.log.info(
      `Results are kept in ${store.type}${prefix} for ${durationInWords(ttl)}.${reach}`,
    );

    this.configuration.storeWarnings().forEach(this.log.warnOnce);
    // Not awaited: a store that is down must not hold up the boot.
    void this.checkStore().then((found) =>
      found.forEach(({ message }) => this.log.warnOnce(message)),
    );
  }

  /** Under `strict`, rejects if the store's server is set up so that work can run twice. An outage passes. */
  async refuseUnsafeStore(): Promise<void> {
    const configs = [this.configuration.snapshot, ...this.handlers.map(({ config }) => config)];
    if (!configs.some(({ strict, enabled }) => strict && enabled)) return;
    if (!(await settlesWithin(this.checkStore(), this.configuration.storeTimeout))) return;
    const risk = (await this.checkStore()).find(({ mayRunTwice }) => mayRunTwice);
    if (risk) refuseOptions(risk.message);
  }

  /** Waits for the running attempts to store their results, while the app's clients are still open. */
  drain(): Promise<void> {
    return this.shutdown.drain(this.holds.end());
  }

  async close(): Promise<void> {
    await this.shutdown.close();
    await this.store.onShutdown?.();
    this.hub.events.complete();
  }

  /** Asks once. A store that is down gives no warnings. */
  private async checkStore(): Promise<StoreWarning[]> {
    return (await (this.storeCheck ??= this.store.check?.().catch(() => []))) ?? [];
  }
}

function encryptionOf({ keys, plaintext = 'refuse' }: EncryptionOptions): Encryption {
  return new Encryption(keys.map(encryptionKey) as [Buffer, ...Buffer[]], plaintext);
}

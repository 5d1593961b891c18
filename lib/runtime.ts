import { Values } from './codecs/values.js';
import { Encryption, encryptionKey } from './codecs/encryption.js';
import { jsonCodec } from './codecs/json.codec.js';
import type { Origin } from './engine/call.js';
import { Engine } from './engine/engine.js';
import type { ExecutionParts } from './engine/execution.js';
import { MessageRetryQueue } from './engine/message-retry-queue.js';
import { Shutdown } from './engine/shutdown.js';
import { StoreCheck } from './engine/store-check.js';
import type { IdempotencyStore } from './engine/store.js';
import { StoreClient } from './engine/store-client.js';
import { Sleeper } from './time.js';
import { Transactions } from './transactions/transactions.js';
import { EventHub } from './events/event-hub.js';
import { QuietLog, type IdempotencyLogger } from './events/quiet-log.js';
import { Entries } from './follow-ups/entries.js';
import { FollowUpRunner } from './follow-ups/runner.js';
import type { HandlerRules } from './identity/selectors.js';
import { Lookup } from './admin/lookup.js';
import { Repair } from './admin/repair.js';
import { Settler } from './admin/settler.js';
import { StepIndex } from './admin/step-index.js';
import { IdempotencyConfigError } from './options/config.error.js';
import { Configuration, type Subject } from './options/configuration.js';
import { durationInWords } from './options/duration.js';
import type {
  EncryptionOptions,
  IdempotencyOptions,
  IdempotentOptions,
} from './options/options.js';
import type { ConfigSnapshot } from './options/snapshot.js';
import { findWebhook, withWebhookTtl } from './options/webhook.js';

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
  readonly engine: Engine;
  readonly storeClient: StoreClient;
  readonly values: Values;
  readonly transactions: Transactions;
  readonly entries: Entries;
  readonly followUps: FollowUpRunner;
  readonly crashes: ExecutionParts['crashes'] = {};
  readonly lookup: Lookup;
  readonly settler: Settler;
  readonly retryQueue: MessageRetryQueue;
  readonly sleeper = new Sleeper();
  readonly handlers: ProtectedHandler[] = [];
  /** The processes of events, whose store keys may have a context in them. */
  readonly eventProcesses = new Set<string>();
  /** Run at shutdown. */
  readonly cleanUps = new Set<() => void>();
  private readonly shutdown: Shutdown;
  private readonly storeCheck: StoreCheck;

  constructor(
    private readonly options: IdempotencyOptions,
    readonly store: IdempotencyStore,
    logger: IdempotencyLogger,
  ) {
    this.log = new QuietLog(logger);
    this.configuration = new Configuration(options, store);
    this.hub = new EventHub(this.log, options);
    const { hub: events, sleeper } = this;
    const { storeTimeout, holdLimits } = this.configuration;
    const encryption = options.encryption && encryptionOf(options.encryption);
    const client = (this.storeClient = new StoreClient(store, storeTimeout, events, encryption));
    const shutdown = (this.shutdown = new Shutdown(client));
    const values = (this.values = new Values(options.codec ?? jsonCodec(), events));
    const transactions = (this.transactions = new Transactions(store, options.transactions));
    const storeCheck = (this.storeCheck = new StoreCheck(store, this.log, sleeper));
    const entries = (this.entries = new Entries(client));
    const shared = { store: client, values, entries, events, sleeper, shutdown };
    const followUps = (this.followUps = new FollowUpRunner({
      ...shared,
      log: this.log,
      createWriter: (call) => this.engine.createWriter(call),
    }));
    const { crashes } = this;
    this.engine = new Engine({ ...shared, transactions, storeCheck, followUps, crashes });
    const index = new StepIndex(client, values);
    this.lookup = new Lookup(client, values, index, entries);
    const repair = new Repair(this.engine, client, index, sleeper);
    this.settler = new Settler(repair, client, entries, followUps, sleeper);
    this.retryQueue = new MessageRetryQueue(client, holdLimits);
  }

  /** Lays a handler's checked options over the module's. */
  rulesFor(
    subject: Subject & { readonly name: string },
    { source, route }: Omit<Origin, 'process'>,
    layers: IdempotentOptions[],
  ): HandlerRules & { snapshot: ConfigSnapshot } {
    const { name, defaultProcess = name } = subject;
    const webhook = findWebhook(layers);
    if (webhook?.sender && source !== 'http') {
      const fix = "It is for HTTP routes. Write where the key is instead, as in key: 'id'.";
      const fault = { option: 'sender', value: webhook.name, handler: name, fix };
      throw new IdempotencyConfigError('INVALID_OPTION', fault);
    }
    const resolved = this.configuration.resolve(source, withWebhookTtl(this.options, layers), {
      ...subject,
      defaultProcess,
      hasWaitingSender: subject.hasWaitingSender && !webhook,
    });
    const { settings } = resolved;
    return {
      ...resolved,
      name,
      origin: { source, process: settings.process ?? defaultProcess, ...(route && { route }) },
      header: settings.header === false ? undefined : settings.header.toLowerCase(),
      formerProcess: settings.process === undefined && defaultProcess !== name ? name : undefined,
      hasModuleScope: settings.scope === this.options.scope,
      webhook,
      log: this.log,
      needsRandomKey: () =>
        Boolean(subject.takesAttempt || subject.isGivenAttempt) &&
        settings.enabled &&
        this.followUps.isInUse,
    };
  }

  /** Says in the log what is in effect, and checks the store. Gives the fault that was found in time, if any. */
  async start(): Promise<Error | undefined> {
    const { snapshot } = this.configuration;
    this.announce();
    if (!snapshot.enabled && !this.handlers.some(({ config }) => config.enabled)) return undefined;
    this.storeCheck.start(snapshot.storeTimeout);
    const configs = [snapshot, ...this.handlers.map(({ config }) => config)];
    const rehearsal = this.transactions.opener.rehearse(
      configs.some((each) => each.transactional),
      () => this.sleeper.isEnded,
    );
    const faults = await Promise.all([rehearsal, this.followUps.start(), this.storeCheck.pending]);
    return this.storeCheck.fault ?? faults[0] ?? faults[1];
  }

  /** Waits for the running attempts to store their results, while the app's clients are still open. */
  drain(): Promise<void> {
    this.followUps.drain();
    return this.shutdown.drain(this.retryQueue.end());
  }

  async close(): Promise<void> {
    this.followUps.stop();
    await this.shutdown.close(this.retryQueue.end());
    await this.transactions.opener.rehearsal;
    this.sleeper.end();
    this.cleanUps.forEach((cleanUp) => cleanUp());
    await this.store.onShutdown?.();
    this.hub.events.complete();
  }

  private announce(): void {
    const { enabled, store, ttl } = this.configuration.snapshot;
    if (!enabled) return this.log.info('Disabled: everything runs, and the store is not used.');

    const prefix = store.prefix === undefined ? '' : ` under ${JSON.stringify(store.prefix)}`;
    const reach =
      store.shared && store.atomic
        ? ''
        : ' It is safe within one process only, so use another store if you run several instances.';
    this.log.info(
      `Results are kept in ${store.type}${prefix}, by default for ${durationInWords(ttl)}.${reach}`,
    );
  }
}

function encryptionOf({ keys, plaintext = 'refuse' }: EncryptionOptions): Encryption {
  return new Encryption(keys.map(encryptionKey) as [Buffer, ...Buffer[]], plaintext);
}

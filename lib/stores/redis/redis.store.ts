import { check, IsCount, IsDuration, Rule } from '../../options/check.js';
import { IdempotencyConfigError } from '../../options/config.error.js';
import { toMilliseconds, type Duration } from '../../options/duration.js';
import type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  KeyState,
  StoredKey,
  StoreEntry,
  StoreInfo,
  StoreWarning,
} from '../../engine/store.js';
import { BatchPermit } from './batch-permit.js';
import { Batcher } from './batcher.js';
import type { NodeRedisClient, RedisClient } from './client.js';
import { runScript, type Driver } from './driver.js';
import { ioredisDriver } from './ioredis.driver.js';
import { Listing } from './listing.js';
import { nodeRedisDriver } from './node-redis.driver.js';
import { DELETE_IF, TIME_LEFT } from './on-call-scripts.js';
import { ReplicatedWriter } from './replicated.js';
import {
  claimResultOf,
  commandOf,
  entryOf,
  foreignValue,
  hiddenFromTraces,
  isUnreadable,
  isYes,
  type Reply,
} from './script.js';
import { Survey, UNKNOWN, type Servers } from './survey.js';

/** Options of `RedisStore`. */
export interface RedisStoreOptions {
  /**
   * Put before each key. Services that share a server each need their own.
   * @default 'idem:'
   */
  prefix?: string;
  /**
   * How many replicas must have a claim or a result before it counts.
   * @default 0
   */
  waitForReplicas?: number;
  /**
   * How long to wait for those replicas. Keep it under half of `storeTimeout`.
   * @default '500ms'
   */
  replicaTimeout?: Duration;
  /**
   * Whether concurrent calls may share a command. Set `false` behind a proxy. The store then cannot list keys.
   * @default true
   */
  batch?: boolean;
  /**
   * Accepts a server that evicts keys when it is full, although their work may then run again.
   * @default false: such a server stops the boot
   */
  allowEviction?: boolean;
}

class Schema {
  @Rule(
    (value) =>
      (typeof value !== 'string' || value.trim() === '') && "Write a prefix such as 'orders:'.",
    'EMPTY_KEY_PREFIX',
  )
  prefix: unknown;
  @IsCount(0, 'Write the number of replicas, such as 1.') waitForReplicas: unknown;
  @IsDuration() replicaTimeout: unknown;
  @Rule((value) => typeof value !== 'boolean' && 'Write true or false.') batch: unknown;
  @Rule((value) => typeof value !== 'boolean' && 'Write true or false.') allowEviction: unknown;
}

/** Bytes. A record this small may take Redis past `maxmemory`, since its work would otherwise run again. */
const MAX_SQUEEZED = 1024;

const NO_CLAIM = { token: '-', fingerprint: '', lease: 0, ttl: 0 };

/**
 * Keeps keys in Redis or Valkey, one Redis key for each, through the app's own ioredis or node-redis client.
 *
 * @example
 * IdempotencyModule.forRoot({ store: new RedisStore(new Redis(url), { prefix: 'orders:' }) });
 */
export class RedisStore implements IdempotencyStore {
  readonly info: StoreInfo;
  private readonly prefix: string;
  private readonly calls: Batcher;
  /** Claims and completions. */
  private readonly writes: Batcher;
  private readonly replicated?: ReplicatedWriter;
  private readonly survey: Survey;
  private readonly permit: BatchPermit;
  private readonly driver: Driver;
  private readonly listing: Listing;
  private readonly wantsBatches: boolean;
  private readonly allowsEviction: boolean;
  private hasBeenFull = false;

  constructor(client: RedisClient | NodeRedisClient, options: RedisStoreOptions = {}) {
    const driver = driverOf(client);
    check(Schema, options, { parent: 'RedisStore' });
    const {
      prefix = 'idem:',
      waitForReplicas = 0,
      replicaTimeout = '500ms',
      batch = true,
    } = options;
    this.prefix = prefix;
    this.info = { type: 'RedisStore', shared: true, atomic: true, prefix };
    this.driver = driver;
    this.allowsEviction = options.allowEviction ?? false;
    // On a Cluster, one call cannot span slots.
    this.wantsBatches = batch && !driver.isCluster;
    this.survey = new Survey(driver, prefix);
    this.listing = new Listing(driver, this.survey, prefix, !batch);
    this.permit = new BatchPermit(this.survey, this.wantsBatches);
    this.writes = this.calls = new Batcher((input) => runScript(driver, input), this.permit);
    if (waitForReplicas > 0) {
      const writer = (this.replicated = writerOf(driver, waitForReplicas, replicaTimeout));
      this.writes = new Batcher((input) => writer.run(input), this.permit, true);
    }
  }

  claim(key: string, claim: Claim): Promise<ClaimResult> {
    const command = commandOf(claim.mayTakeOver ? 'take over' : 'claim', claim);
    return this.writes.add(this.prefix + key, command).then(claimResultOf);
  }

  renew(key: string, claim: Claim): Promise<boolean> {
    return this.calls.add(this.prefix + key, commandOf('renew', claim)).then(isYes);
  }

  complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    const operation = this.hasBeenFull && record.length <= MAX_SQUEEZED ? 'squeeze' : 'complete';
    const command = commandOf(operation, claim, record);
    return this.writes.add(this.prefix + key, command).then(isYes, this.noteIfFull);
  }

  async release(key: string, claim: Claim): Promise<void> {
    await this.calls.add(this.prefix + key, commandOf('release', claim));
  }

  get(key: string): Promise<StoreEntry | undefined> {
    return this.calls.add(this.prefix + key, commandOf('get', NO_CLAIM)).then(entryOf);
  }

  delete(key: string): Promise<boolean> {
    return this.calls.add(this.prefix + key, commandOf('delete', NO_CLAIM)).then(isYes);
  }

  async deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    const args = token === undefined ? [state] : [state, hiddenFromTraces(Buffer.from(token))];
    const input = { keys: [this.prefix + key], args };
    const reply = (await this.driver.run('eval', DELETE_IF, input)) as Reply;
    if (isUnreadable(reply)) throw foreignValue();
    return isYes(reply);
  }

  async timeLeft(key: string): Promise<number | undefined> {
    const input = { keys: [this.prefix + key], args: [] };
    const left = Number(await this.driver.run('eval', TIME_LEFT, input));
    return left < 0 ? undefined : left;
  }

  /** As with SCAN, a key may come twice. It throws behind a proxy, and if the servers change meanwhile. */
  list(prefix: string): AsyncIterable<StoredKey[]> {
    return this.listing.pages(prefix);
  }

  /** Warns if Redis may evict records, or is behind a proxy that the options do not allow for. */
  async check(): Promise<StoreWarning[]> {
    // Now, so that the first call does not wait for it.
    this.replicated?.open();
    const servers = await this.permit.renew();
    return [
      ...(await this.evictionWarnings(servers)),
      ...Array.from(this.proxyWarnings(servers), (message) => ({ message })),
    ];
  }

  /** Closes the connection that `waitForReplicas` opened. The app's client stays open. */
  onShutdown(): void {
    this.replicated?.close();
  }

  private readonly noteIfFull = (error: unknown): never => {
    this.hasBeenFull ||= /\bOOM\b/.test(String(error));
    throw error;
  };

  private async evictionWarnings(servers: Servers): Promise<StoreWarning[]> {
    if (this.allowsEviction) return [];
    const fix =
      'Set maxmemory-policy to noeviction, or accept that with allowEviction: true on the RedisStore.';
    return (await this.survey.evictionPolicies(servers)).map((policy) => ({
      message:
        policy === UNKNOWN
          ? `Redis does not tell its eviction policy. If it drops records when it is full, their work runs again. ${fix}`
          : `Redis has a memory limit and maxmemory-policy ${policy}, so when it is full it drops records, and their work runs again. ${fix}`,
      mayRunTwice: policy !== UNKNOWN,
    }));
  }

  private *proxyWarnings(servers: Servers): Generator<string> {
    if (this.wantsBatches && servers.has(UNKNOWN)) {
      yield (
        'Redis does not let a script read INFO, so RedisStore cannot rule out a proxy and sends one key a command. ' +
        'Allow INFO, or set batch: false.'
      );
    }
    if (this.driver.isCluster || servers.size === 1) return;
    const proxy = `The Redis client reaches ${servers.size} servers through a proxy`;
    if (this.wantsBatches) {
      yield `${proxy}, so RedisStore sends one key a command. Set batch: false to declare the proxy.`;
    }
    if (this.replicated) {
      yield `${proxy}. Unless that supports WAIT, which twemproxy does not, remove waitForReplicas.`;
    }
  }
}

function driverOf(client: RedisClient | NodeRedisClient): Driver {
  const members = Object(client) as Partial<RedisClient & NodeRedisClient>;
  if (typeof members.callBuffer === 'function') return ioredisDriver(client as RedisClient);
  if (typeof members.withTypeMapping === 'function') {
    return nodeRedisDriver(client as NodeRedisClient);
  }
  throw new IdempotencyConfigError('MISSING_REDIS_CLIENT', {
    option: 'RedisStore.client',
    value: client,
    fix: 'Pass a client of ioredis or node-redis, 5 or later, first, as in new RedisStore(new Redis(url)).',
  });
}

function writerOf({ openWaiting }: Driver, replicas: number, timeout: Duration): ReplicatedWriter {
  if (openWaiting) return new ReplicatedWriter(openWaiting, replicas, toMilliseconds(timeout));
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'RedisStore.waitForReplicas',
    value: replicas,
    fix:
      'A node-redis Cluster, Sentinel or pool may send WAIT on another connection than the write. ' +
      'Pass a client from createClient(), or an ioredis client.',
  });
}

import { checkFields, is, type Rules } from '../../options/check.js';
import { IdempotencyConfigError } from '../../options/config.error.js';
import { toMilliseconds, type Duration } from '../../options/duration.js';
import type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  KeyState,
  RecordChange,
  StoredKey,
  StoreEntry,
  StoreInfo,
  StoreWarning,
} from '../../engine/store.js';
import { runScript, type RedisDriver, type ScriptCall, type ScriptSender } from './driver.js';
import { ioredisDriver, type RedisClient } from './ioredis.driver.js';
import { RedisListing } from './listing.js';
import { nodeRedisDriver, type NodeRedisClient } from './node-redis.driver.js';
import { Recovery } from './recovery.js';
import { ReplicatedSender } from './replicated-sender.js';
import {
  CLAIM,
  claimArgument,
  COMPLETE,
  DELETE,
  DELETE_IF,
  GET,
  HEAD,
  hideFromTraces,
  isYes,
  readClaimResult,
  readEntry,
  readReply,
  RELEASE,
  RENEW,
  REPLACE_RECORD,
  TIME_LEFT,
  type Script,
} from './scripts.js';
import { findEvictionPolicies, findServers, UNKNOWN } from './servers.js';

/** Options of `RedisStore`. */
export interface RedisStoreOptions {
  /**
   * Put before each key. Services that share a server each need their own.
   * @default 'idem:'
   */
  prefix?: string;
  /**
   * How many replicas must have a key or a result before the store goes on. While fewer answer, new keys get
   * a 503, and replays still work.
   *
   * To lose no key in a failover, wait for every replica that can be promoted. New keys then get a 503 after
   * a failover, until the old primary is back as a replica. With fewer, an old primary that is still alive
   * may go on taking keys, and their work can run twice. `min-replicas-to-write` only shortens that risk.
   *
   * It opens a second connection at start-up, so select the database before then. It needs `WAIT`, which
   * twemproxy and ElastiCache Serverless lack, and a client from ioredis or from node-redis's
   * `createClient()`.
   * @default 0
   */
  waitForReplicas?: number;
  /**
   * How long to wait for those replicas. Keep it under half of `storeTimeout`.
   * @default '500ms'
   */
  replicaTimeout?: Duration;
  /**
   * Set `false` behind a proxy, such as twemproxy. The store then refuses to list keys, and no two calls
   * share a `WAIT`. Otherwise it looks for a proxy by sampling, and a listing could miss a small shard.
   *
   * For twemproxy, leave `auto_eject_hosts` off, or an ejected shard's work runs again. Give ioredis
   * `{ enableReadyCheck: false, disableClientInfo: true, protocol: 2 }`, and node-redis
   * `{ RESP: 2, disableClientInfo: true }`.
   * @default true
   */
  batch?: boolean;
  /**
   * Accepts a server that evicts keys when it is full, although their work may then run again. If the store
   * may not read `INFO` it can only warn of such a server, and on a large Cluster it may miss a node.
   * @default false: such a server stops the boot
   */
  allowEviction?: boolean;
}

const RULES: Rules<RedisStoreOptions> = {
  prefix: is.matching(/\S/, "Write a prefix such as 'orders:'.", 'EMPTY_KEY_PREFIX'),
  waitForReplicas: is.count(0, 'Write the number of replicas, such as 1.'),
  replicaTimeout: is.duration,
  batch: is.boolean,
  allowEviction: is.boolean,
};

/**
 * Keeps keys in Redis 6.2 or later, or Valkey, through your own client. It cannot join a transaction.
 *
 * - If Redis loses a key, its work runs again, and `attempt.takeover` is false. Set
 *   `maxmemory-policy noeviction`, turn on `appendonly` (with `appendfsync always` to survive a power cut),
 *   and see `waitForReplicas`.
 * - Keep your client's reconnect delay under 5 seconds, as it is by default. After an outage, other instances
 *   wait only a little longer than that before they take a key over.
 * - At `maxmemory`, new keys get a 503. A running key can still be marked as done, but may lose a result over
 *   1 kB.
 * - Listing and erasing scan the whole database, and may give a key twice. They need SCAN, GETRANGE and INFO,
 *   and on a Cluster CLUSTER NODES. The ACL rule `-@dangerous` takes INFO away, so add `+info` after it.
 * - Tracing: OpenTelemetry's spans hide results but show Redis keys, which hold the idempotency key. If that
 *   is personal data, set `hashKey`. A hook or a serializer of your own still gets the results.
 *
 * @example
 * IdempotencyModule.forRoot({ store: new RedisStore(new Redis(url), { prefix: 'orders:' }) });
 */
export class RedisStore implements IdempotencyStore {
  readonly info: StoreInfo;
  private readonly prefix: string;
  private readonly driver: RedisDriver;
  private readonly recovery: Recovery;
  /** Sends claims and results. */
  private readonly writer: ScriptSender;
  private readonly replicated?: ReplicatedSender;
  private readonly listing: RedisListing;
  private readonly allowsEviction: boolean;

  /**
   * Takes a client of ioredis 4.31 or later, or a connected one of node-redis 5 or later. The store never
   * closes it. The check at start-up connects a client that has `lazyConnect`. Keep `setImmediate` out of a
   * test's fake timers with node-redis, or with `enableAutoPipelining`. On ElastiCache Serverless, use a
   * Cluster client.
   *
   * A failover behind one host name may leave your client on the old primary. If that answers READONLY, or
   * nothing for a while, the store moves to a `duplicate()` of the client. Your own commands stay behind.
   * - Put credentials in the client's options, and choose the database there or with an early `select()`. The
   *   duplicate does not know of a raw AUTH or SELECT.
   * - A Sentinel or Cluster client finds the new primary itself. The store cannot move from a node-redis
   *   pool, node-redis before 5.12, or a wrapper that hides ioredis's `status` and `options`.
   * - It does not leave an old primary that still takes writes. Stop that server, or make it a replica.
   */
  constructor(client: RedisClient | NodeRedisClient, options: RedisStoreOptions = {}) {
    const app = createDriver(client);
    checkFields(RULES, options, { parent: 'RedisStore' });
    const { prefix = 'idem:', batch = true, allowEviction = false } = options;
    this.prefix = prefix;
    this.info = { type: 'RedisStore', shared: true, atomic: true, prefix };
    const recovery = new Recovery(app, prefix, () => this.replicated?.close());
    const replicated = createReplicatedSender(recovery, options);
    this.recovery = recovery;
    this.replicated = replicated;
    this.driver = { ...recovery.watch((call) => recovery.driver.send(call)), masters: app.masters };
    this.writer = replicated
      ? recovery.watch((call) => replicated.send(call), replicated.options.timeout)
      : this.driver;
    this.listing = new RedisListing(this.driver, prefix, !batch);
    this.allowsEviction = allowEviction;
  }

  async claim(key: string, claim: Claim): Promise<ClaimResult> {
    const args = claim.mayTakeOver ? [claimArgument(claim), 'take over'] : [claimArgument(claim)];
    return readClaimResult(await this.run(CLAIM, key, args, this.writer));
  }

  async renew(key: string, claim: Claim): Promise<boolean> {
    return isYes(await this.run(RENEW, key, [claimArgument(claim)]));
  }

  async complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    // A view of the record, so that the caller's own Buffer stays as it is.
    const args = [claimArgument(claim), hideFromTraces(record.subarray())];
    return isYes(await this.run(COMPLETE, key, args, this.writer));
  }

  async release(key: string, claim: Claim): Promise<void> {
    await this.run(RELEASE, key, [claimArgument(claim)]);
  }

  async get(key: string): Promise<StoreEntry | undefined> {
    return readEntry(await this.run(GET, key));
  }

  async delete(key: string): Promise<boolean> {
    return isYes(await this.run(DELETE, key, [hideFromTraces(await this.readHead(key))]));
  }

  async deleteIf(key: string, state: KeyState, token?: string): Promise<boolean> {
    const owner = token === undefined ? (await this.readHead(key)).subarray(1) : Buffer.from(token);
    return isYes(await this.run(DELETE_IF, key, [state, hideFromTraces(owner)]));
  }

  async replaceRecord(key: string, old: Buffer, change: RecordChange): Promise<boolean> {
    const { record, token = '', ttl } = change;
    const secrets = [old.subarray(), record.subarray(), Buffer.from(token)].map(hideFromTraces);
    const args = [...secrets, ttl === undefined ? '' : String(Math.ceil(ttl))];
    return isYes(await this.run(REPLACE_RECORD, key, args, this.writer));
  }

  async timeLeft(key: string): Promise<number | undefined> {
    const left = Number(await runScript(this.driver, TIME_LEFT, this.prefix + key));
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
    const servers = await findServers(this.driver, this.prefix);
    const policies = this.allowsEviction ? [] : await findEvictionPolicies(this.driver, servers);
    const warnings = policies.map(evictionWarning);
    const isBehindProxy = servers.size > 1 && !this.driver.masters;
    if (isBehindProxy && this.replicated) {
      const message =
        `The Redis client reaches ${servers.size} servers through a proxy. ` +
        'Unless that supports WAIT, which twemproxy does not, remove waitForReplicas.';
      warnings.push({ message });
    }
    return warnings;
  }

  /** Closes the connections that the store has opened. The app's client stays open. */
  onShutdown(): void {
    this.recovery.close();
  }

  /** A removal names the state and the token that it found, so that it spares a newer value if it lands late. */
  private async readHead(key: string): Promise<Buffer> {
    const { driver } = this.recovery;
    const head = (await this.run(HEAD, key)) as Buffer;
    // The read may itself have been stuck, and have seen the newer value.
    if (driver !== this.recovery.driver) {
      throw new Error(
        'The store has moved to a new Redis connection, so the key was not removed. Try again.',
      );
    }
    return head;
  }

  private run(
    script: Script,
    key: string,
    args?: ScriptCall['args'],
    sender: ScriptSender = this.driver,
  ): Promise<Buffer | number> {
    return runScript(sender, script, this.prefix + key, args).then(readReply);
  }
}

function evictionWarning(policy: string): StoreWarning {
  const risk =
    policy === UNKNOWN
      ? 'Redis does not tell its eviction policy. If it drops keys when it is full, their work runs again.'
      : `Redis has a memory limit and maxmemory-policy ${policy}, so when it is full it drops keys, and their work runs again.`;
  const fix =
    'Set maxmemory-policy to noeviction, or accept that with allowEviction: true on the RedisStore.';
  return { message: `${risk} ${fix}`, mayRunTwice: policy !== UNKNOWN };
}

function createDriver(client: RedisClient | NodeRedisClient): RedisDriver {
  const members = Object(client) as Partial<RedisClient & NodeRedisClient>;
  if (typeof members.callBuffer === 'function') return ioredisDriver(client as RedisClient);
  if (typeof members.withTypeMapping === 'function') {
    return nodeRedisDriver(client as NodeRedisClient);
  }
  throw new IdempotencyConfigError('MISSING_REDIS_CLIENT', {
    option: 'RedisStore.client',
    value: client,
    fix: 'Pass a client of ioredis, or of node-redis 5 or later, first, as in new RedisStore(new Redis(url)).',
  });
}

function createReplicatedSender(
  recovery: Recovery,
  { waitForReplicas: replicas = 0, replicaTimeout = '500ms', batch = true }: RedisStoreOptions,
): ReplicatedSender | undefined {
  if (replicas === 0) return undefined;
  const timeout = toMilliseconds(replicaTimeout);
  const { openWaiting, masters } = recovery.driver;
  if (openWaiting) {
    const open: typeof openWaiting = (...args) =>
      (recovery.driver.openWaiting ?? openWaiting)(...args);
    return new ReplicatedSender({ open, replicas, timeout, sharesWait: batch && !masters });
  }
  throw new IdempotencyConfigError('INVALID_OPTION', {
    option: 'RedisStore.waitForReplicas',
    value: replicas,
    fix:
      'A node-redis Cluster, Sentinel or pool may send WAIT on another connection than the write. ' +
      'Pass a client from createClient(), or an ioredis client.',
  });
}

import { check, IsCount, IsDuration, Rule } from '../../core/options/check.js';
import { IdempotencyConfigError } from '../../core/options/config.error.js';
import { toMilliseconds, type Duration } from '../../core/options/duration.js';
import type {
  Claim,
  ClaimResult,
  IdempotencyStore,
  StoreEntry,
  StoreInfo,
} from '../../core/engine/store.js';
import { Batcher } from './batcher.js';
import { runScript, send, type RedisClient } from './client.js';
import { ReplicatedWriter } from './replicated.js';
import { claimResultOf, entryOf, isYes, type Arguments, type Operation } from './script.js';

/** Options of `RedisStore`. */
export interface RedisStoreOptions {
  /** Put before each key. Services that share a server each need their own. Default `'idem:'`. */
  prefix?: string;
  /** How many replicas must have a claim or a result before it counts. Default 0. */
  waitForReplicas?: number;
  /** How long to wait for them. Keep it under half of `storeTimeout`. Default `'500ms'`. */
  replicaTimeout?: Duration;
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
}

const NO_CLAIM = { token: '-', fingerprint: '', lease: 0, ttl: 0 };

/** Keeps keys in Redis or Valkey, one Redis key for each, through the app's own ioredis client. */
export class RedisStore implements IdempotencyStore {
  readonly info: StoreInfo;
  private readonly prefix: string;
  private readonly calls: Batcher;
  /** Claims and completions. */
  private readonly writes: Batcher;
  private readonly replicated?: ReplicatedWriter;

  constructor(
    private readonly client: RedisClient,
    options: RedisStoreOptions = {},
  ) {
    if (typeof (client as Partial<RedisClient> | undefined)?.callBuffer !== 'function') {
      const fix = 'Pass an ioredis client first, as in new RedisStore(new Redis(url)).';
      throw new IdempotencyConfigError('MISSING_REDIS_CLIENT', {
        option: 'RedisStore.client',
        value: client,
        fix,
      });
    }
    check(Schema, options, { parent: 'RedisStore' });
    const { prefix = 'idem:', waitForReplicas = 0, replicaTimeout = '500ms' } = options;
    this.prefix = prefix;
    this.info = { type: 'RedisStore', shared: true, atomic: true, prefix };
    this.writes = this.calls = new Batcher((input) => runScript(client, input), !client.isCluster);
    if (waitForReplicas > 0) {
      const writer = (this.replicated = new ReplicatedWriter(
        client,
        waitForReplicas,
        toMilliseconds(replicaTimeout),
      ));
      this.writes = new Batcher((input) => writer.run(input), !client.isCluster, true);
    }
  }

  claim(key: string, claim: Claim): Promise<ClaimResult> {
    const args = argumentsOf('claim', claim, claim.mayTakeOver ? 'may take over' : '');
    return this.writes.add(this.prefix + key, args).then(claimResultOf);
  }

  renew(key: string, claim: Claim): Promise<boolean> {
    return this.calls.add(this.prefix + key, argumentsOf('renew', claim)).then(isYes);
  }

  complete(key: string, claim: Claim, record: Buffer): Promise<boolean> {
    return this.writes.add(this.prefix + key, argumentsOf('complete', claim, record)).then(isYes);
  }

  async release(key: string, claim: Claim): Promise<void> {
    await this.calls.add(this.prefix + key, argumentsOf('release', claim));
  }

  get(key: string): Promise<StoreEntry | undefined> {
    return this.calls.add(this.prefix + key, argumentsOf('get', NO_CLAIM)).then(entryOf);
  }

  delete(key: string): Promise<boolean> {
    return this.calls.add(this.prefix + key, argumentsOf('delete', NO_CLAIM)).then(isYes);
  }

  /** Warns if Redis may evict records. Where CONFIG is forbidden, it says nothing. */
  async check(): Promise<string[]> {
    // Now, since without an offline queue a connection refuses commands while it opens.
    this.replicated?.open();
    // A Cluster client knows its nodes once it has answered.
    await send(this.client, 'ping');
    const policies = await Promise.all(
      (this.client.nodes?.('master') ?? [this.client]).map(evictionPolicyOf),
    );
    return [...new Set(policies)]
      .filter((policy) => policy !== undefined && policy !== 'noeviction')
      .map(
        (policy) =>
          `Redis has maxmemory-policy ${policy}, so under memory pressure it drops records and their work runs again. ` +
          'Set it to noeviction.',
      );
  }

  /** Closes the connection that `waitForReplicas` opened. The app's client stays open. */
  onShutdown(): void {
    this.replicated?.close();
  }
}

function argumentsOf(
  operation: Operation,
  claim: typeof NO_CLAIM,
  extra: string | Buffer = '',
): Arguments {
  return [operation, claim.token, claim.fingerprint, claim.lease, claim.ttl, extra];
}

async function evictionPolicyOf(node: RedisClient): Promise<string | undefined> {
  const reply = await send(node, 'config', 'GET', 'maxmemory-policy').catch(() => []);
  // A list of name and value, or under RESP3 an object.
  return (Object.values(reply as object).at(-1) as Buffer | undefined)?.toString();
}

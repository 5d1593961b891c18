import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { misuse } from '../../errors.js';
import type { KeyState, StoredKey } from '../../engine/store.js';
import { runScript, type ClusterNode, type RedisDriver } from './driver.js';
import { defineScript, PARSE } from './scripts.js';
import { findServers, UNKNOWN } from './servers.js';

/** A few milliseconds of Redis's time. */
const KEYS_PER_PAGE = 500;
/** Several times a token and a fingerprint, so a listing never copies a large record. */
const HEAD_BYTES = 256;
/** For a client to reload its map of a Cluster, which it does in the background. */
const RELOAD_PAUSE = 100;
/** How the releases of Redis word a command that an ACL forbids, or that was renamed. */
const FORBIDDEN =
  /\bNOPERM\b|no permissions|can't run this command|not allowed from script|unknown (\w+ )?command/i;

/** Shows a key as Redis sees it, with the client's `keyPrefix`. */
const FULL_NAME = defineScript('return KEYS[1]');

/** Defines `describe`, which gives a key's state and its PTTL, or nothing if it is gone or not ours. */
const DESCRIBE = `${PARSE}
local function describe(key)
  local found = parse(redis.call('GETRANGE', key, '0', '${HEAD_BYTES - 1}'))
  local left = found and redis.call('PTTL', key) or 0
  if left > 0 then return string.format('%s %d', stateOf(key, found), left) end
end`;

const ONE_KEY = defineScript(`${DESCRIBE}
return describe(KEYS[1]) or ''`);

/**
 * Takes a cursor, a pattern and how many bytes to cut from each key. Replies with lines of text,
 * which every client hands over alike: the server's id and the next cursor, and then for each key
 * its name, its state and its PTTL.
 */
const PAGE = defineScript(`${DESCRIBE}
local server = string.match(redis.call('INFO', 'server'), 'run_id:(%S+)')
local page = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', ${KEYS_PER_PAGE}, 'TYPE', 'string')
local lines = { server .. ' ' .. page[1] }
for _, key in ipairs(page[2]) do
  local name = string.match(key, '^[!-~]+$', ARGV[3] + 1)
  local description = name and describe(key)
  if description then lines[#lines + 1] = name .. ' ' .. description end
end
return table.concat(lines, '\\n')`);

type RunPage = (args: string[]) => Promise<unknown>;

/**
 * Lists the keys under the store's prefix, or throws: it never ends quietly with some left out.
 * Outside a Cluster, SCAN runs inside a script, because twemproxy closes a connection that sends it.
 */
export class RedisListing {
  constructor(
    private readonly driver: RedisDriver,
    private readonly prefix: string,
    private readonly isProxyDeclared: boolean,
  ) {}

  async *pages(under: string): AsyncGenerator<StoredKey[]> {
    const { masters } = this.driver;
    try {
      yield* masters ? this.scanCluster(masters, under) : this.scanOneServer(under);
    } catch (error) {
      if (!FORBIDDEN.test(String(error))) throw error;
      throw cannotList(
        'Redis refuses a command that it needs. Allow SCAN, GETRANGE and INFO, and on a Cluster ' +
          `CLUSTER NODES. Redis said: ${(error as Error).message}`,
      );
    }
  }

  private async *scanOneServer(under: string): AsyncGenerator<StoredKey[]> {
    await this.ruleOutProxy();
    // Each page has a new key to be routed by, so a shard that the probes missed may still show.
    const run: RunPage = (args) => runScript(this.driver, PAGE, this.prefix + randomUUID(), args);
    yield* scan(run, await this.fullPrefix(), under);
  }

  private async *scanCluster(
    masters: () => Promise<ClusterNode[]>,
    under: string,
  ): AsyncGenerator<StoredKey[]> {
    // First, since it makes a lazy client connect and learn the nodes.
    const fullPrefix = await this.fullPrefix();
    const before = await this.settledLayout(masters);
    for (const node of before.masters) yield* this.scanNode(node, fullPrefix, under);
    // A key that moved to a node which had been scanned already would be missing.
    const after = await readLayout(before.masters);
    if (after?.signature !== before.signature) throw clusterChanged();
  }

  /**
   * A node may stand for many shards, as on ElastiCache Serverless. A script runs on only one of
   * those, and must name its keys. So SCAN is sent as it is, and each key is read by itself.
   */
  private async *scanNode(
    node: ClusterNode,
    fullPrefix: string,
    under: string,
  ): AsyncGenerator<StoredKey[]> {
    const pattern = toPattern(fullPrefix + under);
    const filter = ['MATCH', pattern, 'COUNT', `${KEYS_PER_PAGE}`, 'TYPE', 'string'];
    const read = async (name: string): Promise<StoredKey[]> => {
      const description = String(await runScript(this.driver, ONE_KEY, this.prefix + name));
      return description ? [parseStoredKey(`${name} ${description}`)] : [];
    };
    let cursor = '0';
    do {
      const [next, keys] = (await node('scan', cursor, ...filter)) as [unknown, unknown[]];
      cursor = String(next);
      const names = keys.map((key) => String(key).slice(fullPrefix.length));
      yield (await Promise.all(names.filter((name) => /^[!-~]+$/.test(name)).map(read))).flat();
    } while (cursor !== '0');
  }

  private async settledLayout(masters: () => Promise<ClusterNode[]>): Promise<ClusterLayout> {
    const known = await masters()
      .then(readLayout)
      .catch(() => undefined);
    if (known) return known;
    // An idle client keeps an old map until one of its commands is redirected.
    await findServers(this.driver, this.prefix);
    await sleep(RELOAD_PAUSE);
    const reloaded = await readLayout(await masters());
    if (!reloaded) throw clusterChanged();
    return reloaded;
  }

  /** The probes are a sample, so they cannot promise to reach every shard behind a proxy. */
  private async ruleOutProxy(): Promise<void> {
    const proxy =
      'A listing cannot reach every server behind a proxy. ' +
      'List each shard through a RedisStore that connects to it directly';
    if (this.isProxyDeclared) throw cannotList(`batch: false declares a proxy. ${proxy}.`);
    const servers = await findServers(this.driver, this.prefix);
    if (servers.has(UNKNOWN)) {
      throw cannotList(
        'Redis does not let a script read INFO, so there may be a proxy that hides some servers. Allow INFO.',
      );
    }
    if (servers.size > 1) throw cannotList(`the client reaches ${servers.size} servers. ${proxy}.`);
  }

  /** With the client's `keyPrefix`, which a client puts before keys but not before a pattern. */
  private async fullPrefix(): Promise<string> {
    return String(await runScript(this.driver, FULL_NAME, this.prefix));
  }
}

async function* scan(run: RunPage, fullPrefix: string, under: string): AsyncGenerator<StoredKey[]> {
  const pattern = toPattern(fullPrefix + under);
  const cut = String(Buffer.byteLength(fullPrefix));
  let firstServer: string | undefined;
  let cursor = '0';
  do {
    const [head = '', ...lines] = String(await run([cursor, pattern, cut])).split('\n');
    const [server, next = '0'] = head.split(' ');
    // A cursor means nothing to another server, which would skip keys without a word.
    if (server !== (firstServer ??= server)) {
      throw new Error(
        'Another Redis server answered during the listing, as after a restart or a failover, so ' +
          'keys may be missing. List again.',
      );
    }
    cursor = next;
    yield lines.map(parseStoredKey);
  } while (cursor !== '0');
}

function toPattern(prefix: string): string {
  return `${prefix.replace(/[\\*?[\]]/g, '\\$&')}*`;
}

function parseStoredKey(line: string): StoredKey {
  const [key, state, timeLeft] = line.split(' ') as [string, KeyState, string];
  return { key, state, timeLeft: Number(timeLeft) };
}

/** Which masters hold a Cluster's keys. */
interface ClusterLayout {
  readonly masters: readonly ClusterNode[];
  /** Changes when a slot moves, a replica is promoted, or a master restarts and so forgets its cursors. */
  readonly signature: string;
}

/** A line of CLUSTER NODES. */
interface SlotOwner {
  readonly id: string;
  readonly isMyself: boolean;
  readonly epoch: string;
  /** Ranges, and in brackets the slots that are moving. A node tells only of its own that move. */
  readonly slots: string;
}

/** Undefined while a slot is moving, or if `nodes` lacks a master that one of them knows of. */
async function readLayout(nodes: readonly ClusterNode[]): Promise<ClusterLayout | undefined> {
  const views = await Promise.all(
    nodes.map(async (node) => ({
      node,
      owners: parseSlotOwners(String(await node('cluster', 'nodes'))),
      runId: /run_id:(\S+)/.exec(String(await node('info', 'server')))?.[1],
    })),
  );
  const masters = new Map<string, SlotOwner & { node: ClusterNode; runId?: string }>();
  for (const { node, owners, runId } of views) {
    const self = owners.find(({ isMyself }) => isMyself);
    if (self) masters.set(self.id, { ...self, node, runId });
  }
  const isSettled = views.every(({ owners }) =>
    owners.every(({ id, slots }) => masters.has(id) && !slots.includes('[')),
  );
  if (!isSettled || masters.size === 0) return undefined;

  const found = [...masters.values()];
  const lines = found.map(({ id, runId, epoch, slots }) => `${id} ${runId} ${epoch} ${slots}`);
  return { masters: found.map(({ node }) => node), signature: lines.sort().join() };
}

function parseSlotOwners(text: string): SlotOwner[] {
  return text
    .split('\n')
    .map((line) => {
      const [id = '', , flags = '', , , , epoch = '', , ...slots] = line.trim().split(' ');
      return { id, isMyself: flags.includes('myself'), epoch, slots: slots.join(' ') };
    })
    .filter(({ slots }) => slots !== '');
}

function cannotList(reason: string): Error {
  return misuse(`RedisStore cannot list keys: ${reason}`);
}

function clusterChanged(): Error {
  return new Error(
    'The Redis Cluster is moving slots or has changed its masters, so keys may be missing from ' +
      'the listing. List again when it has settled.',
  );
}

import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { misuse } from '../../errors.js';
import type { KeyState, StoredKey } from '../../engine/store.js';
import { layoutOf, type Layout } from './cluster-layout.js';
import type { ClusterNode, Driver } from './driver.js';
import { FULL_NAME, PAGE } from './on-call-scripts.js';
import { UNKNOWN, type Survey } from './survey.js';

/** For a client to reload its map of a Cluster, which it does in the background. */
const RELOAD_PAUSE = 100;
/** How the releases of Redis word a command that an ACL forbids, or that was renamed. */
const FORBIDDEN = /\bNOPERM\b|no permissions|can't run this command|unknown (\w+ )?command/i;

type RunPage = (args: string[]) => Promise<unknown>;

/**
 * Lists the keys under the store's prefix, or throws: it never ends quietly with some left out.
 * SCAN runs inside a script, because twemproxy closes a connection that sends it.
 */
export class Listing {
  constructor(
    private readonly driver: Driver,
    private readonly survey: Survey,
    private readonly prefix: string,
    private readonly isProxyDeclared: boolean,
  ) {}

  async *pages(under: string): AsyncGenerator<StoredKey[]> {
    const { masters } = this.driver;
    try {
      yield* masters ? this.ofCluster(masters, under) : this.ofOneServer(under);
    } catch (error) {
      // The script has met a key whose slot is on its way to or from this node.
      if (/non local key/.test(String(error))) throw clusterChanged();
      if (!FORBIDDEN.test(String(error))) throw error;
      throw cannotList(
        'Redis refuses a command that it needs. Allow SCAN, GETRANGE and INFO, and on a Cluster ' +
          `CLUSTER NODES. Redis said: ${(error as Error).message}`,
      );
    }
  }

  private async *ofOneServer(under: string): AsyncGenerator<StoredKey[]> {
    await this.ruleOutProxy();
    // Each page has a new key to be routed by, so a shard that the survey missed may still show.
    const run: RunPage = (args) =>
      this.driver.run('eval', PAGE, { keys: [this.prefix + randomUUID()], args });
    yield* scan(run, await this.fullPrefix(), under);
  }

  private async *ofCluster(
    masters: () => Promise<ClusterNode[]>,
    under: string,
  ): AsyncGenerator<StoredKey[]> {
    // First, since it makes a lazy client connect and learn the nodes.
    const fullPrefix = await this.fullPrefix();
    const before = await this.settledLayout(masters);
    for (const node of before.masters) {
      yield* scan((args) => node.run(PAGE, args), fullPrefix, under);
    }
    // A key that moved to a node which had been scanned already would be missing.
    const after = await layoutOf(before.masters);
    if (after?.signature !== before.signature) throw clusterChanged();
  }

  private async settledLayout(masters: () => Promise<ClusterNode[]>): Promise<Layout> {
    const known = await masters()
      .then(layoutOf)
      .catch(() => undefined);
    if (known) return known;
    // An idle client keeps an old map until one of its commands is redirected.
    await this.survey.servers();
    await sleep(RELOAD_PAUSE);
    const reloaded = await layoutOf(await masters());
    if (!reloaded) throw clusterChanged();
    return reloaded;
  }

  /** The survey is a sample, so it cannot promise to reach every shard behind a proxy. */
  private async ruleOutProxy(): Promise<void> {
    const proxy = 'A listing cannot reach every server behind a proxy';
    if (this.isProxyDeclared) throw cannotList(`batch: false declares a proxy. ${proxy}.`);
    const servers = await this.survey.servers();
    if (servers.has(UNKNOWN)) {
      throw cannotList(
        'Redis does not let a script read INFO, so there may be a proxy that hides some servers. Allow INFO.',
      );
    }
    if (servers.size > 1) throw cannotList(`the client reaches ${servers.size} servers. ${proxy}.`);
  }

  /** With the client's `keyPrefix`, which a client puts before keys but not before a pattern. */
  private async fullPrefix(): Promise<string> {
    return String(await this.driver.run('eval', FULL_NAME, { keys: [this.prefix], args: [] }));
  }
}

async function* scan(run: RunPage, fullPrefix: string, under: string): AsyncGenerator<StoredKey[]> {
  const pattern = `${(fullPrefix + under).replace(/[\\*?[\]]/g, '\\$&')}*`;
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
    yield lines.map(storedKeyIn);
  } while (cursor !== '0');
}

function storedKeyIn(line: string): StoredKey {
  const [key, state, timeLeft] = line.split(' ') as [string, KeyState, string];
  return { key, state, timeLeft: Number(timeLeft) };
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

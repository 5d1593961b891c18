import { setTimeout as sleep } from 'node:timers/promises';
import type { RedisClient } from './client.js';
import {
  hasCode,
  type ClusterNode,
  type Driver,
  type ScriptCommand,
  type ScriptInput,
  type WaitingConnection,
} from './driver.js';

const REDIRECT_PAUSE = 25;
const MAX_REDIRECTS = 20;

/** Not `callBuffer`, whose command ioredis 5 loses under `enableAutoPipelining`. */
const METHODS = { eval: 'evalBuffer', evalSha: 'evalshaBuffer' } as const;

/** The members that the public type leaves out. */
interface Ioredis extends RedisClient {
  readonly options?: { enableAutoPipelining?: boolean };
  evalBuffer(...args: unknown[]): Promise<unknown>;
  evalshaBuffer(...args: unknown[]): Promise<unknown>;
  exists(key: unknown): Promise<unknown>;
  cluster(subcommand: 'NODES'): Promise<unknown>;
  nodes(role: 'master'): Ioredis[];
  connect(): Promise<void>;
  duplicate(...overrides: object[]): Ioredis;
}

export function ioredisDriver(given: RedisClient): Driver {
  const client = given as Ioredis;
  // Before 5.11, a Cluster groups automatic pipelines by a command's first argument, which for a
  // script is not its key, and then refuses the mix. It leaves an explicit pipeline alone.
  const needsOwnPipeline = client.isCluster && client.options?.enableAutoPipelining;
  return {
    isCluster: client.isCluster,
    run(command, script, input) {
      const call = callOf(command, script, input);
      if (needsOwnPipeline) return runPipeline(client, [call]).then(([reply]) => reply);
      const [method, ...args] = call;
      return client[method](...args);
    },
    openWaiting: (replicas, timeout) => openWaiting(client, replicas, timeout),
    masters: client.isCluster
      ? () => Promise.resolve(client.nodes('master').map(clusterNodeOf))
      : undefined,
  };
}

function clusterNodeOf(node: Ioredis): ClusterNode {
  return {
    run: (script, args) => node.evalBuffer(script, 0, ...args),
    clusterNodes: () => node.cluster('NODES').then(String),
  };
}

/**
 * WAIT counts only what its own connection wrote, so it goes in one pipeline with the script,
 * which ioredis sends to one node and does not resume on a new connection.
 */
function openWaiting(client: Ioredis, replicas: number, timeout: number): WaitingConnection {
  const lazy = { lazyConnect: true };
  const connection = client.isCluster ? client.duplicate([], lazy) : client.duplicate(lazy);
  // Its errors reach the callers, and the app's own client reports the same outage.
  connection.on('error', () => undefined);
  // Without an offline queue, a connection refuses commands while it opens.
  const opened = connection.connect().catch(() => undefined);
  const wait = [
    ['wait', replicas, timeout],
    // ioredis 6 resends a redirected write without its WAIT, unless the pipeline has a MULTI.
    ...(client.isCluster ? [['multi'], ['exec']] : []),
  ];

  return {
    async run(command, script, input) {
      await opened;
      const commands = [callOf(command, script, input), ...wait];
      for (let redirects = 0; ; redirects++) {
        try {
          const [replies, reached = 0] = await runPipeline(connection, commands);
          return { replies, reached: Number(reached) };
        } catch (error) {
          if (redirects === MAX_REDIRECTS || !hasCode(error, 'MOVED', 'ASK', 'TRYAGAIN')) {
            throw error;
          }
          // This pipeline follows no redirection. A single command does, and updates the slot map.
          await connection.exists(input.keys[0]);
          if (!hasCode(error, 'MOVED')) await sleep(REDIRECT_PAUSE);
        }
      }
    },
    close: () => connection.disconnect(),
  };
}

function callOf(
  command: ScriptCommand,
  script: string,
  { keys, args }: ScriptInput,
): [method: (typeof METHODS)[ScriptCommand], ...args: unknown[]] {
  return [METHODS[command], script, keys.length, ...keys, ...args];
}

/** Rejects if the first command fails. A later one that fails has no reply. */
async function runPipeline(client: Ioredis, commands: unknown[][]): Promise<unknown[]> {
  const results = (await client.pipeline(commands).exec()) ?? [];
  const error = results[0]?.[0];
  if (error) throw error;
  return results.map(([failure, reply]) => (failure ? undefined : reply));
}

import type { NodeRedisClient } from './client.js';
import type { ClusterNode, Driver, WaitingConnection } from './driver.js';

/** 36 is `RESP_TYPES.BLOB_STRING`. This takes the place of the app's own type mapping. */
const AS_BUFFERS = { 36: Buffer };

/** What `createClient` gives: one connection, where a Cluster, a Sentinel and a pool have several. */
interface SingleClient extends NodeRedisClient {
  readonly isPubSubActive: boolean;
  duplicate(): SingleClient;
  connect(): Promise<unknown>;
  wait(replicas: number, timeout: number): Promise<unknown>;
  on(event: 'error' | 'connect', listener: () => void): unknown;
  unref(): void;
  destroy(): void;
}

/** What `createCluster` gives. */
interface ClusterClient extends NodeRedisClient {
  readonly masters: readonly unknown[];
  nodeClient(node: unknown): Promise<{ sendCommand(args: string[]): Promise<unknown> }>;
}

export function nodeRedisDriver(client: NodeRedisClient): Driver {
  return {
    isCluster: isCluster(client),
    run: runnerOn(client),
    openWaiting: isSingle(client)
      ? (replicas, timeout) => openWaiting(client, replicas, timeout)
      : undefined,
    masters: isCluster(client) ? () => mastersOf(client) : undefined,
  };
}

function isCluster(client: NodeRedisClient): client is ClusterClient {
  return 'masters' in client;
}

function mastersOf(client: ClusterClient): Promise<ClusterNode[]> {
  const open = async (master: unknown): Promise<ClusterNode> => {
    const node = await client.nodeClient(master);
    return {
      run: (script, args) => node.sendCommand(['EVAL', script, '0', ...args]),
      clusterNodes: () => node.sendCommand(['CLUSTER', 'NODES']).then(String),
    };
  };
  return Promise.all(client.masters.map(open));
}

function isSingle(client: NodeRedisClient): client is SingleClient {
  return 'isPubSubActive' in client;
}

/** Not through `sendCommand`, which ignores `keyPrefix` and differs for each kind of client. */
function runnerOn(client: NodeRedisClient): Driver['run'] {
  const commands = client.withTypeMapping(AS_BUFFERS);
  return (command, script, { keys, args }) => commands[command](script, { keys, arguments: args });
}

function openWaiting(client: SingleClient, replicas: number, timeout: number): WaitingConnection {
  const connection = client.duplicate();
  const run = runnerOn(connection);
  let sockets = 0;
  connection.on('connect', () => sockets++);
  // Its errors reach the callers, and the app's own client reports the same outage.
  connection.on('error', () => undefined);
  const connect = (): Promise<unknown> => connection.connect().catch(() => undefined);
  let opened = connect();

  return {
    async run(command, script, input) {
      // node-redis gives a connection up for good, as after `socketTimeout`.
      if (!connection.isOpen) opened = connect();
      await opened;
      const [{ replies, socket }, reached] = await Promise.all([
        run(command, script, input).then((replies) => ({ replies, socket: sockets })),
        connection.wait(replicas, timeout).catch(() => 0),
      ]);
      // WAIT counts only what its own socket wrote, and node-redis may send it after a reconnection.
      return { replies, reached: socket === sockets ? Number(reached) : 0 };
    },
    close() {
      // node-redis 5 leaves a socket open if it was still connecting.
      connection.unref();
      if (connection.isOpen) connection.destroy();
    },
  };
}

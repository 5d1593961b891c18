import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { freePort, LOOPBACK } from './process.js';

export interface Proxy {
  readonly port: number;
  /** Asked for each reply. True loses it and cuts its connection, after the server has acted. */
  dropsReply: () => boolean;
  close(): void;
}

export async function startProxy(targetPort: number): Promise<Proxy> {
  const sockets = new Set<Socket>();
  const server = createServer({ noDelay: true }, (client) => {
    const upstream = connect({ port: targetPort, host: LOOPBACK, noDelay: true });
    for (const [socket, other] of [
      [client, upstream],
      [upstream, client],
    ] as const) {
      sockets.add(socket);
      socket
        .on('error', () => other.destroy())
        .on('close', () => sockets.delete(socket) && other.end());
    }
    client.pipe(upstream);
    upstream.on('data', (chunk) =>
      client.destroyed || proxy.dropsReply() ? client.destroy() : client.write(chunk),
    );
  });
  const proxy: Proxy = {
    port: await freePort(),
    dropsReply: () => false,
    close() {
      server.close();
      sockets.forEach((socket) => socket.destroy());
    },
  };
  await once(server.listen(proxy.port, LOOPBACK), 'listening');
  return proxy;
}

// Tells when a client is gone. A pipelined response has no socket until those before it have been
// sent, so Node neither closes nor destroys it when its connection closes.
import type { ServerResponse } from 'node:http';
import type { Socket } from 'node:net';

/** One listener serves a connection, since Node warns of a leak at the eleventh. */
const queues = new WeakMap<Socket, Set<() => void>>();

/** Whether the client has hung up. An HTTP/2 response leaves that to its stream. */
export function isGone(raw: ServerResponse & { stream?: { destroyed: boolean } }): boolean {
  return (raw.stream ?? raw).destroyed || awaitedConnection(raw)?.destroyed === true;
}

/** Calls `listener` once, when the response closes or the connection that it waits for does. */
export function onceClosed(raw: ServerResponse, listener: () => void): void {
  const connection = awaitedConnection(raw);
  const queue = connection && queueOf(connection);
  const onClose = (): void => {
    raw.off('close', onClose);
    queue?.delete(onClose);
    listener();
  };
  queue?.add(onClose);
  // Before the handler's own listeners, which may end the response.
  raw.prependListener('close', onClose);
}

function awaitedConnection(raw: ServerResponse): Socket | undefined {
  return raw.socket === null ? raw.req.socket : undefined;
}

function queueOf(connection: Socket): Set<() => void> {
  const known = queues.get(connection);
  if (known) return known;
  const queue = new Set<() => void>();
  queues.set(connection, queue);
  connection.prependListener('close', () => queue.forEach((onClose) => onClose()));
  return queue;
}

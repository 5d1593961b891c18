// Tells when a client has stopped waiting. A pipelined response has no socket until those before it have been
// sent, so Node neither closes nor destroys it when its connection closes.
import type { ServerResponse } from 'node:http';
import type { Socket } from 'node:net';

/** One listener serves a connection, since Node warns of a leak at the eleventh. */
const closeListeners = new WeakMap<Socket, Set<() => void>>();

/** Whether the client has hung up. An HTTP/2 response leaves that to its stream. */
export function isGone(raw: ServerResponse & { stream?: { destroyed: boolean } }): boolean {
  return (raw.stream ?? raw).destroyed || awaitedConnection(raw)?.destroyed === true;
}

/** Whether connect-timeout has fired on this request. */
export function isMarkedTimedOut(raw: ServerResponse): boolean {
  return (raw.req as { timedout?: boolean }).timedout === true;
}

/** Calls `listener` once, when the response closes or the connection that it waits for does. */
export function onceClosed(raw: ServerResponse, listener: () => void): void {
  const connection = awaitedConnection(raw);
  const listeners = connection && watchConnection(connection);
  const onClose = (): void => {
    raw.off('close', onClose);
    listeners?.delete(onClose);
    listener();
  };
  listeners?.add(onClose);
  // Before the handler's own listeners, which may end the response.
  raw.prependListener('close', onClose);
}

/** The connection on which a pipelined response waits for its turn. */
function awaitedConnection(raw: ServerResponse): Socket | undefined {
  return raw.socket === null ? raw.req.socket : undefined;
}

function watchConnection(connection: Socket): Set<() => void> {
  const known = closeListeners.get(connection);
  if (known) return known;
  const listeners = new Set<() => void>();
  closeListeners.set(connection, listeners);
  connection.prependListener('close', () => listeners.forEach((onClose) => onClose()));
  return listeners;
}

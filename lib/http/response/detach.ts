import type { OutgoingHttpHeader, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { LiveHead } from './head.js';

const LATE_STATUS = Symbol('idempotency late status');
type Detached = ServerResponse & { [LATE_STATUS]?: number };

/** The status that the handler has set, even if the client was sent another. */
export function handlerStatus(raw: Detached): number {
  return raw[LATE_STATUS] ?? raw.statusCode;
}

/** Whether a failure has been sent, or is on its way: Fastify's hooks may delay one, so a new status counts too. */
export function isFailing(raw: ServerResponse, earlierStatus: number): boolean {
  return raw.statusCode >= 400 && (raw.headersSent || raw.statusCode !== earlierStatus);
}

/**
 * Something else, such as a timeout, has sent this response while the handler still runs. If the
 * handler's next `setHeader` threw, work that succeeded would look failed, and would run again.
 * So the response becomes a scratch copy that starts from `head` and sends nothing.
 */
export function detach(raw: Detached, head: LiveHead): void {
  const headers: OutgoingHttpHeaders = { ...head.headers };
  // Access logs read the status a moment from now, and must find the one that was sent.
  let visibleStatus = raw.statusCode;
  raw[LATE_STATUS] = head.status;
  Object.defineProperty(raw, 'statusCode', {
    get: () => visibleStatus,
    set: (status: number) => (visibleStatus = raw[LATE_STATUS] = status),
  });

  const set = (name: string, value: OutgoingHttpHeader): ServerResponse => {
    headers[name.toLowerCase()] = value;
    return raw;
  };
  Object.assign(raw, {
    setHeader: set,
    appendHeader: (name: string, value: string | string[]) =>
      set(name, [headers[name.toLowerCase()] ?? [], value].flat().map(String)),
    removeHeader: (name: string) => Reflect.deleteProperty(headers, name.toLowerCase()),
    getHeader: (name: string) => headers[name.toLowerCase()],
    hasHeader: (name: string) => name.toLowerCase() in headers,
    getHeaders: () => ({ ...headers }),
  });
  mute(raw, ['writeHead', 'flushHeaders', 'write', 'end']);
}

/** Turns methods into no-ops that can be chained. */
export function mute(target: object, methods: readonly string[]): void {
  const ignore = (): object => target;
  for (const method of methods) (target as Record<string, unknown>)[method] = ignore;
}

import {
  validateHeaderName,
  validateHeaderValue,
  type OutgoingHttpHeaders,
  type ServerResponse,
} from 'node:http';
import type { Head } from '../../engine/record.js';

/** A response's status and all its headers at one moment, with names in lower case. */
export interface LiveHead {
  readonly status: number;
  readonly headers: OutgoingHttpHeaders;
}

const NEVER_STORED = new Set([
  'set-cookie',
  'date',
  // Worked out again from the body.
  'content-length',
  // Hop by hop.
  'connection',
  'keep-alive',
  'proxy-authenticate',
  'proxy-authorization',
  'proxy-connection',
  'te',
  'trailer',
  'transfer-encoding',
  'upgrade',
]);

/** A replay has the first body, so it needs that body's description, whoever wrote it. */
const DESCRIBES_BODY =
  /^(?:content-(?:type|language|encoding|disposition|location|range|digest)|etag|last-modified)$/;

/** Copies the lists in a result of `getHeaders()`. They are Node's own, and `appendHeader` would change them. */
export function snapshotHeaders(headers: OutgoingHttpHeaders): OutgoingHttpHeaders {
  for (const name in headers) {
    const value = headers[name];
    if (Array.isArray(value)) headers[name] = [...value];
  }
  return headers;
}

/** The status, and the headers that changed since `earlier`. The rest (CORS, request ids, rate limits) is fresh on a replay. */
export function headToStore(
  earlier: OutgoingHttpHeaders,
  { status, headers: now }: LiveHead,
): Head {
  const namedByConnection = now.connection
    ?.toString()
    .toLowerCase()
    .split(/\s*,\s*/);
  const headers: Record<string, string | string[]> = {};
  for (const name in now) {
    const value = now[name];
    if (value === undefined || NEVER_STORED.has(name) || namedByConnection?.includes(name)) {
      continue;
    }
    const isUnchanged = name in earlier && String(value) === String(earlier[name]);
    if (isUnchanged && !DESCRIBES_BODY.test(name)) continue;
    headers[name] = Array.isArray(value) ? value.map(String) : String(value);
  }
  for (const name in earlier) {
    if (now[name] === undefined && !NEVER_STORED.has(name)) headers[name] = [];
  }
  return { status, headers };
}

/** Whether Node will accept this head. If not, it must throw at the writer, so nothing may be held back. */
export function isSendable(
  status: number,
  message: string | undefined,
  headers: OutgoingHttpHeaders,
): boolean {
  try {
    if (message) validateHeaderValue('status', message);
    for (const name in headers) {
      validateHeaderName(name);
      validateHeaderValue(name, headers[name] as string);
    }
    return status >= 100 && status <= 999;
  } catch {
    return false;
  }
}

export function isBodiless(status: number): boolean {
  return status === 204 || status === 304;
}

/** The headers that `writeHead` was given, as an object, a flat list or a list of pairs. */
export function headersInArguments(args: unknown[]): OutgoingHttpHeaders {
  const given = args.find((arg): arg is object => typeof arg === 'object' && arg !== null) ?? {};
  const flat: unknown[] =
    Array.isArray(given) && !Array.isArray(given[0])
      ? given
      : (Array.isArray(given) ? given : Object.entries(given)).flat();
  const headers: Record<string, string | string[]> = {};
  for (let index = 0; index < flat.length; index += 2) {
    const name = String(flat[index]).toLowerCase();
    const value = flat[index + 1] as string | string[];
    const repeated = headers[name];
    headers[name] = repeated === undefined ? value : [repeated, value].flat();
  }
  return headers;
}

/** The reason phrase that the app has set. HTTP/2 has none, and warns of a read. */
export function readStatusMessage(raw: ServerResponse): string | undefined {
  return Object.hasOwn(raw, 'statusMessage') ? raw.statusMessage : undefined;
}

import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import type { IncomingMessage } from 'node:http';
import { brotliDecompressSync, unzipSync } from 'node:zlib';
import type { Fact } from '../../identity/context.js';
import type { HandlerRules } from '../../identity/selectors.js';
import type { Runtime } from '../../runtime.js';
import { digest, fingerprintOf } from '../../identity/fingerprint.js';
import { rawOf, type HttpRequest } from './request.js';

/** A string may lack its closing quote, or the search would start again at each quote inside it. */
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"?|-?\d[\d.eE+-]*/g;
const LONG_INTEGER = /^(-?\d{16,})(?:\.0+)?$/;

/** Node tells this channel of each request, before any of its body. */
const REQUEST_START = 'http.server.request.start';

/** The chunks of each JSON body, unless it is too large. */
const bodies = new WeakMap<object, Buffer[] | undefined>();
const keeping = new WeakSet<Runtime>();

/** A parser drops the text that it has read, and with it the digits that it rounded. So this refers to the chunks. */
export function keepJsonBodies(runtime: Runtime): void {
  if (keeping.has(runtime)) return;
  keeping.add(runtime);
  const onRequest = (message: unknown): void => {
    const { request } = message as { request: IncomingMessage };
    if (!request.headers['content-type']?.includes('json') || bodies.has(request)) return;
    const push = request.push.bind(request);
    let room = runtime.configuration.snapshot.maxRequestSize;
    bodies.set(request, []);
    request.push = (chunk: Buffer | null): boolean => {
      if (chunk && (room -= chunk.length) < 0) bodies.set(request, undefined);
      else if (chunk) bodies.get(request)?.push(chunk);
      return push(chunk);
    };
  };
  subscribe(REQUEST_START, onRequest);
  runtime.cleanUps.add(() => unsubscribe(REQUEST_START, onRequest));
}

/**
 * `JSON.parse` rounds an integer past 2^53, so that two ids may become one. Where `parts` hold such a number,
 * the digits that were sent count as well: in the fingerprint if the request has a `rawBody`, and otherwise as a fact.
 */
export function fingerprintExactly(
  { name, log, settings }: HandlerRules,
  parts: readonly unknown[],
  request: HttpRequest | undefined,
): { fingerprint: string; facts: Fact[] } {
  const suspects = new Set<number>();
  const fingerprint = fingerprintOf(parts, (number) => suspects.add(number));
  if (suspects.size === 0 || !request) return { fingerprint, facts: [] };
  const digitsIn = (bytes: Buffer): string[] | undefined =>
    lostDigits(new TextDecoder().decode(bytes), suspects);
  if (Buffer.isBuffer(request.rawBody)) {
    const digits = digitsIn(request.rawBody);
    return { fingerprint: digits ? fingerprintOf([fingerprint, digits]) : fingerprint, facts: [] };
  }
  const sent = sentBody(request, settings.maxRequestSize);
  if (sent) return { fingerprint, facts: [{ kind: 'n', value: digitsIn(sent) }] };
  log.warnOnce(
    `A request to ${name} has an integer past 2^53, and its text could not be read, so two ids may look alike. ` +
      'Send such ids as text, or set rawBody: true.',
  );
  return { fingerprint, facts: [] };
}

function sentBody(request: HttpRequest, maxOutputLength: number): Buffer | undefined {
  const chunks = bodies.get(rawOf(request));
  const encoding = request.headers['content-encoding']?.toLowerCase() ?? 'identity';
  if (!chunks || encoding === 'identity') return chunks && Buffer.concat(chunks);
  try {
    const decode = encoding === 'br' ? brotliDecompressSync : unzipSync;
    return decode(Buffer.concat(chunks), { maxOutputLength });
  } catch {
    return undefined;
  }
}

/** Each rounded integer with its path, sorted so that the order of properties does not count. */
function lostDigits(json: string, suspects: Set<number>): string[] | undefined {
  // Every other string and number becomes null, so that only those integers are left as strings.
  const skeleton = json.replace(STRING_OR_NUMBER, (token, at: number) => {
    if (isName(json, at + token.length)) return token;
    const digits = LONG_INTEGER.exec(token)?.[1];
    return digits && suspects.has(Number(digits)) && !isExact(digits) ? `"${digits}"` : 'null';
  });
  try {
    const found = stringsIn(JSON.parse(skeleton), '', []);
    return found.length > 0 ? found.sort() : undefined;
  } catch {
    // The app's own parser read it, and it is not JSON.
    return undefined;
  }
}

function isName(json: string, end: number): boolean {
  const colon = /\s*:/y;
  colon.lastIndex = end;
  return colon.test(json);
}

function isExact(digits: string): boolean {
  const number = Number(digits);
  return Number.isFinite(number) && String(BigInt(number)) === digits;
}

/** The path is a digest, or one long name would be copied for every integer below it. */
function stringsIn(value: unknown, path: string, found: string[]): string[] {
  if (typeof value === 'string') found.push(`${path} ${value}`);
  if (typeof value !== 'object' || value === null) return found;
  for (const [name, field] of Object.entries(value)) {
    if (field !== null) stringsIn(field, digest(JSON.stringify([path, name])), found);
  }
  return found;
}

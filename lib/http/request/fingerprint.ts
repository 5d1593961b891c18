// The fingerprint of a request or a mutation. `JSON.parse` rounds an integer past 2^53, so that two ids may become
// one. Where the content has such a number, the digits that were sent are found again, and compared too.
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import type { IncomingMessage } from 'node:http';
import { brotliDecompressSync, unzipSync } from 'node:zlib';
import type { CallerId, Comparison } from '../../identity/build-call.js';
import { createEntry, type ContextEntry } from '../../identity/context.js';
import { canonical, digest, fingerprintOf } from '../../identity/fingerprint.js';
import type { HandlerRules } from '../../identity/selectors.js';
import type { Runtime } from '../../runtime.js';
import { rawOf, type HttpRequest } from './request.js';

/** What is compared of a request or a mutation, besides its caller. */
export interface RequestContent {
  /** As canonical JSON, one line for each part. */
  readonly text: string;
  /** Its numbers past 2^53. */
  readonly unsafeIntegers: ReadonlySet<number>;
}

export function writeContent(parts: readonly unknown[]): RequestContent {
  const unsafeIntegers = new Set<number>();
  const lines = parts.map((part) => canonical(part, (number) => unsafeIntegers.add(number)));
  return { text: lines.join('\n'), unsafeIntegers };
}

/** A hash of the content and of the credentials, which only a caller with no scope has. */
export function fingerprintRequest(
  rules: HandlerRules,
  { credentials, formerCredentials }: CallerId,
  { text, unsafeIntegers }: RequestContent,
  request: HttpRequest | undefined,
): Required<Comparison> {
  const { digits, entries = [] } =
    request && unsafeIntegers.size > 0 ? compareDigits(rules, request, unsafeIntegers) : {};
  const hash = (caller: unknown): string => {
    const rounded = digest(`${text}\n${canonical(caller)}`);
    return digits ? fingerprintOf([rounded, digits]) : rounded;
  };
  const fingerprint = hash(credentials);
  const former = formerCredentials && hash(formerCredentials);
  return { fingerprint, accepts: (stored) => stored === fingerprint || stored === former, entries };
}

/** The digits that were sent go into the fingerprint if the request has a `rawBody`, and otherwise into the context. */
function compareDigits(
  { name, log, settings }: HandlerRules,
  request: HttpRequest,
  unsafeIntegers: ReadonlySet<number>,
): { digits?: string[]; entries?: ContextEntry[] } {
  if (Buffer.isBuffer(request.rawBody)) {
    return { digits: findLostDigits(request.rawBody, unsafeIntegers) };
  }
  const sent = keptBodyOf(request, settings.maxRequestSize);
  if (sent) return { entries: [createEntry('digits', findLostDigits(sent, unsafeIntegers))] };
  log.warnOnce(
    `A request to ${name} has an integer past 2^53, which JavaScript rounds, and its exact digits could not be read. ` +
      "So a request with another id may get this one's response. Send such ids as text, or set rawBody: true in NestFactory.create().",
  );
  return {};
}

/** Node tells this channel of each request, before any of its body. */
const REQUEST_START = 'http.server.request.start';

/** Gives the chunks of a JSON body, unless it is too large. A function, so that a log of the request shows none. */
const CHUNKS = Symbol('idempotency body');
type KeptRequest = IncomingMessage & { [CHUNKS]?: () => Buffer[] | undefined };

const subscribed = new WeakSet<Runtime>();

/** Keeps each JSON body's chunks for as long as its request lives, since a parser drops the text that it has read. */
export function keepJsonBodies(runtime: Runtime): void {
  if (subscribed.has(runtime)) return;
  subscribed.add(runtime);
  const onRequest = (message: unknown): void => {
    const { request } = message as { request: KeptRequest };
    if (!request.headers['content-type']?.includes('json') || CHUNKS in request) return;
    const push = request.push.bind(request);
    let room = runtime.configuration.snapshot.maxRequestSize;
    let chunks: Buffer[] | undefined = [];
    // Not assigned directly. V8 would keep such functions, and all that they hold, until a full garbage collection.
    const read = (): Buffer[] | undefined => chunks;
    const keep = (chunk: Buffer | null): boolean => {
      if (chunk && (room -= chunk.length) < 0) chunks = undefined;
      else if (chunk) chunks?.push(chunk);
      return push(chunk);
    };
    request[CHUNKS] = read;
    request.push = keep;
  };
  subscribe(REQUEST_START, onRequest);
  runtime.cleanUps.add(() => unsubscribe(REQUEST_START, onRequest));
}

function keptBodyOf(request: HttpRequest, maxOutputLength: number): Buffer | undefined {
  const chunks = (rawOf(request) as KeptRequest)[CHUNKS]?.();
  const encoding = request.headers['content-encoding']?.toLowerCase() ?? 'identity';
  if (!chunks || encoding === 'identity') return chunks && Buffer.concat(chunks);
  try {
    const decode = encoding === 'br' ? brotliDecompressSync : unzipSync;
    return decode(Buffer.concat(chunks), { maxOutputLength });
  } catch {
    return undefined;
  }
}

/** A string may lack its closing quote, or the search would start again at each quote inside it. */
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"?|-?\d[\d.eE+-]*/g;
const LONG_INTEGER = /^(-?\d{16,})(?:\.0+)?$/;

/** Each rounded integer with its path, sorted so that the order of properties does not count. */
function findLostDigits(body: Buffer, unsafeIntegers: ReadonlySet<number>): string[] | undefined {
  const json = new TextDecoder().decode(body);
  // Every other string and number becomes null, so that only those integers are left as strings.
  const skeleton = json.replace(STRING_OR_NUMBER, (token, at: number) => {
    if (isPropertyName(json, at + token.length)) return token;
    const digits = LONG_INTEGER.exec(token)?.[1];
    return digits && unsafeIntegers.has(Number(digits)) && !isExact(digits)
      ? `"${digits}"`
      : 'null';
  });
  try {
    const found = collectStrings(JSON.parse(skeleton), '', []);
    return found.length > 0 ? found.sort() : undefined;
  } catch {
    // The app's own parser read it, and it is not JSON.
    return undefined;
  }
}

function isPropertyName(json: string, end: number): boolean {
  const colon = /\s*:/y;
  colon.lastIndex = end;
  return colon.test(json);
}

function isExact(digits: string): boolean {
  const number = Number(digits);
  return Number.isFinite(number) && String(BigInt(number)) === digits;
}

/** The path is a digest, or one long name would be copied for every integer below it. */
function collectStrings(value: unknown, path: string, found: string[]): string[] {
  if (typeof value === 'string') found.push(`${path} ${value}`);
  if (typeof value !== 'object' || value === null) return found;
  for (const [name, field] of Object.entries(value)) {
    if (field !== null) collectStrings(field, digest(JSON.stringify([path, name])), found);
  }
  return found;
}

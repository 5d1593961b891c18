// Reads a body that nothing has read yet, and leaves it in its stream for the app's parser or handler.
import type { IncomingHttpHeaders } from 'node:http';
import { parse as parseForm } from 'node:querystring';
import type { Readable } from 'node:stream';
import { scheduler } from 'node:timers/promises';
import { promisify } from 'node:util';
import { brotliDecompress, unzip } from 'node:zlib';
import { refuse } from '../../errors.js';
import { mediaTypeOf, rawOf, type HttpRequest } from './request.js';

/** The client hung up while its body was being read. Express and Fastify answer with `statusCode`. */
export class BodyCutShort extends Error {
  readonly statusCode = 400;
}

export function isRead(stream: Readable): boolean {
  return stream.readableDidRead || stream.readableEnded || stream.readableFlowing === true;
}

/** Like `peek`, but refuses a body that is declared too large before any of it is read. */
export async function peekBody(
  stream: Readable,
  headers: IncomingHttpHeaders,
  limit: number,
): Promise<Buffer> {
  if (Number(headers['content-length']) > limit) throw tooLarge(limit);
  // An empty body may end in this same tick. A listener that was there by then would make it emit 'end'.
  if ('transfer-encoding' in headers) await scheduler.yield();
  return peek(stream, limit);
}

function tooLarge(limit: number): Error {
  return refuse.tooLarge(`has a body of more than ${limit} bytes`);
}

/** Reads a stream to its last byte and puts it all back, so that the handler can read it too. */
export function peek(stream: Readable, limit: number): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const chunks: Buffer[] = [];
    let size = 0;

    const stop = (): void =>
      void stream.off('readable', read).off('close', abort).off('error', abort);
    const abort = (cause?: unknown): void => {
      stop();
      reject(new BodyCutShort('The request body was cut short.', { cause }));
    };
    const read = (): void => {
      // Reading an empty stream that has ended would emit 'end' before the handler listens.
      while (stream.readableLength > 0) {
        const chunk = Buffer.from(stream.read() as string, stream.readableEncoding ?? undefined);
        size += chunk.length;
        chunks.push(chunk);
      }
      if (size > limit) {
        stop();
        stream.resume();
        reject(tooLarge(limit));
      } else if (hasArrived(stream)) {
        stop();
        const bytes = Buffer.concat(chunks);
        stream.unshift(
          stream.readableEncoding ? bytes.toString(stream.readableEncoding) : bytes,
          stream.readableEncoding ?? undefined,
        );
        resolve(bytes);
      }
    };

    if (stream.destroyed) return abort();
    if (hasArrived(stream)) return read();
    stream.on('readable', read).on('close', abort).on('error', abort);
  });
}

/** No public property says this before 'end' is emitted, and by then `unshift` is too late. */
function hasArrived(stream: Readable): boolean {
  return (stream as Readable & { _readableState: { ended: boolean } })._readableState.ended;
}

const PREVIEW = Symbol('idempotency body preview');

export const FORM_TYPE = 'application/x-www-form-urlencoded';

const PARSERS = new Map<string, (text: string) => unknown>([
  ['application/json', JSON.parse],
  // With no limit on fields, or those past it would not count.
  [FORM_TYPE, (text) => parseForm(text, '&', '=', { maxKeys: 0 })],
]);

const DECODERS = new Map([
  ['gzip', promisify(unzip)],
  ['deflate', promisify(unzip)],
  ['br', promisify(brotliDecompress)],
]);

/**
 * Middleware may run before the body parser. So that the key and the fingerprint do not depend on that
 * order, this gives a view of the request with a JSON or form body parsed. The request itself stays unread.
 */
export async function withBodyPreview(request: HttpRequest, limit: number): Promise<HttpRequest> {
  return (await previewBody(request, limit)) ?? request;
}

/** That view, or undefined if the body has been read or has another type. A type that matches `alsoJson` is read as JSON. */
export function previewBody(
  request: HttpRequest,
  limit: number,
  alsoJson?: RegExp,
): Promise<HttpRequest> | undefined {
  if (isRead(rawOf(request))) return undefined;
  const type = mediaTypeOf(request);
  const parse = alsoJson?.test(type) ? JSON.parse : PARSERS.get(type);
  return parse && peekAndParse(request, parse, limit);
}

export function isPreview(request: HttpRequest): boolean {
  return PREVIEW in request;
}

export function withoutPreview(request: HttpRequest): HttpRequest {
  return isPreview(request) ? (Object.getPrototypeOf(request) as HttpRequest) : request;
}

async function peekAndParse(
  request: HttpRequest,
  parse: (text: string) => unknown,
  limit: number,
): Promise<HttpRequest> {
  const sent = await peekBody(rawOf(request), request.headers, limit);
  const decode = DECODERS.get(request.headers['content-encoding']?.toLowerCase() ?? '');
  try {
    const rawBody = decode ? await decode(sent, { maxOutputLength: limit }) : sent;
    const text = new TextDecoder('utf-8', { fatal: true }).decode(rawBody);
    // This throws for escapes that are not UTF-8, which the form parser would all turn into one character.
    if (parse !== JSON.parse) decodeURIComponent(text);
    return createView(request, parse(text), rawBody);
  } catch {
    // A malformed body is compared by its bytes, and the app's parser decides whether to refuse it.
    return createView(request, sent, sent);
  }
}

function createView(request: HttpRequest, body: unknown, rawBody: Buffer): HttpRequest {
  return Object.create(request, {
    [PREVIEW]: { value: true },
    body: { value: body },
    rawBody: { value: rawBody },
  }) as HttpRequest;
}

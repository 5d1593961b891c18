// What `fingerprint: true` compares: a request's query and body, in a form that does not depend on the app's parser.
import { Readable } from 'node:stream';
import { misuse } from '../../errors.js';
import { isPlainObject } from '../../identity/fingerprint.js';
import { rawOf, splitUrl, type HttpRequest } from './request.js';
import { isPreview, isRead, peekBody } from './unread-body.js';
import { describeFields, describeParts, describeUploads, uploadsOf } from './uploads.js';

export async function readQueryAndBody(request: HttpRequest, limit: number): Promise<unknown[]> {
  const query = sortedQuery(splitUrl(request).search);
  const body = isParsed(request) ? unlessEmpty(request.body) : await readBody(request, limit);
  return [query, body];
}

/** Decoded byte by byte, since `URLSearchParams` turns all ill-formed UTF-8 into one character. */
function sortedQuery(search: string): string[][] | undefined {
  if (search.length <= 1) return undefined;
  const asLatin1 = search.replace(/%([89a-f][\da-f])/gi, (_, hex: string) =>
    String.fromCharCode(parseInt(hex, 16)),
  );
  const parameters = new URLSearchParams(asLatin1);
  parameters.sort();
  return [...parameters];
}

/** Whether `request.body` has all that there is to compare. */
function isParsed(request: HttpRequest): boolean {
  if (request.headers['content-length'] === '0' || isPreview(request)) return true;
  const body = bodyOf(request);
  return (
    body !== undefined &&
    !(body instanceof Readable) &&
    !isMultipart(request) &&
    isRead(rawOf(request))
  );
}

/** Express 4's parsers set the body to `{}` even when they pass it by, and mark it only when they have read it. */
function bodyOf(request: HttpRequest): unknown {
  const { body, headers } = request;
  const isDefault =
    'param' in request &&
    !('_body' in request) &&
    isPlainObject(body) &&
    Object.keys(body).length === 0 &&
    !/json|form/i.test(headers['content-type'] ?? '');
  return isDefault ? undefined : body;
}

/** Parsers disagree on what an empty body is, so each of their forms becomes undefined. */
function unlessEmpty(body: unknown): unknown {
  const isEmpty =
    body === '' ||
    body instanceof Readable ||
    (Buffer.isBuffer(body)
      ? body.length === 0
      : isPlainObject(body) && Object.keys(body).length === 0);
  return isEmpty ? undefined : body;
}

/** A body that nothing has read yet, a multipart form, or a body that the app has kept as bytes. */
async function readBody(request: HttpRequest, limit: number): Promise<unknown> {
  const { rawBody, headers } = request;
  const body = bodyOf(request);
  const stream = body instanceof Readable ? body : rawOf(request);
  if (!isRead(stream)) return describeBytes(request, await peekBody(stream, headers, limit));

  const uploads = uploadsOf(request);
  const parsed = body instanceof Readable ? undefined : body;
  if (
    isMultipart(request) &&
    !Buffer.isBuffer(parsed) &&
    (uploads.length > 0 || parsed !== undefined)
  ) {
    return [
      'form',
      unlessEmpty(await describeFields(parsed)),
      await describeUploads(uploads, limit),
    ];
  }
  const bytes = parsed ?? rawBody;
  if (bytes !== undefined) {
    return Buffer.isBuffer(bytes) ? describeBytes(request, bytes) : unlessEmpty(bytes);
  }
  const declaresBody = 'content-length' in headers || 'transfer-encoding' in headers;
  if (!stream.readableDidRead && (stream.readableEnded || !declaresBody)) return undefined;
  throw misuse(
    'Something read the request body and left neither request.body nor request.rawBody, so it cannot be compared. ' +
      'Set fingerprint on this route to the data that a retry must repeat.',
  );
}

function describeBytes(request: HttpRequest, bytes: Buffer): unknown {
  const parts = isMultipart(request) && describeParts(bytes, request.headers['content-type'] ?? '');
  return parts ? ['parts', parts] : unlessEmpty(bytes);
}

function isMultipart({ headers }: HttpRequest): boolean {
  return /^multipart\//i.test(headers['content-type'] ?? '');
}

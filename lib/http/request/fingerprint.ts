import { Readable } from 'node:stream';
import { misuse } from '../../errors.js';
import { isPlainObject } from '../../identity/fingerprint.js';
import { pickFingerprint, type HandlerRules } from '../../identity/selectors.js';
import { andThen, type MaybeAsync } from '../../maybe-async.js';
import { isPreview, isRead, peekBody } from './unread-body.js';
import { describeFields, describeParts, describeUploads, uploadsOf } from './uploads.js';
import { hasBody, rawOf, splitUrl, type HttpRequest } from './request.js';

/** What is compared of a request, besides its caller. A promise only where a body has to be read first, or the selector is async. */
export function comparedParts(
  rules: HandlerRules,
  inputs: readonly [request: HttpRequest, context?: unknown],
  target: string,
  isHeaderKey: boolean,
): MaybeAsync<unknown[]> {
  const [request] = inputs;
  const { fingerprint, maxRequestSize } = rules.settings;
  const { search } = splitUrl(request);
  if (fingerprint !== true) {
    const hasContent = hasBody(request) || search.length > 1;
    const picking = fingerprint === false ? undefined : pickFingerprint(rules, inputs, hasContent);
    // Header keys share one namespace, so the route always counts for them.
    return andThen(picking, (picked) => ['picked', isHeaderKey ? target : undefined, picked]);
  }
  const finish = (content: unknown): unknown[] => [target, sortedQuery(search), content];
  return isParsed(request)
    ? finish(contentOf(request.body))
    : readContent(request, maxRequestSize).then(finish);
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

/** Parsers disagree on what an empty body is. */
function contentOf(body: unknown): unknown {
  const isEmpty =
    body === '' ||
    body instanceof Readable ||
    (Buffer.isBuffer(body)
      ? body.length === 0
      : isPlainObject(body) && Object.keys(body).length === 0);
  return isEmpty ? undefined : body;
}

async function readContent(request: HttpRequest, limit: number): Promise<unknown> {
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
    return ['form', contentOf(await describeFields(parsed)), await describeUploads(uploads, limit)];
  }
  const bytes = parsed ?? rawBody;
  if (bytes !== undefined) {
    return Buffer.isBuffer(bytes) ? describeBytes(request, bytes) : contentOf(bytes);
  }
  const declaresBody = 'content-length' in headers || 'transfer-encoding' in headers;
  if (!stream.readableDidRead && (stream.readableEnded || !declaresBody)) return undefined;
  throw misuse(
    'Something read the request body and left neither request.body nor request.rawBody, so it cannot be compared. ' +
      'Set fingerprint on this route.',
  );
}

function describeBytes(request: HttpRequest, bytes: Buffer): unknown {
  const parts = isMultipart(request) && describeParts(bytes, request.headers['content-type'] ?? '');
  return parts ? ['parts', parts] : contentOf(bytes);
}

function isMultipart({ headers }: HttpRequest): boolean {
  return /^multipart\//i.test(headers['content-type'] ?? '');
}

import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { rm, stat } from 'node:fs/promises';
import { basename } from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { misuse } from '../../core/errors.js';
import { digest } from '../../core/identity/fingerprint.js';
import type { HttpRequest } from './request.js';
import { peek } from './unread-body.js';

/** A file as Multer and Nest's Fastify upload interceptors describe it. */
interface Upload {
  readonly fieldname: string;
  readonly originalname: string;
  readonly buffer?: Buffer;
  readonly path?: string;
  readonly stream?: Readable;
}

/** A part as @fastify/multipart attaches it to the body. It refers to its siblings, in a cycle. */
interface AttachedPart {
  readonly fields: unknown;
  readonly filename?: string;
  readonly value?: unknown;
  toBuffer?(): Promise<Buffer>;
}

export function uploadsOf({ file, files }: HttpRequest): Upload[] {
  // Under @fastify/multipart these are functions until an interceptor has run.
  const many: unknown[] =
    typeof files === 'object' && files !== null ? Object.values(files).flat() : [];
  return (typeof file === 'object' && file !== null ? [file, ...many] : many) as Upload[];
}

export function describeUploads(uploads: Upload[], limit: number): Promise<string[][]> {
  // The sort is stable, so files of one field keep their order.
  const sorted = uploads.toSorted(
    (a, b) => Number(a.fieldname > b.fieldname) - Number(a.fieldname < b.fieldname),
  );
  return Promise.all(
    sorted.map(async (file) => [file.fieldname, file.originalname, await contentOf(file, limit)]),
  );
}

async function contentOf({ buffer, path, stream }: Upload, limit: number): Promise<string> {
  if (buffer) return digest(buffer);
  if (path) {
    const hash = createHash('sha256');
    await pipeline(createReadStream(path), hash);
    return (hash.read() as Buffer).toString('base64url');
  }
  if (stream && !stream.readableDidRead) return digest(await peek(stream, limit));
  throw misuse(
    "An upload's content is neither in memory nor on disk, so it cannot be compared. Set fingerprint on this route.",
  );
}

/** The body with each attached part reduced to its name and content. */
export async function describeFields(body: unknown): Promise<unknown> {
  if (Array.isArray(body)) return Promise.all(body.map(describeFields));
  if (typeof body !== 'object' || body === null || ArrayBuffer.isView(body)) return body;
  if ('fieldname' in body && typeof (body as Partial<AttachedPart>).fields === 'object') {
    const part = body as unknown as AttachedPart;
    return part.toBuffer ? [part.filename, await part.toBuffer()] : part.value;
  }
  const entries = Object.entries(body).map(
    async ([name, field]) => [name, await describeFields(field)] as const,
  );
  return Object.fromEntries(await Promise.all(entries));
}

/** The parts of a multipart body that nothing has parsed, without the random boundary. */
export function describeParts(bytes: Buffer, contentType: string): string[] | undefined {
  const [, quoted, bare] = /;\s*boundary=(?:"([^"]+)"|([^;\s]+))/i.exec(contentType) ?? [];
  const boundary = quoted ?? bare;
  if (boundary === undefined) return undefined;
  return `\r\n${bytes.toString('latin1')}`.split(`\r\n--${boundary}`).map((part) => digest(part));
}

/** The kernel stamps files from a clock that lags by up to this many milliseconds. */
const FILE_CLOCK_LAG = 10;

/**
 * Deletes the files of a request whose handler will not run, if they are new and have Multer's
 * random names. Any other may have replaced the first request's file, and be the only copy.
 */
export function discardUploads(request: HttpRequest, startedAt: number): void {
  for (const { path } of uploadsOf(request)) {
    if (!path || !/^[\da-f]{32}$/.test(basename(path))) continue;
    stat(path)
      .then(({ birthtimeMs }) => (birthtimeMs >= startedAt - FILE_CLOCK_LAG ? rm(path) : undefined))
      .catch(() => undefined);
  }
}

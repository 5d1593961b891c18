// What a multipart form is compared by: its files, its parsed fields, or its raw parts if nothing has parsed it.
import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { rm, stat } from 'node:fs/promises';
import { basename } from 'node:path';
import type { Readable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { Semaphore } from 'async-mutex';
import { misuse, refuse } from '../../errors.js';
import { checkDepth, digest, membersOf, SparseArray } from '../../identity/fingerprint.js';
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

/** Every request shares these, so that uploads cannot use up the process's file descriptors. */
const openFiles = new Semaphore(16);

/** Fewer, so that one large request does not make all others wait. */
const OPEN_FILES_PER_REQUEST = 4;

export function uploadsOf({ file, files }: HttpRequest): Upload[] {
  // Under @fastify/multipart these are functions until an interceptor has run.
  const many: unknown[] =
    typeof files === 'object' && files !== null ? Object.values(files).flat() : [];
  return (typeof file === 'object' && file !== null ? [file, ...many] : many) as Upload[];
}

/** Each file as its field, its name and a hash of its content. */
export function describeUploads(uploads: Upload[], limit: number): Promise<string[][]> {
  checkPartCount(uploads.length);
  const ownFiles = new Semaphore(OPEN_FILES_PER_REQUEST);
  // The sort is stable, so files of one field keep their order.
  const sorted = uploads.toSorted(
    (a, b) => Number(a.fieldname > b.fieldname) - Number(a.fieldname < b.fieldname),
  );
  return Promise.all(
    sorted.map(async (file) => [
      file.fieldname,
      file.originalname,
      await digestUpload(file, limit, ownFiles),
    ]),
  );
}

async function digestUpload(
  { buffer, path, stream }: Upload,
  limit: number,
  ownFiles: Semaphore,
): Promise<string> {
  if (buffer) return digest(buffer);
  if (path) return ownFiles.runExclusive(() => openFiles.runExclusive(() => digestFile(path)));
  if (stream && !stream.readableDidRead) return digest(await peek(stream, limit));
  throw misuse(
    "An upload's content is neither in memory nor on disk, so it cannot be compared with a retry's. " +
      'Set fingerprint on this route to the data that a retry must repeat.',
  );
}

async function digestFile(path: string): Promise<string> {
  const hash = createHash('sha256');
  await pipeline(createReadStream(path), hash);
  return (hash.read() as Buffer).toString('base64url');
}

/** Each file or raw part costs a hash, however small it is. Parsed text fields do not, and do not count. */
const MAX_PARTS = 5000;

/** A part as @fastify/multipart attaches it to the body. It refers to its siblings, in a cycle. */
interface AttachedPart {
  readonly fields: unknown;
  readonly filename?: string;
  readonly value?: unknown;
  toBuffer?(): Promise<Buffer>;
}

function checkPartCount(count: number): void {
  if (count > MAX_PARTS) throw refuse.tooLarge(`has a form with more than ${MAX_PARTS} parts`);
}

/** The body with each attached part reduced to its name and content. */
export function describeFields(body: unknown): Promise<unknown> {
  let files = 0;

  async function describe(value: unknown, depth: number): Promise<unknown> {
    if (typeof value !== 'object' || value === null || ArrayBuffer.isView(value)) return value;
    checkDepth(depth);
    if (Array.isArray(value)) {
      return new SparseArray(
        value.length,
        await describeEach(membersOf(value), depth),
        'undefined',
      );
    }
    if (!isAttachedPart(value)) {
      return Object.fromEntries(await describeEach(Object.entries(value), depth));
    }
    if (!value.toBuffer) return value.value;
    checkPartCount(++files);
    return [value.filename, await value.toBuffer()];
  }

  async function describeEach<Name>(
    entries: (readonly [Name, unknown])[],
    depth: number,
  ): Promise<[Name, unknown][]> {
    const described: [Name, unknown][] = [];
    for (const [name, value] of entries) described.push([name, await describe(value, depth + 1)]);
    return described;
  }

  return describe(body, 1);
}

function isAttachedPart(value: object): value is AttachedPart {
  return 'fieldname' in value && typeof (value as Partial<AttachedPart>).fields === 'object';
}

/** The parts of a multipart body that nothing has parsed, without the random boundary. */
export function describeParts(bytes: Buffer, contentType: string): string[] | undefined {
  const [, quoted, bare] = /;\s*boundary=(?:"([^"]+)"|([^;\s]+))/i.exec(contentType) ?? [];
  const boundary = quoted ?? bare;
  if (boundary === undefined) return undefined;
  // What comes before the first boundary and after the last is no part.
  const pieces = `\r\n${bytes.toString('latin1')}`.split(`\r\n--${boundary}`, MAX_PARTS + 3);
  checkPartCount(pieces.length - 2);
  return pieces.map((piece) => digest(piece));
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

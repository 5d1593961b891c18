// What a multipart form is compared by.
import { refuse } from '../../errors.js';
import { checkDepth, digest } from '../../identity/fingerprint.js';
import { membersOf, SparseArray } from '../../identity/sparse-array.js';

/** Each file or raw part costs a hash, however small it is. Parsed text fields do not, and do not count. */
const MAX_PARTS = 5000;

/** A part as @fastify/multipart attaches it to the body. It refers to its siblings, in a cycle. */
interface AttachedPart {
  readonly fields: unknown;
  readonly filename?: string;
  readonly value?: unknown;
  toBuffer?(): Promise<Buffer>;
}

export function checkPartCount(count: number): void {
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

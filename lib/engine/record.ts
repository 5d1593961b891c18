import { refuse } from '../errors.js';

/** A status and headers. A header with no values is one that the handler removed. */
export interface Head {
  readonly status: number;
  readonly headers: Readonly<Record<string, string | string[]>>;
}

/** The bytes that went out. */
export interface ResponseRecord {
  readonly kind: 'response';
  readonly head: Head;
  readonly body: Buffer;
  /** An exception filter wrote it. */
  readonly threw?: boolean;
  /** It was written straight to Node's response, past the framework's hooks. */
  readonly direct?: boolean;
  /** Fastify's hooks were given the body as a string. */
  readonly text?: boolean;
}

/** What an operation returned, as its codec wrote it. */
export interface ValueRecord {
  readonly kind: 'value';
  readonly head?: Head;
  readonly body: Buffer;
  /** The value is the body of an HttpException. */
  readonly threw?: boolean;
  /** The value is the list of what an Observable emitted. */
  readonly many?: boolean;
  /** The value is `undefined`, which many codecs cannot write. */
  readonly empty?: boolean;
  /** Of the name of the `type` that `resolve` was given, or 0. It takes the place of a status. */
  readonly typeChecksum?: number;
}

export type KeptRecord = (ResponseRecord | ValueRecord) & {
  /** It was given to `resolve` for an absent key, so no request is known to compare a retry with. */
  readonly anyRequest?: boolean;
};

/** The key's work has ended, and there is no result to replay. */
export interface DoneRecord {
  readonly kind: 'done';
  /** A response is about to replace it. */
  readonly isProvisional?: boolean;
  /** The result that was not kept is a failure. */
  readonly hasFailed?: boolean;
  /** The work never finished, and its steps are undone. */
  readonly isUndone?: boolean;
}

/** "Done, result not kept". */
export const DONE: DoneRecord = { kind: 'done' };
export const DONE_FOR_NOW: DoneRecord = { kind: 'done', isProvisional: true };
export const FAILED: DoneRecord = { kind: 'done', hasFailed: true };
export const UNDONE: DoneRecord = { kind: 'done', hasFailed: true, isUndone: true };

export type IdempotencyRecord = KeptRecord | DoneRecord;

export interface StoredRecord {
  readonly record: IdempotencyRecord;
  /** Of the call that made it. */
  readonly context?: string;
  /** A step of this key has been undone, so the key must never run again. */
  readonly isClosed?: boolean;
}

export function isFailure(record: IdempotencyRecord): boolean {
  if (record.kind === 'done') return record.hasFailed === true;
  return record.threw === true || (record.head?.status ?? 0) >= 400;
}

/** A record has one field for its type's checksum and its head, so one that has a checksum has no room for a context. */
export function hasRoomForContext(record: KeptRecord): boolean {
  return record.kind === 'response' || !record.typeChecksum;
}

/** What stands for a record that is not kept. It still says whether the work failed, and so is to be undone. */
export function withoutResult(record: IdempotencyRecord): DoneRecord {
  if (record.kind === 'done') return record;
  return isFailure(record) ? FAILED : DONE;
}

export const FORMAT_VERSION = 1;
/** An instance that does not know `undone` refuses the record, where it would call a "done" one carried out. */
export const KIND = { done: 0, value: 1, response: 2, sealed: 3, undone: 4 } as const;
const FLAG = {
  threw: 1,
  direct: 2,
  many: 4,
  json: 8,
  text: 16,
  empty: 32,
  anyRequest: 64,
} as const;
const DONE_FLAG = { isProvisional: 1, hasFailed: 2 } as const;
/** A flag of every kind. */
const CLOSED = 128;
export const JSON_TYPE = 'application/json; charset=utf-8';

/** version (1 byte), kind (1), flags (1), status (2), length of the headers (4) */
const PREAMBLE = 9;

/** A context is the name of a header with no values, which no reader of this format sends to a client. */
const CONTEXT = 'context-of-call.';

export function encodeRecord(record: IdempotencyRecord, context = '', isClosed = false): Buffer {
  const closed = isClosed ? CLOSED : 0;
  if (record.kind === 'done') {
    if (record.isUndone) return Buffer.of(FORMAT_VERSION, KIND.undone);
    const flags =
      closed |
      (record.isProvisional ? DONE_FLAG.isProvisional : 0) |
      (record.hasFailed ? DONE_FLAG.hasFailed : 0);
    const rest = flags || context ? [flags, ...Buffer.from(context)] : [];
    return Buffer.of(FORMAT_VERSION, KIND.done, ...rest);
  }
  const { head, body } = record;
  const json = head?.headers['content-type'] === JSON_TYPE;
  const headers = head || context ? writeHeaders(head?.headers, json, context) : '';
  const headersLength = Buffer.byteLength(headers);
  const bytes = Buffer.allocUnsafe(PREAMBLE + headersLength + body.length);
  bytes[0] = FORMAT_VERSION;
  bytes[1] = KIND[record.kind];
  bytes[2] = flagsOf(record) | (json ? FLAG.json : 0) | closed;
  bytes.writeUInt16BE(head?.status ?? (record as ValueRecord).typeChecksum ?? 0, 3);
  bytes.writeUInt32BE(headersLength, 5);
  bytes.write(headers, PREAMBLE);
  bytes.set(body, PREAMBLE + headersLength);
  return bytes;
}

/** As JSON. An object would get a hidden class of its own for each context. */
function writeHeaders(headers: Head['headers'] = {}, isJson: boolean, context: string): string {
  const fields = Object.keys(headers)
    .filter((name) => !(isJson && name === 'content-type'))
    .map((name) => `${JSON.stringify(name)}:${JSON.stringify(headers[name])}`);
  if (context) fields.push(`${JSON.stringify(CONTEXT + context)}:[]`);
  return `{${fields.join()}}`;
}

function flagsOf({
  threw,
  direct,
  text,
  many,
  empty,
  anyRequest,
}: Partial<Record<keyof typeof FLAG, boolean>>): number {
  return (
    (threw ? FLAG.threw : 0) |
    (direct ? FLAG.direct : 0) |
    (text ? FLAG.text : 0) |
    (many ? FLAG.many : 0) |
    (empty ? FLAG.empty : 0) |
    (anyRequest ? FLAG.anyRequest : 0)
  );
}

export function decodeRecord(bytes: Buffer): StoredRecord {
  if (bytes[0] !== FORMAT_VERSION) throw refuse.unreadable('its format version is unknown');
  const [, kind, flags = 0] = bytes;
  const isClosed = (flags & CLOSED) !== 0;
  if (kind === KIND.undone) return { record: UNDONE, isClosed: true };
  if (kind === KIND.done) {
    const isProvisional = (flags & DONE_FLAG.isProvisional) !== 0;
    const hasFailed = (flags & DONE_FLAG.hasFailed) !== 0;
    const context = bytes.toString('latin1', 3);
    return { record: { kind: 'done', isProvisional, hasFailed }, context, isClosed };
  }
  if (kind === KIND.sealed) throw refuse.unreadable('it is encrypted, and no key is configured');
  const bodyStart = bytes.length < PREAMBLE ? Infinity : PREAMBLE + bytes.readUInt32BE(5);
  if (bodyStart > bytes.length) throw damaged();
  const { head, context } = bodyStart > PREAMBLE ? decodeHead(bytes, bodyStart) : {};
  return { record: decodeResult(bytes, bodyStart, head), context, isClosed };
}

function decodeResult(bytes: Buffer, bodyStart: number, head?: Head): KeptRecord {
  const [kind, flags] = [bytes[1], bytes.readUInt8(2)];
  const body = bytes.subarray(bodyStart);
  const has = (flag: number): boolean => (flags & flag) !== 0;
  const threw = has(FLAG.threw);
  const anyRequest = has(FLAG.anyRequest);

  if (kind === KIND.value) {
    return {
      kind: 'value',
      head,
      body,
      threw,
      anyRequest,
      many: has(FLAG.many),
      empty: has(FLAG.empty),
      typeChecksum: head ? 0 : bytes.readUInt16BE(3),
    };
  }
  if (kind !== KIND.response || !head) throw damaged();
  return {
    kind: 'response',
    head,
    body,
    threw,
    anyRequest,
    direct: has(FLAG.direct),
    text: has(FLAG.text),
  };
}

function decodeHead(bytes: Buffer, end: number): { head?: Head; context?: string } {
  try {
    const headers = JSON.parse(bytes.toString('utf8', PREAMBLE, end)) as Record<string, string>;
    if (bytes.readUInt8(2) & FLAG.json) headers['content-type'] = JSON_TYPE;
    const status = bytes.readUInt16BE(3);
    const name = Object.keys(headers).findLast((each) => each.startsWith(CONTEXT));
    if (name) delete headers[name];
    const hasHead = status > 0 || Object.keys(headers).length > 0;
    return {
      head: hasHead ? { status, headers } : undefined,
      context: name?.slice(CONTEXT.length),
    };
  } catch {
    throw damaged();
  }
}

function damaged(): Error {
  return refuse.unreadable('it is damaged');
}

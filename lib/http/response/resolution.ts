import { types } from 'node:util';
import { findInstance } from '../../codecs/instances.js';
import type { Call } from '../../engine/call.js';
import { JSON_TYPE, type KeptRecord, type ResponseRecord } from '../../engine/record.js';
import type { Class } from '../../codecs/codec.js';
import type { Values } from '../../codecs/values.js';
import { misuse } from '../../errors.js';
import { headToStore, isSendable } from './head.js';

/** What `resolve` records: what the handler would have returned, or for a route the response itself. */
export type Resolution = { readonly value: unknown } | { readonly response: GivenResponse };

/** A response that `resolve` records for a route. */
export interface GivenResponse {
  readonly status: number;
  /**
   * Those that a replay never carries, such as `Set-Cookie`, are left out.
   * @default a `Content-Type` that fits the body
   */
  readonly headers?: Readonly<Record<string, string | number | string[] | undefined>>;
  /**
   * Bytes and text are sent as they are, and plain data as JSON.
   * @default no body
   */
  readonly body?: unknown;
}

const FIELDS = ['status', 'headers', 'body'];

export function encodeResolution(
  given: Resolution,
  values: Values,
  call: Call,
  type?: Class,
): KeptRecord {
  if (!['value', 'response'].includes(Object.keys(Object(given) as object).join())) {
    throw misuse('resolve() takes either { value } or { response } as its second argument.');
  }
  return 'response' in given
    ? encodeResponse(given.response)
    : values.encodeResolved(call, given.value, type);
}

function encodeResponse(given: GivenResponse): ResponseRecord {
  const { status, headers, body } = Object(given) as GivenResponse;
  const unknown = Object.keys(Object(given) as object).find((field) => !FIELDS.includes(field));
  if (unknown) throw fault(`a field named ${JSON.stringify(unknown)}`);

  const { bytes, type } = encodeBody(body);
  const isList = Symbol.iterator in Object(headers);
  const entries = isList ? [...(headers as unknown as Headers)] : Object.entries(headers ?? {});
  const named = entries.map(([name, value]) => [name.toLowerCase(), value] as const);
  const all = { 'content-type': type, ...Object.fromEntries(named) };
  const head = headToStore({}, { status, headers: all });
  if (!Number.isInteger(status) || status < 200 || status > 599) {
    throw fault('no status from 200 to 599');
  }
  if (!isSendable(status, undefined, head.headers)) throw fault('a header that cannot be sent');
  return { kind: 'response', head, body: bytes };
}

function encodeBody(body: unknown): { bytes: Buffer; type?: string } {
  if (body === undefined) return { bytes: Buffer.alloc(0) };
  if (typeof body === 'string') {
    return { bytes: Buffer.from(body), type: 'text/plain; charset=utf-8' };
  }
  if (types.isUint8Array(body)) {
    return { bytes: Buffer.from(body), type: 'application/octet-stream' };
  }
  // No serializer runs here, so the fields that a class hides would reach the client.
  if (findInstance(body, () => true)) throw fault('an instance of a class in its body');
  return { bytes: Buffer.from(JSON.stringify(body)), type: JSON_TYPE };
}

function fault(what: string): Error {
  return misuse(
    `The response given to resolve() has ${what}. Write { status, headers, body }, with a body of bytes, text or plain data.`,
  );
}

import { findInstance } from '../../codecs/instances.js';
import type { Call } from '../../engine/call.js';
import { changeReplay } from '../../engine/operation.js';
import type { Head, KeptRecord, ResponseRecord } from '../../engine/record.js';
import { misuse, refuse } from '../../errors.js';
import type { ReplayedResponse } from '../../options/options.js';
import type { Webhook } from '../../options/webhook.js';
import type { Route } from '../route.js';
import { isSendable } from './head.js';
import { applyHead, type ResponseAdapter } from './response-adapter.js';

/** A result that never became a response, as after a timeout. The framework has yet to write it. */
interface ValueReplay {
  readonly kind: 'value' | 'error';
  readonly head?: Head;
  readonly value: unknown;
}

export type HttpReplay = ResponseRecord | ValueReplay;

export function decodeReplay(
  { values, type, style }: Route,
  call: Call,
  record: KeptRecord,
): HttpReplay {
  if (record.kind === 'response') return record;
  const value = values.decode(call, record, record.threw ? undefined : type);
  // Where the handler sends the response, no serializer would hide an instance's fields.
  if (style === 'manualResponse' && findInstance(value, () => true)) {
    throw refuse.resultUnavailable();
  }
  return { kind: record.threw ? 'error' : 'value', head: record.head, value };
}

/** What a webhook's sender gets in place of a first response that cannot be replayed. */
export function buildAcknowledgement({ sender }: Webhook): ResponseRecord {
  return {
    kind: 'response',
    head: { status: 200, headers: { 'content-type': 'text/plain; charset=utf-8' } },
    body: Buffer.from(sender?.acknowledgement ?? ''),
  };
}

/** Marks the response as a replay. A value's status and headers are set too. */
export function markReplay(
  response: ResponseAdapter,
  replay: HttpReplay,
  replayHeader: string,
): void {
  if (replay.kind !== 'response' && replay.head) applyHead(response, replay.head);
  response.setHeader(replayHeader, 'true');
}

/** Applies a route's `onReplay`. The hook is given a copy, since a store in memory hands out its own bytes. */
export async function changeHttpReplay(
  { name, onReplay }: Route,
  response: ResponseAdapter,
  replay: HttpReplay,
  context: unknown,
): Promise<HttpReplay> {
  if (!onReplay) return replay;
  const recorded = replay.head ?? { status: response.raw.statusCode, headers: {} };
  const body = replay.kind === 'response' ? replay.body : toBody(replay.value);
  const copy = { ...structuredClone(recorded), body: Buffer.from(body) };
  const changed = checkChange(name, copy, await changeReplay(onReplay, name, copy, context));

  const isSameBody = changed.body.equals(body);
  const { status, headers } = changed;
  delete headers['content-length'];
  if (!isSameBody && headers.etag === recorded.headers.etag) delete headers.etag;
  const head: Head = { status, headers };
  if (replay.kind === 'response') return { ...replay, head, body: changed.body };
  return { ...replay, head, value: isSameBody ? replay.value : fromBody(changed.body, replay) };
}

/** Checks what `onReplay` returned. What it leaves out stays as it was. */
function checkChange(name: string, given: ReplayedResponse, returned: unknown): ReplayedResponse {
  const fault = (what: string): Error =>
    misuse(
      `The onReplay option of ${name} gave ${what}. Return { status, headers, body }, or nothing.`,
    );
  const fields = Object.keys(Object(returned) as object);
  if (typeof returned !== 'object' || fields.some((field) => !(field in given))) {
    throw fault('something other than a response');
  }
  const {
    status = given.status,
    headers = given.headers,
    body = given.body,
  } = (returned ?? {}) as Partial<ReplayedResponse>;
  if (typeof body !== 'string' && !ArrayBuffer.isView(body)) {
    throw fault('a body that is neither a Buffer nor text');
  }
  const lowerCased = Object.fromEntries(
    Object.entries(headers).map(([header, value = []]) => [header.toLowerCase(), value]),
  );
  if (!Number.isInteger(status) || status < 200 || !isSendable(status, undefined, lowerCased)) {
    throw fault('a status or a header that cannot be sent');
  }
  return { status, headers: lowerCased, body: Buffer.from(body) };
}

function toBody(value: unknown): Buffer {
  return Buffer.from(isSentAsItIs(value) ? (value ?? '') : JSON.stringify(value));
}

function fromBody(body: Buffer, { value }: ValueReplay): unknown {
  if (isSentAsItIs(value)) return Buffer.isBuffer(value) ? body : body.toString();
  // The changed body is plain data, so a serializer would no longer hide the fields of an instance.
  if (findInstance(value, () => true)) throw refuse.resultUnavailable();
  try {
    return JSON.parse(body.toString());
  } catch {
    return body.toString();
  }
}

function isSentAsItIs(value: unknown): value is Buffer | string | undefined {
  return value === undefined || typeof value === 'string' || Buffer.isBuffer(value);
}

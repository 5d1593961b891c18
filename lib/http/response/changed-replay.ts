import { findInstance } from '../../codecs/instances.js';
import { changeReplay } from '../../engine/operation.js';
import type { Head } from '../../engine/record.js';
import { misuse, refuse } from '../../errors.js';
import type { ReplayedResponse } from '../../options/options.js';
import type { Route } from '../route.js';
import { isSendable } from './head.js';
import type { HttpReplay, ValueReplay } from './replay.js';
import type { ResponseAdapter } from './response-adapter.js';

/** Applies a route's `onReplay`. The hook is given a copy, since a store in memory hands out its own bytes. */
export async function changedReplay(
  { name, onReplay }: Route,
  response: ResponseAdapter,
  replay: HttpReplay,
  context: unknown,
): Promise<HttpReplay> {
  if (!onReplay) return replay;
  const recorded = replay.head ?? { status: response.raw.statusCode, headers: {} };
  const body = replay.kind === 'response' ? replay.body : bytesOf(replay.value);
  const copy = { ...structuredClone(recorded), body: Buffer.from(body) };
  const changed = checked(name, copy, await changeReplay(onReplay, name, copy, context));

  const isSameBody = changed.body.equals(body);
  const { status, headers } = changed;
  delete headers['content-length'];
  if (!isSameBody && headers.etag === recorded.headers.etag) delete headers.etag;
  const head: Head = { status, headers };
  if (replay.kind === 'response') return { ...replay, head, body: changed.body };
  return { ...replay, head, value: isSameBody ? replay.value : valueOf(changed.body, replay) };
}

/** What the hook leaves out stays as it was. */
function checked(name: string, given: ReplayedResponse, returned: unknown): ReplayedResponse {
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

function bytesOf(value: unknown): Buffer {
  return Buffer.from(isSentAsItIs(value) ? (value ?? '') : JSON.stringify(value));
}

function valueOf(body: Buffer, { value }: ValueReplay): unknown {
  if (isSentAsItIs(value)) return Buffer.isBuffer(value) ? body : body.toString();
  // As plain data, its hidden fields would pass the serializer.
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

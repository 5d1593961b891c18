import type { OutgoingHttpHeader, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { JSON_TYPE, type ResponseRecord } from '../../engine/record.js';
import { detach, mute } from '../response/detach.js';
import { snapshotHeaders, isBodiless, type LiveHead } from '../response/head.js';
import { applyHead, type ResponseAdapter } from '../response/response-adapter.js';
import type { ResponseCapture } from '../response/response-capture.js';
import { ResponseRecorder } from '../response/response-recorder.js';

/** Node's response, to which Express adds these. */
export interface NodeResponse extends ServerResponse {
  json?(body: unknown): unknown;
  send?(body: unknown): unknown;
}

const SENDERS = [
  'status',
  'send',
  'json',
  'redirect',
  'render',
  'setHeader',
  'removeHeader',
  'writeHead',
  'write',
  'end',
];

/**
 * For speed only. Express swaps the prototype of each request and response, so V8 builds a new hidden class for
 * every property that the library adds. Deleting a property turns the object into a hash table, which has none.
 */
function makeDictionary<T extends object>(object: T, property: keyof T): void {
  const value = object[property];
  Reflect.deleteProperty(object, property);
  object[property] = value;
}

/** For node:http, and for Express, whose response is Node's own. */
export class NodeAdapter implements ResponseAdapter {
  constructor(readonly raw: NodeResponse) {
    // Only for Express on HTTP/1. HTTP/2's objects have accessors in the place of these properties.
    if (!raw.send || !Object.hasOwn(raw, 'sendDate')) return;
    makeDictionary(raw, 'sendDate');
    makeDictionary(raw.req, 'httpVersionMajor');
  }

  wraps(value: unknown): boolean {
    return value === this.raw;
  }

  headers(): OutgoingHttpHeaders {
    return snapshotHeaders(this.raw.getHeaders());
  }

  setHeader(name: string, value: OutgoingHttpHeader): void {
    this.raw.setHeader(name, value);
  }

  removeHeader(name: string): void {
    this.raw.removeHeader(name);
  }

  startRecording(capture: ResponseCapture): ResponseRecorder {
    return new ResponseRecorder(this.raw, capture, false);
  }

  send({ head, body }: ResponseRecord): void {
    applyHead(this, head);
    if (!isBodiless(head.status)) this.raw.setHeader('Content-Length', body.length);
    this.raw.end(body);
  }

  sendValue(value: unknown): void {
    const { raw } = this;
    if (raw.send) return void raw.send(typeof value === 'number' ? String(value) : value);
    const isEncoded = value === undefined || typeof value === 'string' || Buffer.isBuffer(value);
    if (!isEncoded && !raw.hasHeader('content-type')) raw.setHeader('Content-Type', JSON_TYPE);
    raw.end(isEncoded ? value : JSON.stringify(value));
  }

  beforeSending(body: unknown, prepare: () => void): void {
    const { raw } = this;
    const json = raw.json?.bind(raw);
    raw.json = (sent): unknown => {
      if (sent === body) prepare();
      return json?.(sent);
    };
  }

  mute(): void {
    mute(this.raw, SENDERS);
  }

  detach(head: LiveHead): void {
    detach(this.raw, head);
  }
}

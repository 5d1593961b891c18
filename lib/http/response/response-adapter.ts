import type { OutgoingHttpHeader, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import type { Head, ResponseRecord } from '../../engine/record.js';
import type { LiveHead } from './head.js';
import type { ResponseCapture } from './response-capture.js';
import type { ResponseRecorder } from './response-recorder.js';

/** A response, behind what differs between Node, Express and Fastify. */
export interface ResponseAdapter {
  readonly raw: ServerResponse;
  /** Whether this is the framework's response object. */
  wraps(value: unknown): boolean;
  headers(): OutgoingHttpHeaders;
  setHeader(name: string, value: OutgoingHttpHeader): void;
  removeHeader(name: string): void;
  /** Starts to copy the response into `capture`, at the layer before compression. */
  startRecording(capture: ResponseCapture): ResponseRecorder;
  /** Sends a recorded response, through the layer that captured it. */
  send(response: ResponseRecord): void;
  /** Sends a value as the framework would. */
  sendValue(value: unknown): void;
  /** Calls `prepare` just before the response is sent, if that is with this very body. */
  beforeSending(body: unknown, prepare: () => void): void;
  /** Makes a framework's attempts to answer a second time harmless. */
  mute(): void;
  /** Lets a running handler go on using a response that something else has sent. */
  detach(head: LiveHead): void;
}

/** Sets a recorded status and headers. An empty list removes its header. */
export function applyHead(response: ResponseAdapter, { status, headers }: Head): void {
  response.raw.statusCode = status;
  for (const name in headers) {
    const value = headers[name] ?? [];
    if (Array.isArray(value) && value.length === 0) response.removeHeader(name);
    else if (name === 'set-cookie') addCookies(response, value);
    else response.setHeader(name, value);
  }
}

/** Only `onReplay` gives a replay cookies. They join those that middleware and guards have set. */
function addCookies(response: ResponseAdapter, cookies: string | string[]): void {
  const earlier = response.headers()['set-cookie'] ?? [];
  response.removeHeader('set-cookie');
  response.setHeader('set-cookie', [earlier, cookies].flat());
}

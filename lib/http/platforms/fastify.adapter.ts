import type { OutgoingHttpHeader, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { pipeline, Readable, Transform } from 'node:stream';
import type { ReadableStream } from 'node:stream/web';
import type { ResponseRecord } from '../../engine/record.js';
import { detach, mute, handlerStatus } from '../response/detach.js';
import {
  snapshotHeaders,
  isBodiless,
  isSendable,
  readStatusMessage,
  type LiveHead,
} from '../response/head.js';
import { applyHead, type ResponseAdapter } from '../response/response-adapter.js';
import type { ResponseCapture } from '../response/response-capture.js';
import { ResponseRecorder } from '../response/response-recorder.js';

/** Where the `onSend` hook finds the capture of a reply. */
const WATCH = Symbol('idempotency watch');

export interface FastifyReply {
  readonly raw: ServerResponse;
  readonly sent: boolean;
  getHeaders(): OutgoingHttpHeaders;
  hasHeader(name: string): boolean;
  header(name: string, value: unknown): unknown;
  removeHeader(name: string): unknown;
  hijack(): unknown;
  send(payload?: unknown): unknown;
  redirect(...args: unknown[]): unknown;
  [WATCH]?: { capture: ResponseCapture; recorder: ResponseRecorder };
}

/** Fastify compresses in hooks, so its replies are captured in a hook that runs before them. */
export class FastifyAdapter implements ResponseAdapter {
  readonly raw: ServerResponse;

  constructor(private readonly reply: FastifyReply) {
    this.raw = reply.raw;
  }

  wraps(value: unknown): boolean {
    return value === this.reply;
  }

  headers(): OutgoingHttpHeaders {
    return snapshotHeaders(this.reply.getHeaders());
  }

  setHeader(name: string, value: OutgoingHttpHeader): void {
    this.reply.header(name, value);
  }

  removeHeader(name: string): void {
    this.reply.removeHeader(name);
    // Fastify 4 leaves the raw header in place.
    this.raw.removeHeader(name);
  }

  startRecording(capture: ResponseCapture): ResponseRecorder {
    // For `reply.raw` and `hijack()`, which bypass the hooks.
    const recorder = new ResponseRecorder(this.raw, capture, true);
    this.reply[WATCH] = { capture, recorder };
    return recorder;
  }

  send({ head, body, direct, text }: ResponseRecord): void {
    const { reply, raw } = this;
    applyHead(this, head);
    if (direct) {
      reply.hijack();
      raw.writeHead(head.status, reply.getHeaders()).end(body);
    } else if (text) {
      reply.send(body.toString());
    } else if (body.length === 0) {
      reply.send();
    } else {
      // Fastify invents a content type for a Buffer, but not for a stream.
      reply.send(reply.hasHeader('content-type') ? body : Readable.from([body]));
    }
  }

  sendValue(value: unknown): void {
    this.reply.send(value);
  }

  beforeSending(body: unknown, prepare: () => void): void {
    const { reply } = this;
    const send = reply.send.bind(reply);
    reply.send = (sent): unknown => {
      if (sent === body) prepare();
      return send(sent);
    };
  }

  mute(): void {
    mute(this.reply, ['code', 'status', 'send', 'redirect', 'view']);
  }

  detach(head: LiveHead): void {
    const { reply, raw } = this;
    mute(raw, ['removeHeader']);
    for (const name of Object.keys(reply.getHeaders())) reply.removeHeader(name);
    detach(raw, head);
    // Or Fastify would ignore the handler's own `send`.
    Object.defineProperty(reply, 'sent', { value: false, configurable: true });
    // These read the status back, for a redirect's code and for the response schema.
    for (const method of ['send', 'redirect'] as const) {
      const original = reply[method].bind(reply);
      reply[method] = (...args: unknown[]): unknown => {
        raw.statusCode = handlerStatus(raw);
        return original(...args);
      };
    }
  }
}

type Done = (error: null, payload: unknown) => void;

export interface OnSendHooks {
  addHook(name: 'onSend', hook: typeof onSend): unknown;
}

/** It must be the first `onSend` hook, to see a body before it is compressed. */
export function addCaptureHook(instance: OnSendHooks): void {
  instance.addHook('onSend', onSend);
}

function onSend(_request: unknown, reply: FastifyReply, payload: unknown, done: Done): void {
  const watch = reply[WATCH];
  if (!watch || watch.capture.head) return done(null, payload);

  const { capture, recorder } = watch;
  const body = payload instanceof Response ? unwrapResponse(reply, payload) : payload;
  const status = handlerStatus(reply.raw);
  const headers = snapshotHeaders(reply.getHeaders());
  const isBytes = typeof body === 'string' || Buffer.isBuffer(body);
  const source = isBytes || isBodiless(status) ? undefined : asStream(body);
  const hasBody = body !== undefined && body !== null && !isBodiless(status);
  // Fastify is about to throw at the sender, so hold nothing back. The recorder captures what goes out instead.
  if (
    (hasBody && !isBytes && !source) ||
    !isSendable(status, readStatusMessage(reply.raw), headers)
  ) {
    return done(null, source ?? body);
  }

  recorder.isBypassed = true;
  // Fastify counts the bytes itself, whatever length was declared.
  if (!source) headers['content-length'] = undefined;
  capture.begin({ status, headers }, { text: typeof body === 'string' });

  if (!capture.isActive) return done(null, source ?? body);
  if (source) return done(null, copyStream(source, capture));
  if (isBytes) capture.add(body);
  recorder.holdEnd(() => done(null, body));
}

function unwrapResponse(reply: FastifyReply, response: Response): unknown {
  reply.raw.statusCode = response.status;
  response.headers.forEach((value, name) => reply.header(name, value));
  return response.body;
}

function asStream(body: unknown): NodeJS.ReadableStream | undefined {
  if (typeof body !== 'object' || body === null) return undefined;
  if ('pipe' in body) return body as NodeJS.ReadableStream;
  return 'getReader' in body ? Readable.fromWeb(body as ReadableStream) : undefined;
}

/** Passes chunks on as they come. Only the one that completes the response waits for the store. */
function copyStream(source: NodeJS.ReadableStream, capture: ResponseCapture): Transform {
  const finish = (callback: (error: Error | null) => void): void => {
    if (!capture.isActive) return callback(null);
    void capture
      .end()
      .then((mayBeSent) =>
        callback(
          mayBeSent
            ? null
            : new Error('A retry took the idempotency key over, so this response was cut off.'),
        ),
      );
  };
  const copy = new Transform({
    // Room for all that can be kept, so that capturing it does not wait for a slow client.
    readableHighWaterMark: capture.isOverLimit ? undefined : capture.limit + 1,
    transform(chunk: Buffer, _encoding, callback): void {
      if (!capture.isActive) return callback(null, chunk);
      capture.add(chunk);
      if (capture.looksComplete) finish((error) => callback(error, chunk));
      else if (capture.readsAhead) callback(null, chunk);
      else setImmediate(callback, null, chunk);
    },
    flush: finish,
  });
  return pipeline(source, copy, () => {
    if (capture.isActive) void capture.end({ isBroken: true });
  });
}

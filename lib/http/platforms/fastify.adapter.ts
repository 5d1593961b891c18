import type { OutgoingHttpHeader, OutgoingHttpHeaders, ServerResponse } from 'node:http';
import { Readable } from 'node:stream';
import type { ResponseRecord } from '../../engine/record.js';
import { detach, mute, returnThis, statusOf } from '../response/detach.js';
import { watchReply, type FastifyReply } from './fastify-hook.js';
import { frozenHeaders, type LiveHead } from '../response/head.js';
import { applyHead, type ResponseAdapter } from '../response/response-adapter.js';
import { ResponseRecorder } from '../response/response-recorder.js';
import type { Recording } from '../response/recording.js';

type Senders = Record<'code' | 'status' | 'send' | 'redirect' | 'view', unknown>;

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
    return frozenHeaders(this.reply.getHeaders());
  }

  setHeader(name: string, value: OutgoingHttpHeader): void {
    this.reply.header(name, value);
  }

  removeHeader(name: string): void {
    this.reply.removeHeader(name);
    // Fastify 4 leaves the raw header in place.
    this.raw.removeHeader(name);
  }

  capture(recording: Recording): ResponseRecorder {
    // `reply.raw` and `hijack()` pass the hooks by.
    const recorder = new ResponseRecorder(this.raw, recording, true);
    watchReply(this.reply, recording, recorder);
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
    // By name, since every replay does this, and a loop over the names is several times slower.
    const reply = this.reply as unknown as Senders;
    reply.code = reply.status = reply.send = reply.redirect = reply.view = returnThis;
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
        raw.statusCode = statusOf(raw);
        return original(...args);
      };
    }
  }
}

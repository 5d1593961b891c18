import type { IncomingHttpHeaders } from 'node:http';
import type { Readable } from 'node:stream';
import { scheduler } from 'node:timers/promises';
import { refuse } from '../../errors.js';

/** The client hung up while its body was being read. Express and Fastify answer with `statusCode`. */
export class BodyCutShort extends Error {
  readonly statusCode = 400;
}

export function isRead(stream: Readable): boolean {
  return stream.readableDidRead || stream.readableEnded || stream.readableFlowing === true;
}

/** Like `peek`, but refuses a body that is declared too large before any of it is read. */
export async function peekBody(
  stream: Readable,
  headers: IncomingHttpHeaders,
  limit: number,
): Promise<Buffer> {
  if (Number(headers['content-length']) > limit) throw tooLarge(limit);
  // An empty body may end in this same tick. A listener that was there by then would make it emit 'end'.
  if ('transfer-encoding' in headers) await scheduler.yield();
  return peek(stream, limit);
}

function tooLarge(limit: number): Error {
  return refuse.tooLarge(`has a body of more than ${limit} bytes`);
}

/** Reads a stream to its last byte and puts it all back, so that the handler can read it too. */
export function peek(stream: Readable, limit: number): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    const chunks: Buffer[] = [];
    let size = 0;

    const stop = (): void =>
      void stream.off('readable', read).off('close', abort).off('error', abort);
    const abort = (cause?: unknown): void => {
      stop();
      reject(new BodyCutShort('The request body was cut short.', { cause }));
    };
    const read = (): void => {
      // Reading an empty stream that has ended would emit 'end' before the handler listens.
      while (stream.readableLength > 0) {
        const chunk = Buffer.from(stream.read() as string, stream.readableEncoding ?? undefined);
        size += chunk.length;
        chunks.push(chunk);
      }
      if (size > limit) {
        stop();
        stream.resume();
        reject(tooLarge(limit));
      } else if (hasArrived(stream)) {
        stop();
        const bytes = Buffer.concat(chunks);
        stream.unshift(
          stream.readableEncoding ? bytes.toString(stream.readableEncoding) : bytes,
          stream.readableEncoding ?? undefined,
        );
        resolve(bytes);
      }
    };

    if (stream.destroyed) return abort();
    if (hasArrived(stream)) return read();
    stream.on('readable', read).on('close', abort).on('error', abort);
  });
}

/** No public property says this before 'end' is emitted, and by then `unshift` is too late. */
function hasArrived(stream: Readable): boolean {
  return (stream as Readable & { _readableState: { ended: boolean } })._readableState.ended;
}

import { HttpException } from '@nestjs/common';
import type { Subscriber } from 'rxjs';
import type { ResponseRecord } from '../engine/record.js';
import { isGone, onceClosed } from '../http/response/connection.js';
import type { ResponseAdapter } from '../http/response/response-adapter.js';

/**
 * Sends the recorded bytes. Nest still expects a result, so once they are out the response is
 * muted and `outside` is given one: the parsed body, if there are interceptors to read it.
 */
export function replayResponse(
  response: ResponseAdapter,
  record: ResponseRecord,
  outside: Subscriber<unknown>,
  isWatched: boolean,
): void {
  const { raw } = response;
  const finish = (): void => {
    if (outside.closed) return;
    response.mute();
    const body = isWatched ? parsedBody(record) : undefined;
    if (isWatched && record.threw) {
      return outside.error(new HttpException(body as string, record.head.status));
    }
    outside.next(body);
    outside.complete();
  };
  response.send(record);
  // Compression and Fastify's hooks may still be at work, and an interceptor could disturb them.
  if (isGone(raw) || (raw.writableEnded && !isWatched)) finish();
  else onceClosed(raw.on('finish', finish), finish);
}

function parsedBody({ head, body }: ResponseRecord): unknown {
  if (body.length === 0) return undefined;
  const type = String(head.headers['content-type']);
  if (!type.includes('json')) return type.startsWith('text/') ? body.toString() : body;
  try {
    return JSON.parse(body.toString());
  } catch {
    return body;
  }
}

import type { OutgoingHttpHeaders } from 'node:http';
import { HttpException } from '@nestjs/common';
import type { Subscriber } from 'rxjs';
import { isRefusal, type Refusal } from '../core/errors.js';
import type { ResponseRecord } from '../core/engine/record.js';
import type { Runtime } from '../core/runtime.js';
import { isGone } from '../http/response/detach.js';
import { NodeAdapter, type ExpressResponse } from '../http/platforms/node.adapter.js';
import type { FastifyReply } from '../http/platforms/fastify-hook.js';
import { FastifyAdapter } from '../http/platforms/fastify.adapter.js';
import type { ResponseAdapter } from '../http/response/response-adapter.js';
import { IdempotencyHttpException, PROBLEM_TYPE, retryAfterSeconds } from '../http/response/problem.js';

export function outletOf(response: object): ResponseAdapter {
  return 'hijack' in response
    ? new FastifyAdapter(response as FastifyReply)
    : new NodeAdapter(response as ExpressResponse);
}

/** A refusal as an HttpException, and any other error as it is. */
export function forHttp(runtime: Runtime, outlet: ResponseAdapter, error: unknown): unknown {
  return isRefusal(error) ? prepareRefusal(runtime, outlet, error) : error;
}

/** The exception for the app's filters, with the response made ready for it. */
function prepareRefusal(
  runtime: Runtime,
  outlet: ResponseAdapter,
  refusal: Refusal,
): IdempotencyHttpException {
  const { documentationUrl } = runtime.configuration.options;
  const exception = new IdempotencyHttpException(refusal, documentationUrl);
  if (outlet.raw.headersSent) return exception;
  // An interceptor outside ours may turn the exception into a value, which Nest sends with this status.
  outlet.raw.statusCode = exception.getStatus();
  if (documentationUrl) outlet.setHeader('Link', `<${documentationUrl}>; rel="describedby"`);
  const retryAfter = retryAfterSeconds(refusal);
  if (retryAfter !== undefined) outlet.setHeader('Retry-After', String(retryAfter));
  outlet.typeBody(exception.getResponse(), PROBLEM_TYPE);
  return exception;
}

/** Sends a refusal in the place of a response that is already past the filters. */
export function replaceWithRefusal(
  runtime: Runtime,
  outlet: ResponseAdapter,
  refusal: Refusal,
  earlierHeaders: OutgoingHttpHeaders,
): void {
  if (outlet.raw.headersSent) return void outlet.raw.destroy();
  for (const name in outlet.headers()) outlet.removeHeader(name);
  for (const [name, value = ''] of Object.entries(earlierHeaders)) outlet.setHeader(name, value);
  const exception = prepareRefusal(runtime, outlet, refusal);
  const head = { status: exception.getStatus(), headers: { 'content-type': PROBLEM_TYPE } };
  outlet.send({
    kind: 'response',
    head,
    body: Buffer.from(JSON.stringify(exception.getResponse())),
  });
}

/**
 * Sends the recorded bytes. Nest still expects a result, so once they are out the response is
 * muted and `outside` is given one: the parsed body, if there are interceptors to read it.
 */
export function replayResponse(
  outlet: ResponseAdapter,
  record: ResponseRecord,
  outside: Subscriber<unknown>,
  isRead: boolean,
): void {
  const { raw } = outlet;
  const finish = (): void => {
    if (outside.closed) return;
    outlet.mute();
    const body = isRead ? parsedBody(record) : undefined;
    if (isRead && record.threw) {
      return outside.error(new HttpException(body as string, record.head.status));
    }
    outside.next(body);
    outside.complete();
  };
  outlet.send(record);
  // Compression and Fastify's hooks may still be at work, and an interceptor could disturb them.
  if (isGone(raw) || (raw.writableEnded && !isRead)) finish();
  else raw.on('finish', finish).on('close', finish);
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

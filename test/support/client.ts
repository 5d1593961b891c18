import {
  request,
  type Agent,
  type IncomingHttpHeaders,
  type IncomingMessage,
  type OutgoingHttpHeaders,
} from 'node:http';
import { once } from 'node:events';
import { buffer } from 'node:stream/consumers';

export interface Sent {
  path?: string;
  method?: string;
  /** `null` sends no key. */
  key?: string | string[] | null;
  headers?: OutgoingHttpHeaders;
  /** Text and bytes go as they are, and anything else as JSON. */
  body?: unknown;
  signal?: AbortSignal;
  agent?: Agent;
}

/** A body that is sent as it is, with its content type. */
export const typed = (type, body, headers = {}) => ({
  body,
  headers: { 'content-type': type, ...headers },
});

/** Resolves when the response's head has arrived. */
export async function open(port: number, sent: Sent = {}): Promise<IncomingMessage> {
  const { path = '/things', method = 'POST', key = 'key-1', body, signal, agent = false } = sent;
  const isJson = body !== undefined && typeof body !== 'string' && !Buffer.isBuffer(body);
  const bytes = isJson ? JSON.stringify(body) : body;
  const headers = {
    ...(key !== null && { 'Idempotency-Key': key }),
    ...(isJson && { 'content-type': 'application/json' }),
    ...sent.headers,
  };
  const outgoing = request({ host: '127.0.0.1', port, path, method, headers, signal, agent }).on(
    'error',
    () => undefined,
  );
  const [response] = (await once(outgoing.end(bytes), 'response')) as [IncomingMessage];
  return response;
}

export class Answer {
  readonly status: number;
  readonly headers: IncomingHttpHeaders;
  readonly replayed: boolean;

  constructor(
    response: IncomingMessage,
    readonly bytes: Buffer,
  ) {
    this.status = response.statusCode ?? 0;
    this.headers = response.headers;
    this.replayed = response.headers['idempotency-replayed'] === 'true';
  }

  get text(): string {
    return this.bytes.toString();
  }

  get json(): Record<string, unknown> {
    return JSON.parse(this.text) as Record<string, unknown>;
  }
}

/** Node's own client, which neither decompresses nor follows redirects. */
export async function send(port: number, sent?: Sent): Promise<Answer> {
  const response = await open(port, sent);
  return new Answer(response, await buffer(response));
}

import type { IncomingHttpHeaders, IncomingMessage } from 'node:http';

/** What the requests of Node, Express and Fastify have in common, and what middleware adds to them. */
export interface HttpRequest {
  readonly method: string;
  readonly url: string;
  readonly originalUrl?: string;
  readonly headers: IncomingHttpHeaders;
  /** The framework's, which knows whether to trust a proxy. */
  readonly hostname?: string;
  /** On Fastify. Express's request is the raw one. */
  readonly raw?: IncomingMessage & { readonly user?: unknown };
  readonly body?: unknown;
  readonly rawBody?: unknown;
  readonly user?: unknown;
  /** Where express-jwt and others put the token. */
  readonly auth?: unknown;
  readonly file?: unknown;
  readonly files?: unknown;
}

export function rawOf(request: HttpRequest): IncomingMessage {
  return request.raw ?? (request as unknown as IncomingMessage);
}

/** On Fastify, middleware is given the raw request, and signs the user in there. */
export function userOf(request: HttpRequest): unknown {
  return request.user ?? request.raw?.user;
}

export function hasBody({ headers }: HttpRequest): boolean {
  return Number(headers['content-length']) > 0 || 'transfer-encoding' in headers;
}

/** The content type in lower case, without its parameters. */
export function mediaTypeOf({ headers }: HttpRequest): string {
  const [type = ''] = (headers['content-type'] ?? '').split(';', 1);
  return type.trim().toLowerCase();
}

export function splitUrl(request: HttpRequest): { path: string; search: string } {
  const url = request.originalUrl ?? request.url;
  const queryStart = url.includes('?') ? url.indexOf('?') : url.length;
  return { path: url.slice(0, queryStart), search: url.slice(queryStart) };
}

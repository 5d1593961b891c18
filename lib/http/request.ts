import type { IncomingHttpHeaders, IncomingMessage } from 'node:http';

/** What Express's and Fastify's requests have in common, and what middleware adds to them. */
export interface HttpRequest {
  readonly method: string;
  readonly url: string;
  readonly originalUrl?: string;
  readonly headers: IncomingHttpHeaders;
  /** On Fastify. Express's request is the raw one. */
  readonly raw?: IncomingMessage;
  readonly body?: unknown;
  readonly rawBody?: unknown;
  readonly user?: unknown;
  readonly file?: unknown;
  readonly files?: unknown;
}

import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Protect } from '../plain-route.js';
import type { HttpRequest } from '../request/request.js';

/** Middleware for Express, Connect and node:http. */
export type IdempotencyMiddleware = (
  request: IncomingMessage,
  response: ServerResponse,
  next: (error?: unknown) => void,
) => void;

/** What Express adds to a request. */
interface ExpressRequest extends HttpRequest {
  readonly baseUrl?: string;
  readonly route?: { readonly path: unknown };
}

export function createMiddleware(
  protect: Protect,
  logError: (message: string) => void,
): IdempotencyMiddleware {
  return (incoming, response, next) => {
    const request = incoming as ExpressRequest;
    const path = request.route?.path;
    protect({
      request,
      response,
      // A wildcard route, as in app.all('*'), stands for many.
      pattern:
        typeof path === 'string' && !path.includes('*')
          ? (request.baseUrl ?? '') + path
          : undefined,
      next(error): void {
        if (error === undefined) return next();
        if (next.length > 0) return next(error);
        // This `next` would ignore the error, and run the handler unprotected.
        logError(`A request could not be protected, and got a 500: ${(error as Error).message}`);
        if (!response.headersSent) response.writeHead(500).end();
      },
    });
  };
}

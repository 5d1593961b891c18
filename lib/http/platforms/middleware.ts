import type { IncomingMessage, ServerResponse } from 'node:http';
import type { Protect } from '../plain-route.js';
import type { HttpRequest } from '../request/request.js';

/**
 * Middleware for Express, Connect and node:http. It sends refusals itself, and passes any other error
 * to `next(error)`. If your `next` takes no argument, it logs the error and answers 500.
 *
 * It cannot see when a handler ends, so only the status decides what is recorded. A 400 from later
 * validation is replayed, and so is Express's 404 for an unknown route.
 *
 * - After `connect-timeout`, or a 408, 503 or 504 from a timer's callback or Express's own error page,
 *   the key waits one `lease` for the handler's late answer, and then becomes abandoned. **A timeout
 *   that answers after an `await`, as with `Promise.race`, looks like a failure, and frees the key.**
 * - If the client hangs up and the handler has not answered one `lease` later, retries get a 410 until it does.
 * - The fingerprint leaves out the host, and an API version that is not in the path. If they must count,
 *   put them in `scope`.
 * - With a `key` option, the default `process` has a router's mount path as the client spelt it, and
 *   before routing the whole path. Set `process` to avoid that.
 * - Files that Multer stored before the middleware ran stay on disk after a replay.
 *
 * A route keeps its keys when you move it into or out of Nest. But Nest's `@Header()` values are not
 * recorded, and before a body parser an upload or a nested form (`a[b]=1`) is compared differently.
 */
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

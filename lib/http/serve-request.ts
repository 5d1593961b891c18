import type { OutgoingHttpHeaders } from 'node:http';
import type { Driver } from './driver.js';
import { ProtectedRequest } from './protected-request.js';
import type { ResponseAdapter } from './response/response-adapter.js';
import type { Route } from './route.js';

export type RequestDriver = Driver<ProtectedRequest>;

/** Claims the request's key, and then replays, refuses or runs the handler. */
export function serveRequest(
  route: Route,
  response: ResponseAdapter,
  earlierHeaders: OutgoingHttpHeaders,
  driver: RequestDriver,
): void {
  new ProtectedRequest(route, response, earlierHeaders, driver);
}

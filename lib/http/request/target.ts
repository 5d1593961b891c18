import type { HttpRequest } from './request.js';

/** What routes a request besides its method and path, where the app uses these. */
export interface Routing {
  readonly host?: string;
  readonly version?: string | string[];
}

/** What a request is routed by, as it goes into the fingerprint. */
export function targetOf(request: HttpRequest, { host = '', version }: Routing = {}): string {
  const target = `${request.method} ${host.toLowerCase()}${splitUrl(request).path}`;
  return version ? `${target} ${String(version)}` : target;
}

export function splitUrl(request: HttpRequest): { path: string; search: string } {
  const url = request.originalUrl ?? request.url;
  const queryStart = url.includes('?') ? url.indexOf('?') : url.length;
  return { path: url.slice(0, queryStart), search: url.slice(queryStart) };
}

import { VersioningType, type VersioningOptions } from '@nestjs/common';
import type { Handler } from '../../core/identity/selectors.js';
import { rawOf, type HttpRequest } from './request.js';

/** What a request is routed by: its method and path, and its host and version where those count. */
export function targetOf(
  { isHostBound }: Handler,
  request: HttpRequest,
  versioning: VersioningOptions | undefined,
): string {
  const host = isHostBound ? request.hostname.toLowerCase() : '';
  const target = `${request.method} ${host}${splitUrl(request).path}`;
  const version = versioning && versionOf(request, versioning);
  return version ? `${target} ${String(version)}` : target;
}

export function splitUrl(request: HttpRequest): { path: string; search: string } {
  const url = request.originalUrl ?? request.url;
  const queryStart = url.includes('?') ? url.indexOf('?') : url.length;
  return { path: url.slice(0, queryStart), search: url.slice(queryStart) };
}

function versionOf(
  request: HttpRequest,
  versioning: VersioningOptions,
): string | string[] | undefined {
  switch (versioning.type) {
    case VersioningType.HEADER:
      return request.headers[versioning.header.toLowerCase()];
    case VersioningType.MEDIA_TYPE:
      return request.headers.accept;
    case VersioningType.CUSTOM:
      return versioning.extractor(rawOf(request));
    case VersioningType.URI:
      return undefined;
  }
}

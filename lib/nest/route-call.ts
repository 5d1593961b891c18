import type { ExecutionContext } from '@nestjs/common';
import type { ApplicationConfig } from '@nestjs/core';
import type { Call } from '../engine/call.js';
import {
  buildRequestCall,
  type RequestCallOptions,
  type Routing,
} from '../http/request/request-call.js';
import type { HttpRequest } from '../http/request/request.js';
import type { Handler } from './discovery/handler.js';
import { versionOf } from './internals/container.js';

/** Reduces a request to a call, with what Nest's router knows of it. */
export function buildRouteCall(
  handler: Handler,
  context: ExecutionContext,
  application: ApplicationConfig,
  { headerKey, pause }: Omit<RequestCallOptions, 'routing'>,
): Promise<Call | undefined> {
  const request = context.getArgByIndex<HttpRequest & { hostname: string }>(0);
  const routing = (): Routing => ({
    host: handler.isHostBound ? request.hostname : undefined,
    version: versionOf(application, request),
  });
  return buildRequestCall(handler, [request, context], { headerKey, routing, pause });
}

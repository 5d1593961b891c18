import type { ExecutionContext, VersioningOptions } from '@nestjs/common';
import type { Call } from '../../core/engine/call.js';
import { HEADER_PROCESS, storeKeyOf } from '../../core/identity/keys.js';
import { acceptKey, select, type Handler } from '../../core/identity/selectors.js';
import { identifyCaller } from './caller.js';
import { fingerprintRequest } from './fingerprint.js';
import { userOf, type HttpRequest } from './request.js';
import { targetOf } from './target.js';

/** Reduces a request to a call, or to nothing if it has no key. */
export function callOfRequest(
  handler: Handler,
  context: ExecutionContext,
  headerKey: string | undefined,
  versioning: VersioningOptions | undefined,
): Call | Promise<Call> | undefined {
  const { settings, origin } = handler;
  const request = context.getArgByIndex<HttpRequest>(0);
  const inputs = [request, context] as const;
  const key = headerKey ?? acceptKey(handler, settings.key && select(settings.key, inputs));
  if (key === undefined) return undefined;

  const isHeaderKey = headerKey !== undefined;
  const caller = identifyCaller(
    handler,
    { headers: request.headers, user: userOf(request) },
    inputs,
  );
  const storeKey = storeKeyOf(caller.scope, isHeaderKey ? HEADER_PROCESS : origin.process, key);
  const callWith = (fingerprint: string): Call => ({
    key,
    storeKey,
    fingerprint,
    policy: settings,
    origin,
  });
  const target = targetOf(handler, request, versioning);
  const fingerprint = fingerprintRequest(handler, inputs, target, caller, isHeaderKey);
  return typeof fingerprint === 'string' ? callWith(fingerprint) : fingerprint.then(callWith);
}

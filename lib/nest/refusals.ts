import type { ExecutionContext } from '@nestjs/common';
import type { Refusal } from '../errors.js';
import { createAdapter } from '../http/platforms/index.js';
import { describeMessage } from '../messaging/transports/index.js';
import { toTransportError, type RpcMessage } from '../messaging/transports/transport.js';
import { toGraphqlError } from './graphql-refusal.js';
import { toHttpException } from './http-exception.js';
import { wasEmitted } from './internals/rpc-servers.js';

/** The refusal that a call got on its latest try, as it was thrown. */
export const refusals = new WeakMap<ExecutionContext, Error>();

/** Throws a refusal as the caller's transport expects it. */
export async function throwRefusal(
  refusal: Refusal,
  context: ExecutionContext,
  documentationUrl?: string,
): Promise<never> {
  switch (context.getType<string>()) {
    case 'http':
      throw toHttpException(refusal, createAdapter(context.getArgByIndex(1)), documentationUrl);
    case 'graphql':
      throw toGraphqlError(refusal);
    case 'rpc':
      throw await toTransportError(messageOf(context), refusal);
    default:
      throw refusal;
  }
}

export function messageOf(context: ExecutionContext, isEvent = false): RpcMessage {
  const [payload, transportContext, call] = context.getArgs<unknown[]>();
  const isAwaited = !isEvent && !wasEmitted(transportContext);
  return describeMessage({ payload, context: transportContext, call, isAwaited });
}

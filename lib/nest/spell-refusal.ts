import type { ExecutionContext } from '@nestjs/common';
import type { Refusal } from '../core/errors.js';
import { adapterOf } from '../http/platforms/index.js';
import { spellRefusal } from '../messaging/transports/transport.js';
import { toGraphqlError } from './graphql-refusal.js';
import { toHttpException } from './http-exception.js';
import { messageOf } from './message.js';

/** Throws a refusal as the caller's transport expects it. */
export async function throwRefusal(
  refusal: Refusal,
  context: ExecutionContext,
  documentationUrl?: string,
): Promise<never> {
  switch (context.getType<string>()) {
    case 'http':
      throw toHttpException(refusal, adapterOf(context.getArgByIndex(1)), documentationUrl);
    case 'graphql':
      throw toGraphqlError(refusal);
    case 'rpc':
      throw await spellRefusal(messageOf(context), refusal);
    default:
      throw refusal;
  }
}

// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
import type { ExecutionContext } from '@nestjs/common';

/** An object that the guards and the interceptors of one call share, though each has its own context. */
export function invocationOf(context: ExecutionContext): object {
  switch (context.getType<string>()) {
    case 'http':
      return context.getArgByIndex(0);
    case 'graphql':
      return context.getArgByIndex(3);
    default:
      // Not the payload, which a guard may replace, nor the transport's context, which messages may share.
      return context.getArgs<unknown[]>();
  }
}

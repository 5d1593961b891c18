import type { ExecutionContext } from '@nestjs/common';
import type { Attempt } from '../engine/attempt.js';

/** What `@CurrentAttempt()` and `isReplay` need to know of a message or a mutation. */
export interface CallState {
  attempt?: Attempt;
  isReplay?: boolean;
}

type Sibling = CallState & { host: unknown; method: string };

const states = new WeakMap<object, Sibling[]>();

/** Nest makes a new context for each parameter, so the state hangs on an argument that they share. */
export function stateOf(context: ExecutionContext): CallState {
  const carrier = context.getArgByIndex<unknown>(context.getType<string>() === 'graphql' ? 3 : 1);
  if (typeof carrier !== 'object' || carrier === null) return {};

  // The handlers of one event share that argument too.
  const siblings = states.get(carrier) ?? [];
  const fresh: Sibling = { host: context.getClass(), method: context.getHandler().name };
  const known = siblings.find(({ host, method }) => host === fresh.host && method === fresh.method);
  if (!known) states.set(carrier, [...siblings, fresh]);
  return known ?? fresh;
}

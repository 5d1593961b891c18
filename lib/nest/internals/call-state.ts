// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
import type { ExecutionContext } from '@nestjs/common';
import type { Attempt } from '../../engine/attempt.js';

/** What `@CurrentAttempt()` and `isReplay` need to know of a message or a mutation. */
export interface CallState {
  attempt?: Attempt;
  isReplay?: boolean;
}

type Sibling = CallState & { host: unknown; method: string; transport: unknown };

const states = new WeakMap<object, Sibling[]>();

/** Nest makes a new context for each parameter, so the state hangs on an argument that they share. */
export function stateOf(context: ExecutionContext): CallState | undefined {
  const [payload, transport, , info] = context.getArgs<unknown[]>();
  // A custom transport may have no context, or one for all its messages.
  const carriers = context.getType<string>() === 'graphql' ? [info] : [payload, transport];
  const carrier = carriers.find((each): each is object => Object(each) === each);
  if (!carrier) return undefined;

  // The handlers of one event share that argument too.
  const siblings = states.get(carrier) ?? [];
  const [host, method] = [context.getClass(), context.getHandler().name];
  const known = siblings.find(
    (other) => other.host === host && other.method === method && other.transport === transport,
  );
  if (known) return known;
  const fresh: Sibling = { host, method, transport };
  states.set(carrier, [...siblings, fresh]);
  return fresh;
}

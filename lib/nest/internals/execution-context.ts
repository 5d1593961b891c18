// Checked against Nest 10.0, 10.4, 11.2 and 12.7.
//
// Nest gives the guards of a call one context, its interceptors another, and each parameter decorator
// one more. These functions find what such contexts have in common.
import { AsyncResource } from 'node:async_hooks';
import type { ExecutionContext } from '@nestjs/common';

/** An object that belongs to one call, and that its guards and its interceptors both have. */
export function callKey(context: ExecutionContext): object {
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

/**
 * An object that the interceptors and the parameter decorators of a message or a mutation both have.
 * Other calls may have it too, as the handlers of one event do, so check with `isSameTarget`.
 */
export function parameterKey(context: ExecutionContext): object | undefined {
  if (context.getType<string>() === 'graphql') {
    return context.getArgByIndex<{ path: object }>(3).path;
  }
  // A custom transport may have no context, or one for all its messages.
  const [payload, transportContext] = context.getArgs<unknown[]>();
  return [payload, transportContext].find((each): each is object => Object(each) === each);
}

/** Whether two contexts have the same handler and the same transport context. */
export function isSameTarget(one: ExecutionContext, other: ExecutionContext): boolean {
  return (
    one.getClass() === other.getClass() &&
    one.getHandler().name === other.getHandler().name &&
    one.getArgByIndex(1) === other.getArgByIndex(1)
  );
}

/**
 * Keeps the app's AsyncLocalStorage for a later call of `next.handle()`. Nest takes the async context from
 * that call, but it cannot be made early: before Nest 10.0.4 it starts the handler.
 */
export function captureAsyncContext(): <T>(fn: () => T) => T {
  // Not `AsyncResource.bind`, which is far slower on Node 20.
  const resource = new AsyncResource('idempotency');
  return (fn) => resource.runInAsyncScope(fn);
}

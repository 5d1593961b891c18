// The way from our interceptors to a method's wrapper. Nest runs the pipes between the two, and gives the
// wrapper no context, so an AsyncLocalStorage carries what the wrapper needs.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { CallHandler, ExecutionContext } from '@nestjs/common';
import {
  catchError,
  concatWith,
  defer,
  from,
  ignoreElements,
  isObservable,
  lastValueFrom,
  tap,
  toArray,
  type Observable,
} from 'rxjs';
import type { Execution } from '../engine/execution.js';
import type { Handler } from './discovery/handler.js';
import { captureAsyncContext } from './internals/execution-context.js';
import { declaredParameterCount, type Method } from './internals/metadata.js';

/**
 * One try on its way into a method. It is not part of the `Invocation`, since a try that an interceptor
 * has given up may still be in its pipes when the next begins, and must not get that one's transaction.
 */
export interface MethodEntry {
  readonly handler: Handler;
  /** Set if an interceptor has made the claim. The wrapper then only opens the transaction. */
  readonly execution?: Execution;
  /** What a queue library has passed, if parameter decorators hide that from the wrapper. */
  readonly delivered?: unknown[];
  /** What the outermost wrapper was called with. */
  args?: unknown[];
}

/**
 * Once started, this slows every request by about 20% on Node 20. So it is started only for a handler
 * that uses transactions, a consumer with parameter decorators, and a method with decorators above ours.
 */
export const methodEntries = new AsyncLocalStorage<MethodEntry | undefined>();

type Handle = () => Observable<unknown>;

/** Runs the pipes and then the handler. `around` may put them in an async context of its own. */
export type StartHandler = (
  execution: Execution,
  around?: (handle: Handle) => Observable<unknown>,
) => Observable<unknown>;

/** Gives a function that calls `next.handle()` later, once the key is claimed. */
export function deferHandler(handler: Handler, next: CallHandler): StartHandler {
  const inThisContext = captureAsyncContext();
  return (execution, around = (run): Observable<unknown> => run()) => {
    const handle: Handle = () => execution.enter(() => next.handle());
    return inThisContext(() =>
      handler.usesTransactions
        ? methodEntries.run({ handler, execution }, around, handle)
        : around(handle),
    );
  };
}

/** For a consumer that Nest's interceptors reach. An extra parameter would go through the app's pipes. */
export function handleDelivery(
  handler: Handler,
  context: ExecutionContext,
  next: CallHandler,
): Observable<unknown> {
  const { host, name } = handler.member;
  if (declaredParameterCount(host, name) === 0) return next.handle();
  return methodEntries.run({ handler, delivered: context.getArgs() }, () => next.handle());
}

/** For a handler's wrapper: calls the method, in a transaction if this try needs one. */
export function enterHandler(
  instance: object,
  name: string,
  method: Method,
  args: unknown[],
): unknown {
  const entry = methodEntries.getStore();
  if (entry?.execution && isEntryFor(entry, instance, name, args)) {
    const { execution } = entry;
    if (execution.transaction.isNeeded()) {
      return runInTransaction(execution, () => method.apply(instance, args));
    }
  }
  return method.apply(instance, args);
}

/** Passes on the results of a call with no key as they come, and tells its follow-ups how it has ended. */
export function endKeyless(
  execution: Execution,
  results: Observable<unknown>,
): Observable<unknown> {
  if (!execution.keyless) return results;
  let last: unknown;
  return results.pipe(
    tap((value) => (last = value)),
    concatWith(defer(() => execution.endKeyless([last])).pipe(ignoreElements())),
    catchError((error: Error) => execution.release().then(() => Promise.reject(error))),
  );
}

/** All that a handler emits. It stays subscribed, whatever the interceptors above do. */
export function collectResults(results: Observable<unknown>): Promise<unknown[]> {
  return lastValueFrom(results.pipe(toArray()));
}

/**
 * A method with decorators above ours has two wrappers, and the inner one may find a transaction that such a
 * decorator has opened. But one that queues calls may run a request in another's async context, so the
 * arguments must show whose entry it is.
 */
function isEntryFor(entry: MethodEntry, instance: object, name: string, args: unknown[]): boolean {
  const { member } = entry.handler;
  if (member.name !== name || !(instance instanceof member.host)) return false;
  const first = (entry.args ??= args);
  if (first === args) return true;
  const hasObject = first.some((arg) => Object(arg) === arg);
  return hasObject && first.every((arg, index) => arg === args[index]);
}

async function runInTransaction(execution: Execution, invoke: () => unknown): Promise<unknown> {
  // An Observable does its work when it is subscribed to, which must be before the commit.
  let isStream = false;
  const results = await execution.transact(async () => {
    const result = await invoke();
    isStream = isObservable(result);
    return isObservable(result) ? collectResults(result) : [result];
  });
  return isStream ? from(results) : results[0];
}

// A transaction opens after the pipes, so in the method's wrapper, to which Nest passes no context.
// An AsyncLocalStorage takes the attempt there. It is started only for handlers that use transactions.
import { AsyncLocalStorage } from 'node:async_hooks';
import type { CallHandler } from '@nestjs/common';
import { from, isObservable, lastValueFrom, toArray, type Observable } from 'rxjs';
import type { Execution } from '../engine/execution.js';
import type { Member } from './discovery/declarations.js';
import type { Handler } from './discovery/handler.js';
import { HandleLater } from './internals/handle-later.js';
import type { Method } from './internals/metadata.js';

/** Runs the pipes and then the handler, under this attempt. `around` puts them in a context of its own. */
export type StartHandler = (
  execution: Execution,
  around?: (handle: () => Observable<unknown>) => Observable<unknown>,
) => Observable<unknown>;

interface Entry {
  readonly member: Member;
  readonly execution: Execution;
  /** What Nest passed to the outermost wrapper. */
  args?: unknown[];
}

const entries = new AsyncLocalStorage<Entry>();

export function starterOf(
  { member, usesTransactions }: Pick<Handler, 'member' | 'usesTransactions'>,
  next: CallHandler,
): StartHandler {
  const later = new HandleLater(next);
  if (!usesTransactions) return (_execution, around) => later.handle(around);
  return (execution, around = (handle): Observable<unknown> => handle()) =>
    later.handle((handle) => entries.run({ member, execution }, around, handle));
}

/** For a method's wrapper: calls the method, in a transaction if Nest's call of it needs one. */
export function enterHandler(
  instance: object,
  name: string,
  method: Method,
  args: unknown[],
): unknown {
  const entry = entries.getStore();
  const isEntry = entry?.member.name === name && instance instanceof entry.member.host;
  return isEntry && isSameCall(entry, args) && entry.execution.transaction.isNeeded()
    ? inTransaction(entry.execution, method.bind(instance, ...args))
    : method.apply(instance, args);
}

function inTransaction(execution: Execution, invoke: () => unknown): Promise<unknown> {
  // An Observable does its work when it is subscribed to, which must be before the commit.
  let isStream = false;
  const emissions = async (): Promise<unknown[]> => {
    const result = await invoke();
    isStream = isObservable(result);
    return isObservable(result) ? lastValueFrom(result.pipe(toArray())) : [result];
  };
  return execution.transact(emissions).then((emitted) => (isStream ? from(emitted) : emitted[0]));
}

/**
 * A wrapper further in may find a transaction that a decorator above it has opened. But such a decorator
 * may also queue calls, and run one request's in another's context, so the arguments must show whose it is.
 */
function isSameCall(entry: Entry, args: unknown[]): boolean {
  const first = (entry.args ??= args);
  if (first === args) return true;
  return (
    first.some((arg) => Object(arg) === arg) && first.every((arg, index) => arg === args[index])
  );
}

// The app's interceptors run between our outermost one and our innermost. They may not turn a refusal into
// a success, and since they may roll the work back, its key waits until they have ended.

import { HttpException, type CallHandler, type ExecutionContext } from '@nestjs/common';
import {
  concatMap,
  defer,
  finalize,
  from,
  mergeMap,
  Observable,
  tap,
  type OperatorFunction,
} from 'rxjs';
import { Enclosure } from '../engine/enclosure.js';
import { refuse } from '../errors.js';
import type { HandlerRules } from '../identity/selectors.js';
import { isPromise } from '../maybe-async.js';
import type { InterceptorFailure } from '../http/lifecycle.js';
import type { StartHandler } from './handler-entry.js';
import { refusals, throwRefusal } from './refusals.js';

/** Of each message and mutation under way, the enclosure of its latest try. */
const enclosures = new WeakMap<ExecutionContext, Enclosure>();
/** The requests whose interceptors have yet to end. */
const intercepted = new WeakSet<ExecutionContext>();

/** What the interceptors give. One may emit a promise and end at once, as `of(promise)` does, which hides its failure. */
export function resultsOf(
  context: ExecutionContext,
  chain: Observable<unknown>,
): Observable<unknown> {
  const check = (): void => {
    const refusal = refusals.get(context);
    if (refusal) throw refusal;
  };
  return chain.pipe(awaitPromises(), tap({ next: check, complete: check }));
}

export function awaitPromises(): OperatorFunction<unknown, unknown> {
  return concatMap((value) => (isPromise(value) ? value : [value]));
}

export function whileIntercepted(
  context: ExecutionContext,
  chain: Observable<unknown>,
): Observable<unknown> {
  if (intercepted.has(context)) return chain;
  intercepted.add(context);
  return chain.pipe(finalize(() => intercepted.delete(context)));
}

export function isIntercepted(context: ExecutionContext): boolean {
  return intercepted.has(context);
}

/** A timeout only stops waiting. After any other failure, the work may have been rolled back. */
export function failureOf(error: unknown): InterceptorFailure {
  const status = error instanceof HttpException ? error.getStatus() : undefined;
  const isTimeout =
    status === 408 || status === 504 || (error as Error | undefined)?.name === 'TimeoutError';
  return isTimeout ? 'timeout' : 'error';
}

/** For each of our outer interceptors of a message or a mutation. The outermost holds the result back until it is stored. */
export function aroundInterceptors(
  { settings }: HandlerRules,
  context: ExecutionContext,
  next: CallHandler,
): Observable<unknown> {
  if (enclosures.has(context)) return resultsOf(context, next.handle());
  enclosures.set(context, new Enclosure());
  const chain = resultsOf(context, next.handle());
  const latest = (): Enclosure => enclosures.get(context) as Enclosure;
  return new Observable((caller) => {
    const held: unknown[] = [];
    const pass = (): void => void from(held).subscribe(caller);
    const subscription = chain.subscribe({
      next: (value) => (latest().isAwaited ? held.push(value) : caller.next(value)),
      error(error: unknown) {
        const verdict = failureOf(error) === 'timeout' ? 'stands' : 'unknown';
        void latest()
          .end(verdict)
          .then(() => caller.error(error));
      },
      complete() {
        latest()
          .end('stands')
          .then((isOurs) =>
            isOurs ? pass() : throwRefusal(refuse.claimLost(settings.retryAfter), context),
          )
          .catch((error: Error) => {
            refusals.set(context, error);
            caller.error(error);
          });
      },
    });
    return () => void (latest().isAwaited || subscription.unsubscribe());
  });
}

/** For our innermost interceptor. `claim` runs the handler through the function that it is given. */
export function insideInterceptors(
  context: ExecutionContext,
  start: StartHandler,
  claim: (start: StartHandler) => Observable<unknown>,
): Observable<unknown> {
  return defer(() => {
    const [earlier, enclosure] = [enclosures.get(context), new Enclosure()];
    enclosures.set(context, enclosure);
    let hasAnswered = false;
    const noteAnswer = (): void => void (hasAnswered = true);
    // The interceptors have timed out, or get an error of ours. Neither says that they undid the work.
    const letStand = (): void => void (hasAnswered || enclosure.end('stands'));
    const replies = defer(() =>
      claim((execution, around) =>
        start(execution, around).pipe(tap({ complete: () => execution.encloseIn(enclosure) })),
      ),
    ).pipe(tap({ next: noteAnswer, complete: noteAnswer, error: letStand }), finalize(letStand));
    // An interceptor that tries again after a success has met a failure of its own.
    return earlier?.isAwaited
      ? from(earlier.end('unknown')).pipe(mergeMap(() => replies))
      : replies;
  });
}

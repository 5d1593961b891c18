// The app's interceptors run between our outermost one and our innermost. They may not turn a refusal into
// a success, and since they may roll the work back, its key waits until they have ended.
import type { CallHandler, ExecutionContext } from '@nestjs/common';
import { concatMap, defer, finalize, from, mergeMap, Observable, tap } from 'rxjs';
import { isThenable } from '../callbacks.js';
import { refuse } from '../errors.js';
import { classifyFailure, throwRefusal } from './exceptions.js';
import type { Invocation } from './invocation.js';
import { deferHandler, type StartHandler } from './method-entry.js';

/** An interceptor may emit a promise and end at once, as `of(promise)` does, which would hide its failure. */
export function awaitPromises(chain: Observable<unknown>): Observable<unknown> {
  return chain.pipe(concatMap((value) => (isThenable(value) ? value : [value])));
}

/** What the interceptors give, or the refusal if they have swallowed one. */
export function keepRefusal(
  invocation: Invocation,
  chain: Observable<unknown>,
): Observable<unknown> {
  const check = (): void => {
    if (invocation.refusal) throw invocation.refusal;
  };
  return awaitPromises(chain).pipe(tap({ next: check, complete: check }));
}

/** For each of our outer interceptors of a message or a mutation. */
export function aroundInterceptors(
  invocation: Invocation,
  context: ExecutionContext,
  next: CallHandler,
): Observable<unknown> {
  invocation.noteInterceptorContext(context);
  const startChain = (): Observable<unknown> => keepRefusal(invocation, next.handle());
  const isOutermost = !invocation.hasOpenInterceptors;
  return isOutermost
    ? invocation.trackInterceptors(() => holdUntilStored(invocation, context, startChain()))
    : startChain();
}

/** For our innermost interceptor of a message or a mutation. Each subscription is one try of `claim`. */
export function insideInterceptors(
  invocation: Invocation,
  context: ExecutionContext,
  next: CallHandler,
  claim: (
    invocation: Invocation,
    context: ExecutionContext,
    start: StartHandler,
  ) => Observable<unknown>,
): Observable<unknown> {
  const startHandler = deferHandler(invocation.handler, next);
  return defer(() => {
    invocation.beginTry();
    const earlier = invocation.enclosure;
    const enclosure = invocation.openEnclosure();
    const start: StartHandler = (execution, around) => {
      invocation.noteAttempt(context, execution.attempt);
      return startHandler(execution, around).pipe(
        tap({ complete: () => execution.encloseIn(enclosure) }),
      );
    };

    let hasAnswered = false;
    const noteAnswer = (): void => void (hasAnswered = true);
    // The interceptors have timed out, or get an error of ours. Neither says that they undid the work.
    const letStand = (): void => void (hasAnswered || enclosure.end('stands'));
    const replies = defer(() => claim(invocation, context, start)).pipe(
      tap({ next: noteAnswer, complete: noteAnswer, error: letStand }),
      finalize(letStand),
    );
    // An interceptor that tries again after a success has met a failure of its own.
    return earlier?.isAwaited
      ? from(earlier.end('unknown')).pipe(mergeMap(() => replies))
      : replies;
  });
}

/** Tells the key how the interceptors have ended, and passes their result on once it is stored. */
function holdUntilStored(
  invocation: Invocation,
  context: ExecutionContext,
  chain: Observable<unknown>,
): Observable<unknown> {
  return new Observable((caller) => {
    const held: unknown[] = [];
    const fail = async (error: unknown): Promise<void> => {
      await invocation.enclosure?.end(classifyFailure(error) === 'timeout' ? 'stands' : 'unknown');
      caller.error(error);
    };
    const succeed = async (): Promise<void> => {
      try {
        if ((await invocation.enclosure?.end('stands')) === false) {
          await throwRefusal(refuse.claimLost(invocation.handler.settings.retryAfter), context);
        }
        from(held).subscribe(caller);
      } catch (error) {
        invocation.noteRefusal(error as Error);
        caller.error(error);
      }
    };
    const subscription = chain.subscribe({
      next: (value) => (invocation.enclosure?.isAwaited ? held.push(value) : caller.next(value)),
      error: (error: unknown) => void fail(error),
      complete: () => void succeed(),
    });
    return () => {
      // A key that waits must still learn how the interceptors end.
      if (!invocation.enclosure?.isAwaited) subscription.unsubscribe();
    };
  });
}

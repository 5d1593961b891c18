import type { ExecutionContext } from '@nestjs/common';
import { finalize, type Observable } from 'rxjs';
import type { Attempt } from '../engine/attempt.js';
import type { Call } from '../engine/call.js';
import { Enclosure } from '../engine/enclosure.js';
import { refuse } from '../errors.js';
import type { Handler } from './discovery/handler.js';
import { callKey, isSameTarget, parameterKey } from './internals/execution-context.js';

/** A list, since a request may reach several routes by `next()`, and an event several handlers. */
const invocations = new WeakMap<object, Invocation[]>();

/**
 * One call of a protected handler by Nest: a request, a message or a mutation. It holds what the call's
 * guards, our interceptors and `@CurrentAttempt()` have to tell one another. If one of the app's
 * interceptors retries, the invocation has several tries.
 */
export class Invocation {
  private latestRefusal?: Error;
  private openInterceptors = false;
  // These are for messages and mutations. A route keeps the like in its `RequestState`, as middleware does.
  private interceptorContext?: ExecutionContext;
  private latestEnclosure?: Enclosure;
  private attempt?: Attempt;
  private replayed = false;

  private constructor(
    readonly handler: Handler,
    /** What `willReplay` took the call to be. That has `found` if the answer was true. */
    private replayCheck?: { readonly call: Call | undefined },
  ) {}

  /** For a guard's or an interceptor's context. */
  static findOrCreate(context: ExecutionContext, handler: Handler): Invocation {
    const key = callKey(context);
    const known = invocations.get(key) ?? [];
    const own = known.filter((each) => each.handler === handler);
    const found = own.find((each) => (each.interceptorContext ?? context) === context);
    if (found) return found;
    const created = new Invocation(handler, own.at(-1)?.replayCheck);
    invocations.set(key, [...known, created]);
    return created;
  }

  /** For a route's global interceptor. Nothing looks a new one up after that, so it is not kept. */
  static ofRoute(context: ExecutionContext, handler: Handler): Invocation {
    return Invocation.find(context, handler) ?? new Invocation(handler);
  }

  /** For a guard's or an interceptor's context. If that leaves a choice, the latest call counts. */
  static find(context: ExecutionContext, handler?: Handler): Invocation | undefined {
    const known = invocations.get(callKey(context));
    return (
      known?.find((each) => each.interceptorContext === context) ??
      known?.findLast((each) => !handler || each.handler === handler)
    );
  }

  /** For a parameter decorator's context. */
  static findAttempt(context: ExecutionContext): Attempt | undefined {
    const key = parameterKey(context);
    return key && invocations.get(key)?.find((each) => each.hasTarget(context))?.attempt;
  }

  // Before the claim: `willReplay`.

  /** The call with its record, if `willReplay` has said true. */
  get replayFoundByGuard(): Call | undefined {
    const call = this.replayCheck?.call;
    return call?.found ? call : undefined;
  }

  /** A replay that has been found stays, whatever a later guard finds. */
  noteReplayCheck(call: Call | undefined): void {
    if (!this.replayFoundByGuard) this.replayCheck = { call };
  }

  /**
   * Takes the call as it is once all the guards have run, and gives the one for the engine. After `willReplay`
   * has said true, a guard may have let the call pass unchecked. So it gets the record that was found
   * then, or a refusal, and never reaches the store or the handler.
   */
  applyReplayCheck(call: Call | undefined): Call | undefined {
    if (!this.replayCheck) return call;
    const { name, log } = this.handler;
    const replay = this.replayFoundByGuard;
    if (replay && isSameCall(replay, call)) return replay;
    if (replay ?? this.replayCheck.call?.storeKey !== call?.storeKey) {
      log.warnOnce(
        `A call of ${name} changed after a guard had asked willReplay(), so its retries are not let through. ` +
          'Put that guard after those that set the user and the tenant.',
      );
    } else if (call && !call.hasScope) {
      log.warnOnce(
        `willReplay() is false on ${name}, because its caller has no scope. ` +
          'For its retries to pass that guard, set scope to what identifies the caller.',
      );
    }
    if (replay) throw refuse.reused();
    return call;
  }

  // Around the claim: the app's interceptors.

  /** Tells this call from another with the same key, as when a GraphQL directive calls a resolver twice. */
  noteInterceptorContext(context: ExecutionContext): void {
    this.interceptorContext = context;
  }

  /** Whether the app's interceptors have yet to end. Until then they may roll the work back. */
  get hasOpenInterceptors(): boolean {
    return this.openInterceptors;
  }

  /** Sets `hasOpenInterceptors` until the chain ends. Only the outermost of nested calls counts. */
  trackInterceptors(startChain: () => Observable<unknown>): Observable<unknown> {
    if (this.openInterceptors) return startChain();
    this.openInterceptors = true;
    return startChain().pipe(finalize(() => (this.openInterceptors = false)));
  }

  /** What the latest try was refused with. The app's interceptors may not turn that into a success. */
  get refusal(): Error | undefined {
    return this.latestRefusal;
  }

  noteRefusal(exception: Error): void {
    this.latestRefusal = exception;
  }

  beginTry(): void {
    this.latestRefusal = undefined;
  }

  /** Through this, the key of the latest try waits for the app's interceptors. */
  get enclosure(): Enclosure | undefined {
    return this.latestEnclosure;
  }

  openEnclosure(): Enclosure {
    return (this.latestEnclosure = new Enclosure());
  }

  // After the claim: the handler, or a replay.

  /** Lets `findAttempt` find the attempt under which the handler is about to start. */
  noteAttempt(context: ExecutionContext, attempt: Attempt): void {
    this.attempt = attempt;
    const key = parameterKey(context);
    if (!key) return;
    const others = (invocations.get(key) ?? []).filter((each) => !each.hasTarget(context));
    invocations.set(key, [...others, this]);
  }

  get isReplay(): boolean {
    return this.replayed;
  }

  noteReplay(isReplay: boolean): void {
    this.replayed = isReplay;
  }

  private hasTarget(context: ExecutionContext): boolean {
    return this.interceptorContext !== undefined && isSameTarget(this.interceptorContext, context);
  }
}

export function isSameCall(one: Call, other: Call | undefined): boolean {
  const identity = (call?: Call): string =>
    String([call?.storeKey, call?.fingerprint, call?.context?.digests()]);
  return identity(one) === identity(other);
}
